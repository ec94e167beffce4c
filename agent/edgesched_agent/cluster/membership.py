"""A member's side of the link to its coordinator: joins, then hands each message to the part it is for."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from edgesched._background import BackgroundTasks
from edgesched._protocol import wire
from edgesched._transport.link import HEARTBEAT_S, Link
from edgesched_agent.cluster.ledger_holder import Requests, hold_ledger
from edgesched_agent.node.advertiser import Advertiser
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.node.warnings import Warn
from edgesched_agent.runner.metering import NodeMeter
from edgesched_agent.runner.runner import Runner
from edgesched_agent.serving.node_serving import NodeServing
from edgesched_agent.storage.blob_fetcher import BlobFetcher
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.ledger_file import LedgerFile
from edgesched_agent.storage.record_store import RecordStore

log = logging.getLogger(__name__)

_WELCOME_WAIT_S = 5.0
_QUEUED_PROBES = 8
OnEpoch = Callable[[int], None]


@dataclass(frozen=True)
class Ending:
    """How a link to a coordinator ended."""

    was_welcomed: bool = False
    successor: wire.Addresses = ()  # where the coordinator sent this node


@dataclass
class _Session:
    """What lasts only as long as one link."""

    link: Link
    on_epoch: OnEpoch
    owes_records: bool  # its Join had only their digest
    successor: wire.Addresses = ()
    copies: BackgroundTasks = field(default_factory=BackgroundTasks)
    probes: asyncio.Queue[wire.Measure] = field(default_factory=lambda: asyncio.Queue(_QUEUED_PROBES))
    for_ledger: Requests = field(default_factory=asyncio.Queue)


@dataclass(frozen=True)
class Membership:
    node: LocalNode
    uplink: Uplink
    advertiser: Advertiser
    records: RecordStore
    ledger: LedgerFile
    store: BlobStore
    fetcher: BlobFetcher
    meter: NodeMeter
    runner: Runner
    serving: NodeServing
    warn: Warn

    async def run(
        self,
        send_join: Callable[[wire.Join, list[wire.Running]], Link],
        coordinator: wire.Addresses,
        on_epoch: OnEpoch,
    ) -> Ending:
        """Returns when the link ends. Raises TaskError if the coordinator refuses this node."""
        running = self.runner.attempts.report(time.monotonic())
        link = send_join(join := self._join(len(running)), running)
        self.uplink.opened(link)  # in the same turn of the loop, so that no change falls in between
        session = _Session(link, on_epoch, owes_records=join.members_digest is not None)
        try:
            answer = await link.receive(timeout_s=_WELCOME_WAIT_S)
            self._on_message(session, answer)
            if isinstance(answer, wire.Welcome):
                self._welcomed(answer, coordinator)
                await self._serve(session)
            return Ending(isinstance(answer, wire.Welcome), session.successor)
        finally:
            link.close()
            self.uplink.closed()
            self.runner.disown()
            session.copies.cancel()

    def _join(self, running: int) -> wire.Join:
        inventory = self.store.cache.inventory(time.monotonic())
        records, roll = self.records.registry.summary()
        return wire.Join(
            self.advertiser.advert(),
            self.records.epoch,
            records,
            inventory.holdings,
            inventory.blobs,
            tuple(self.runner.pool.warm()),
            running,
            self.runner.attempts.seen(),
            self.runner.device_cache.inventory(),
            self.serving.reports(),
            roll,
            dict(self.runner.attempts.reservations.holds),
        )

    def _welcomed(self, welcome: wire.Welcome, coordinator: wire.Addresses) -> None:
        if by_another := welcome.coordinator != self.node.profile.name:
            mesh = self.node.token.mesh
            log.info(
                "joined the mesh %r; %s coordinates (epoch %d)", mesh, welcome.coordinator, welcome.epoch
            )
        self.store.cache.needed = frozenset()  # the last coordinator's list held until now
        self.uplink.welcomed(coordinator, by_another=by_another)
        self.meter.rejoined()

    async def _serve(self, session: _Session) -> None:
        link = session.link
        link.listen(partial(self._on_message, session))
        async with asyncio.TaskGroup() as group:
            background = BackgroundTasks(group)
            background.start(self._measure_links(session))
            background.start(hold_ledger(self.ledger, link, session.for_ledger, self.warn))
            while not (await asyncio.wait([link.closed], timeout=HEARTBEAT_S))[0]:
                link.beat()
            background.cancel()
        if not session.successor:
            log.warning("lost the coordinator: %s", link.closed.result())

    def _on_message(self, session: _Session, message: wire.Message) -> None:
        match message:
            case wire.Assign():
                self.runner.assign(message)
            case wire.Stop(attempt):
                self.runner.stop(attempt)
            case wire.Preempt(attempt, grace_s, protected):
                self.runner.preempt(attempt, grace_s, protected=protected)
            case wire.Commit() | wire.More() | wire.Release():
                session.for_ledger.put_nowait(message)
            case wire.Settled(attempts):
                self.runner.attempts.settle(attempts)
            case wire.Records(records):
                self.records.merge(records)
                if session.owes_records and (unknown := self.records.registry.nodes_beyond(records)):
                    session.link.send(wire.Records(unknown))
                session.owes_records = False
            case wire.Discard(ref, digest):
                self.store.cache.discard(ref, digest)
            case wire.Prefetch():
                self.runner.prefetcher.hint(message)
            case wire.Needed(digests):
                self.store.cache.needed = frozenset(digests)
            case wire.Host():
                self.serving.replicas.host(message)
            case wire.Retire(replica):
                self.serving.replicas.retire(replica)
            case wire.Routes():
                self.serving.take_routes(message)
            case wire.Keep():
                session.copies.start(self.fetcher.keep(message))
            case wire.Measure() if not session.probes.full():
                session.probes.put_nowait(message)
            case wire.Welcome(_, epoch):
                session.on_epoch(epoch)
                self.records.see_epoch(epoch)
            case wire.Moved(addresses):
                session.successor = addresses
                session.link.close("the coordinator stepped down")

    async def _measure_links(self, session: _Session) -> None:
        while True:
            await self.fetcher.measure(await session.probes.get())
