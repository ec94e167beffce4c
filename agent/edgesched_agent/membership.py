"""One spell as a member of a coordinator's group, be that this agent's own or another's."""

import asyncio
import logging
from collections.abc import Callable

from edgesched._link import HEARTBEAT_S, Link
from edgesched._wire import (
    Addresses,
    Assign,
    Discard,
    Measure,
    Message,
    Moved,
    Records,
    Stop,
    Welcome,
)
from edgesched_agent.node import Node

log = logging.getLogger(__name__)


class Membership:
    """Make one in the same turn of the loop as the Join is sent, so that no change falls in between."""

    def __init__(
        self, node: Node, link: Link, coordinator: Addresses, on_epoch: Callable[[int], None]
    ) -> None:
        self.successor: Addresses = ()
        self.welcomed = False
        self._node = node
        self._link = node.link = link
        self._coordinator = coordinator
        self._on_epoch = on_epoch
        self._probes: asyncio.Queue[Measure] = asyncio.Queue(8)

    async def run(self) -> None:
        """Returns when the link ends. Raises TaskError if the coordinator refuses this node."""
        node, link = self._node, self._link
        try:
            answer = await link.receive(timeout_s=5)
            self._on_message(answer)
            if not isinstance(answer, Welcome):
                return
            self.welcomed = True
            node.coordinator = self._coordinator
            node.joined.set()
            link.listen(self._on_message)
            async with asyncio.TaskGroup() as group:
                prober = group.create_task(self._probe())
                while not (await asyncio.wait([link.closed], timeout=HEARTBEAT_S))[0]:
                    link.beat()
                prober.cancel()
            if not self.successor:
                log.warning("lost the coordinator: %s", link.closed.result())
        finally:
            link.close()
            node.link, node.coordinator = None, ()
            node.joined.clear()
            node.runner.disown()

    def _on_message(self, message: Message) -> None:
        node = self._node
        match message:
            case Assign():
                node.runner.assign(message)
            case Stop(attempt):
                node.runner.stop(attempt)
            case Records(records):
                node.records.merge(records)
            case Discard(ref, digest):
                node.store.discard(ref, digest)
            case Measure() if not self._probes.full():
                self._probes.put_nowait(message)
            case Welcome(coordinator, epoch):
                if not self.welcomed and coordinator != node.profile.name:
                    log.info(
                        "joined the mesh %r; %s coordinates (epoch %d)", node.token.mesh, coordinator, epoch
                    )
                self._on_epoch(epoch)
            case Moved(addresses):
                self.successor = addresses
                self._link.close("the coordinator stepped down")

    async def _probe(self) -> None:
        while True:
            await self._node.gatherer.measure(await self._probes.get())
