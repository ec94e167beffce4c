"""Finds a kind's driver by the kind's name."""

from importlib import import_module
from typing import Any

from edgesched._spec.kinds import KINDS
from edgesched_agent.config.settings import Settings


def driver_class(kind: str) -> Any:
    """A `Driver`. For a kind that runs in workers, it is also their `Runtime`."""
    return import_module(f"{__package__}.{kind}.driver").DRIVER


def offers(settings: Settings) -> dict[str, Any]:
    """The fields of the `Profile` that say what this node can run."""
    fields: dict[str, Any] = {}
    for kind in KINDS:
        if offered := _declared(kind, "offers"):
            fields |= offered(settings)
    return fields


def has_leftovers(kind: str, settings: Settings) -> bool:
    """Whether an earlier run of the agent left something for the driver to clean up."""
    folder = _declared(kind, "STATE_FOLDER")
    return folder is not None and any(settings.state_dir.glob(f"{folder}/*"))


def _declared(kind: str, name: str) -> Any:
    return getattr(import_module(f"{__package__}.{kind}"), name, None)
