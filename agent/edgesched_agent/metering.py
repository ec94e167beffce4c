"""Measures what this node's devices do for each account, and tells the coordinator."""

from collections.abc import Callable

from edgesched._advert import Profile
from edgesched._wire import Assign, Message
from edgesched_agent.record_store import RecordStore


class NodeMeter:
    def __init__(self, profile: Profile, records: RecordStore, send: Callable[[Message], None]) -> None:
        pass

    def began(self, assign: Assign) -> None:
        pass

    def ended(self, assign: Assign) -> None:
        pass

    def rejoined(self) -> None:
        pass

    async def run(self) -> None:
        pass
