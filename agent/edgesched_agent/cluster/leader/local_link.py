"""A link within one process, so that the coordinator's own node is a member like any other."""

import asyncio

from edgesched._protocol.wire import Message
from edgesched._transport.link import Link


class _OwnLink(Link):
    """Messages are frozen, so each is handed over as it is."""

    other_end: "_OwnLink"

    def send(self, message: Message) -> None:
        if not self._closing:
            self._loop.call_soon(self.other_end._hear, message)

    def _hear(self, message: Message) -> None:
        self._silent_beats = 0
        if not self._closing:
            self._deliver(message)


class _Transport(asyncio.Transport):
    def __init__(self, other_end: Link) -> None:
        super().__init__()
        self._other_end = other_end
        self._closed = False

    def is_closing(self) -> bool:
        return self._closed

    def close(self) -> None:
        self._closed = True
        asyncio.get_running_loop().call_soon(self._other_end.connection_lost, None)

    def abort(self) -> None:
        self.close()

    def pause_reading(self) -> None:
        """Both ends listen, so nothing piles up unread."""

    def resume_reading(self) -> None:
        """Reading was never paused."""


def link_pair() -> tuple[Link, Link]:
    one, other = _OwnLink(), _OwnLink()
    for end, other_end in ((one, other), (other, one)):
        end.other_end = other_end
        end.connection_made(_Transport(other_end))
    return one, other
