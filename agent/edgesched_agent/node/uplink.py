"""This node's connection to the coordinator, whichever agent that is at the moment."""

import asyncio

from edgesched._protocol.wire import Addresses, Message
from edgesched._transport.link import Link, LinkClosed

_JOIN_WAIT_S = 5.0


class Uplink:
    """Any part may send on it. Only `cluster.membership` opens and closes it."""

    def __init__(self) -> None:
        self.link: Link | None = None  # from the moment that Join is sent
        self.coordinator: Addresses = ()  # once it has said Welcome
        self.joined = asyncio.Event()  # likewise
        self.left = asyncio.Event()  # since it last joined
        self.has_followed = False  # another agent has been its coordinator, since this one started

    def send(self, message: Message) -> None:
        """Drops the message if there is no coordinator: the next Join tells the whole state."""
        if self.link:
            self.link.send(message)

    async def wait_joined(self, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                await self.joined.wait()
        except TimeoutError:
            raise LinkClosed("this node has no coordinator") from None

    async def announced(self) -> None:
        """Returns once a coordinator has read all that this node has sent or would say on joining."""
        await self.wait_joined(_JOIN_WAIT_S)
        if self.link is None:
            raise LinkClosed("this node lost its coordinator")
        await self.link.round_trip()

    def opened(self, link: Link) -> None:
        self.link = link

    def welcomed(self, coordinator: Addresses, *, by_another: bool) -> None:
        self.coordinator = coordinator
        self.has_followed |= by_another
        self.joined.set()
        self.left.clear()

    def closed(self) -> None:
        self.link, self.coordinator = None, ()
        self.joined.clear()
        self.left.set()
