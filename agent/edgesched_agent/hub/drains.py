"""Drains a node, or ends that."""

from edgesched._records import Service
from edgesched._wire import SetDrain
from edgesched_agent.hub.hub import Hub


async def set_drain(hub: Hub, service: Service, request: SetDrain) -> object:
    raise NotImplementedError
