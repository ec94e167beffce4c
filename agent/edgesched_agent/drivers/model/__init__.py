"""The `model` kind: one request to a deployed model, as a task."""

from edgesched_agent.capacity.providers import find_providers
from edgesched_agent.config.settings import Settings


def offers(settings: Settings) -> dict[str, object]:
    return {"providers": find_providers()}
