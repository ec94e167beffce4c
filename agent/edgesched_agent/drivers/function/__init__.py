"""The `function` kind: a registered Python function, called in a worker by `executor.py`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edgesched_agent.config.settings import Settings


def offers(settings: "Settings") -> dict[str, object]:
    return {"functions": tuple(sorted(settings.functions))}
