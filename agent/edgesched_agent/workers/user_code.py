"""Imports and calls the functions that an operator registered."""

import importlib
import pkgutil
import site
import sys
import traceback
from collections.abc import Callable
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from edgesched._errors import TaskError

if TYPE_CHECKING:
    from asyncio import Runner

_FRAMES = 6
_SUMMARY_CHARACTERS = 2000


class UserCode:
    def __init__(self, working_directory: str) -> None:
        self._runner: Runner | None = None
        if working_directory:
            _add_to_path(working_directory)

    def load(self, target: str) -> Callable[..., Any]:
        """`target` is "module:callable"."""
        importlib.invalidate_caches()  # the file may have appeared since an import that failed
        try:
            function: object = pkgutil.resolve_name(target)
        except BaseException as error:
            raise TaskError("build_failed", f"cannot import {target}: {_describe(error)}") from error
        if not callable(function):
            raise TaskError(
                "build_failed", f"{target} is not callable: its type is {type(function).__name__}"
            )
        return function

    def call(self, name: str, function: Callable[..., Any], *values: Any) -> Any:
        try:
            returned = function(*values)
            return self._await(returned) if isinstance(returned, CoroutineType) else returned
        except BaseException as error:
            raise TaskError("raised", f"{name} raised {_describe(error)}") from error

    def _await(self, coroutine: Any) -> Any:
        # One loop for the worker's life, so that a function may keep connections between calls.
        if self._runner is None:
            import asyncio

            self._runner = asyncio.Runner()
        return self._runner.run(coroutine)


def _add_to_path(folder: str) -> None:
    """After the standard library, which the worker may still import from, and before installed packages."""
    installed = {*site.getsitepackages(), site.getusersitepackages()}
    sys.path.insert(
        next((i for i, entry in enumerate(sys.path) if entry in installed), len(sys.path)), folder
    )


def _describe(error: BaseException) -> str:
    """The exception's type and message, then its last frames, without the worker's own."""
    summary = "".join(traceback.format_exception_only(error)).strip()[:_SUMMARY_CHARACTERS]
    ours = (__name__, "importlib", "pkgutil", "asyncio")
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not any(f"{frame.f_globals.get('__name__')}.".startswith(f"{name}.") for name in ours)
    ]
    return "\n".join([summary, "".join(traceback.StackSummary.extract(frames[-_FRAMES:]).format())]).rstrip()
