"""The edgesched client. The names here are the whole public Python interface.

They load on first use, so that an agent, which shares this package, does not pay for numpy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from edgesched._version import __version__ as __version__

if TYPE_CHECKING:
    from edgesched._errors import TaskError, Unreachable
    from edgesched._sdk.async_mesh import AsyncMesh, AsyncTask, connect_async
    from edgesched._sdk.mesh import Mesh, Task, connect
    from edgesched._sdk.model import AsyncModel, Model, Outputs, Reply
    from edgesched._sdk.split import Split
    from edgesched._sdk.values import Logs, Ref, Result, inout, local, out

__all__ = [
    "AsyncMesh",
    "AsyncModel",
    "AsyncTask",
    "Logs",
    "Mesh",
    "Model",
    "Outputs",
    "Ref",
    "Reply",
    "Result",
    "Split",
    "Task",
    "TaskError",
    "Unreachable",
    "connect",
    "connect_async",
    "inout",
    "local",
    "out",
]

_MODULES = ("_errors", "_sdk.values", "_sdk.split", "_sdk.model", "_sdk.mesh", "_sdk.async_mesh")


def __getattr__(name: str) -> Any:
    for module in _MODULES if name in __all__ else ():
        if value := getattr(import_module(f"edgesched.{module}"), name, None):
            globals()[name] = value
            return value
    raise AttributeError(f"module 'edgesched' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
