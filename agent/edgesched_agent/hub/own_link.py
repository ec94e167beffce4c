"""A link within one process, so that the coordinator's own node is a member like any other."""

import asyncio
from typing import Any

from edgesched._link import Link


class _Transport(asyncio.Transport):
    def __init__(self, other_end: Link) -> None:
        super().__init__()
        self._other_end = other_end
        self._call_soon = asyncio.get_running_loop().call_soon
        self._closed = False

    def write(self, data: Any) -> None:
        self._call_soon(self._other_end.data_received, data)

    def is_closing(self) -> bool:
        return self._closed

    def close(self) -> None:
        self._closed = True
        self._call_soon(self._other_end.connection_lost, None)

    def abort(self) -> None:
        self.close()

    def pause_reading(self) -> None:
        """Both ends listen, so nothing piles up unread."""

    def resume_reading(self) -> None:
        """Reading was never paused."""


def link_pair() -> tuple[Link, Link]:
    one, other = Link(), Link()
    one.connection_made(_Transport(other))
    other.connection_made(_Transport(one))
    return one, other
