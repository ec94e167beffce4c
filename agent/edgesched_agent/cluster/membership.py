"""One spell as a member of a coordinator's group, be that this agent's own or another's."""

import asyncio
import logging
from collections.abc import Callable

from edgesched._background import BackgroundTasks
from edgesched._protocol.wire import (
    Addresses,
    Assign,
    Commit,
    Committed,
    Discard,
    Host,
    Keep,
    Measure,
    Message,
    More,
    Moved,
    Needed,
    Offer,
    Preempt,
    Prefetch,
    Records,
    Release,
    Retire,
    Routes,
    Settled,
    Stop,
    Welcome,
)
from edgesched._transport.link import HEARTBEAT_S, Link
from edgesched_agent.cluster.node import Node
from edgesched_agent.storage.blob_copies import keep
from edgesched_agent.storage.ledger_file import LedgerDamaged, LedgerUnwritable

log = logging.getLogger(__name__)

_REOPEN_S = 5.0


class Membership:
    """Make one in the same turn of the loop as the Join is sent, so that no change falls in between."""

    def __init__(
        self, node: Node, link: Link, coordinator: Addresses, on_epoch: Callable[[int], None]
    ) -> None:
        self.successor: Addresses = ()
        self.welcomed = False
        self._node = node
        self._link = link
        node.uplink.opened(link)
        self._coordinator = coordinator
        self._on_epoch = on_epoch
        self._problem: str | None = None
        self._owes_records = node.records.registry.brief()[1] is not None  # its Join had only their digest
        self._keeping = BackgroundTasks()
        self._probes: asyncio.Queue[Measure] = asyncio.Queue(8)
        self._for_ledger: asyncio.Queue[More | Commit | Release] = asyncio.Queue()  # one of each at most

    async def run(self) -> None:
        """Returns when the link ends. Raises TaskError if the coordinator refuses this node."""
        node, link = self._node, self._link
        try:
            answer = await link.receive(timeout_s=5)
            self._on_message(answer)
            if not isinstance(answer, Welcome):
                return
            self.welcomed = True
            node.store.cache.needed = frozenset()  # the last coordinator's word held until now
            node.uplink.welcomed(self._coordinator, by_another=answer.coordinator != node.profile.name)
            node.meter.rejoined()
            link.listen(self._on_message)
            async with asyncio.TaskGroup() as group:
                background = [group.create_task(self._probe()), group.create_task(self._keep_ledger())]
                while not (await asyncio.wait([link.closed], timeout=HEARTBEAT_S))[0]:
                    link.beat()
                for chore in background:
                    chore.cancel()
            if not self.successor:
                log.warning("lost the coordinator: %s", link.closed.result())
        finally:
            link.close()
            node.uplink.closed()
            node.runner.disown()
            self._keeping.cancel()

    def _on_message(self, message: Message) -> None:
        node = self._node
        match message:
            case Assign():
                node.runner.assign(message)
            case Stop(attempt):
                node.runner.stop(attempt)
            case Preempt(attempt, grace_s, protected):
                node.runner.preempt(attempt, grace_s, protected=protected)
            case Commit() | More() | Release():
                self._for_ledger.put_nowait(message)
            case Settled(attempts):
                node.runner.attempts.settle(attempts)
            case Records(records):
                node.records.merge(records)
                if self._owes_records and (unknown := node.records.registry.nodes_beyond(records)):
                    self._link.send(Records(unknown))
                self._owes_records = False
            case Discard(ref, digest):
                node.store.cache.discard(ref, digest)
            case Prefetch():
                node.runner.prefetcher.hint(message)
            case Needed(digests):
                node.store.cache.needed = frozenset(digests)
            case Host():
                node.replicas.host(message)
            case Retire(replica):
                node.replicas.retire(replica)
            case Routes():
                node.serving.take_routes(message)
            case Keep():
                self._keeping.start(keep(message, node.store, node.fetcher))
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
            await self._node.fetcher.measure(await self._probes.get())

    async def _keep_ledger(self) -> None:
        ledger, link = self._node.ledger, self._link
        try:
            after: int | None = 0
            while after is not None:
                rows, after = await ledger.page(after)
                link.send(Offer(tuple(rows), last=after is None))
                if after is not None:
                    await self._for_ledger.get()
            while True:
                await self._write(await self._for_ledger.get())
        except LedgerDamaged:
            link.abort("this node's ledger was damaged")  # so that the coordinator fills the new one
        except LedgerUnwritable as error:
            link.send(Offer((), last=True))
            await self._until_readable(error)
            link.abort("this node can read its ledger again")  # it is offered on the next connection

    async def _until_readable(self, error: LedgerUnwritable) -> None:
        """Rows that were not offered must not be overwritten, so this node holds none meanwhile."""
        node = self._node
        while True:
            node.warn("unreadable ledger", f"cannot open its ledger: {error}")
            try:
                async with asyncio.timeout(_REOPEN_S):
                    request = await self._for_ledger.get()
            except TimeoutError:
                request = None
            try:
                await node.ledger.verify()
            except LedgerDamaged:
                break
            except LedgerUnwritable as still:
                error = still
            else:
                break
            if isinstance(request, Commit):
                self._link.send(Committed(request.number, f"cannot open its ledger: {error}"))
        node.warn("unreadable ledger", None)

    async def _write(self, request: More | Commit | Release) -> None:
        problem = None
        try:
            if isinstance(request, Commit):
                await self._node.ledger.commit(request.rows, request.drops)
            elif isinstance(request, Release):
                await self._node.ledger.clear()
        except LedgerUnwritable as error:
            problem = f"cannot write its ledger: {error}"
        if problem != self._problem:
            self._problem = problem
            log.warning("this node %s", problem or "can write its ledger again")
        if isinstance(request, Commit):
            self._link.send(Committed(request.number, problem))
