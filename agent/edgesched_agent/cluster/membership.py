"""Drives the member's core over one link to a coordinator, and does the I/O that it asks for."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from edgesched._background import BackgroundTasks
from edgesched._protocol import wire
from edgesched._transport.link import HEARTBEAT_S, Link
from edgesched_agent.node.advertiser import Advertiser
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.node.warnings import Warn
from edgesched_agent.runner.metering import NodeMeter
from edgesched_agent.runner.runner import Runner
from edgesched_agent.serving.node_serving import NodeServing
from edgesched_agent.storage.blob_fetcher import BlobFetcher
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.ledger_file import LedgerDamaged, LedgerFile, LedgerUnwritable
from edgesched_agent.storage.logs.archive import Logs
from edgesched_agent.storage.record_store import RecordStore
from edgesched_agent.storage.vote_file import VoteFile
from edgesched_coordinator.node.ledger_holder import (
    Disconnect,
    DiskJob,
    LedgerHolder,
    Read,
    ReadPage,
    Reopen,
    Tidy,
    Unreadable,
    Unwritable,
    Write,
)
from edgesched_coordinator.node.member import Beat, Effect, Ending, Joined, Member, Transfer
from edgesched_coordinator.node.voter import CastVotes

log = logging.getLogger(__name__)

_QUEUED_PROBES = 8


@dataclass
class _Session:
    """What lasts only as long as one link."""

    member: Member
    link: Link
    coordinator: wire.Addresses
    copies: BackgroundTasks = field(default_factory=BackgroundTasks)
    probes: asyncio.Queue[wire.Measure] = field(default_factory=lambda: asyncio.Queue(_QUEUED_PROBES))
    disk_jobs: asyncio.Queue[DiskJob] = field(default_factory=asyncio.Queue)
    vote_jobs: asyncio.Queue[CastVotes] = field(default_factory=asyncio.Queue)


@dataclass(frozen=True)
class Membership:
    node: LocalNode
    uplink: Uplink
    advertiser: Advertiser
    records: RecordStore
    ledger: LedgerFile
    votes: VoteFile
    store: BlobStore
    fetcher: BlobFetcher
    logs: Logs
    meter: NodeMeter
    runner: Runner
    serving: NodeServing
    warn: Warn

    async def run(
        self, send_join: Callable[[wire.Join, list[wire.Running]], Link], coordinator: wire.Addresses
    ) -> Ending:
        """Returns when the link ends."""
        runner, now = self.runner, time.monotonic()
        member = Member(self.node.profile.name, self.records, self.store.cache, runner, self.serving, now)
        resident = runner.device_cache.inventory()
        link = send_join(
            *member.join(self.advertiser.advert(), runner.pool.warm(), resident, self.votes.id, now)
        )
        self.uplink.opened(link)  # in the same turn of the loop, so that no change falls in between
        session = _Session(member, link, coordinator)
        try:
            await self._serve(session)
        finally:
            link.close()
            self.uplink.closed()
            ending = member.leave()
            session.copies.cancel()
        if ending.was_welcomed and not ending.successor:
            log.warning("lost the coordinator: %s", link.closed.result())
        return ending

    async def _serve(self, session: _Session) -> None:
        session.link.listen(partial(self._on_message, session))
        async with asyncio.TaskGroup() as group:
            background = BackgroundTasks(group)
            background.start(self._measure_links(session))
            background.start(self._work_on_ledger(session))
            background.start(self._cast_votes(session))
            while not (await asyncio.wait([session.link.closed], timeout=HEARTBEAT_S))[0]:
                self._carry_out(session, session.member.beat(time.monotonic()))
            background.cancel()

    def _on_message(self, session: _Session, message: wire.Message) -> None:
        if effects := session.member.received(message):
            self._carry_out(session, effects)
        elif isinstance(message, wire.Settled):
            self.runner.progress.set()

    def _carry_out(self, session: _Session, effects: Sequence[Effect]) -> None:
        for effect in effects:
            match effect:
                case wire.Message():
                    session.link.send(effect)
                case Write() | Read() | ReadPage() | Tidy() | Reopen():
                    session.disk_jobs.put_nowait(effect)
                case CastVotes():
                    session.vote_jobs.put_nowait(effect)
                case Beat():
                    session.link.beat()
                case Transfer(wire.Prefetch() as prefetch):
                    self.runner.prefetcher.hint(prefetch)
                case Transfer(wire.Keep() as keep):
                    session.copies.start(self.fetcher.keep(keep))
                case Transfer(wire.Neighbours() as neighbours):
                    self.logs.set_neighbours(neighbours)
                case Transfer(wire.Measure() as measure) if not session.probes.full():
                    session.probes.put_nowait(measure)
                case Joined(welcome, by_another):
                    if by_another:
                        joined = "joined the mesh %r; %s coordinates (epoch %d)"
                        log.info(joined, self.node.token.mesh, welcome.coordinator, welcome.epoch)
                    self.uplink.welcomed(session.coordinator, by_another=by_another)
                    self.meter.rejoined()
                case Unreadable(problem):
                    self.warn("unreadable ledger", problem)
                case Unwritable(problem):
                    log.warning("this node %s", problem or "can write its ledger again")
                case Disconnect(reason):
                    session.link.abort(reason)

    async def _work_on_ledger(self, session: _Session) -> None:
        while True:
            self._carry_out(session, await self._do(await session.disk_jobs.get(), session.member.ledger))

    async def _do(self, job: DiskJob, holder: LedgerHolder) -> Sequence[Effect]:
        try:
            match job:
                case Write(wire.Commit() as commit):
                    return holder.written(await self.ledger.commit(commit))
                case Write():
                    await self.ledger.clear()
                    return holder.written(wire.Released())
                case Read(query):
                    return holder.found(await self.ledger.answer(query))
                case Tidy():
                    return holder.tidied(await self.ledger.tidy())
                case ReadPage(start):
                    return holder.read(*await self.ledger.page(start))
                case Reopen():
                    return holder.reopened(await self.ledger.open(), time.monotonic())
        except LedgerDamaged:
            return holder.damaged()
        except LedgerUnwritable as error:
            return holder.failed(str(error), time.monotonic())

    async def _cast_votes(self, session: _Session) -> None:
        while True:
            answers = await self.votes.cast((await session.vote_jobs.get()).votes)
            self._carry_out(session, session.member.votes.cast(answers))

    async def _measure_links(self, session: _Session) -> None:
        while True:
            await self.fetcher.measure(await session.probes.get())
