"""Carries out the built-in election: asks peers, joins the coordinator, or becomes it."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from edgesched._protocol.records import Member, Record
from edgesched._protocol.wire import Addresses, PeerStatus
from edgesched_agent.cluster.backend_conflict import BackendConflict
from edgesched_agent.cluster.peers import Peers
from edgesched_agent.cluster.roles import LISTEN_S, Roles
from edgesched_agent.node.local import LocalNode
from edgesched_agent.process.timer import wait_for_event
from edgesched_agent.storage.record_store import RecordStore
from edgesched_coordinator.cluster.election import (
    RETRY_S,
    TICK_S,
    Ask,
    Effect,
    Election,
    Follow,
    Lead,
    StepDown,
    place_in_line,
)

log = logging.getLogger(__name__)


@dataclass
class PeerElection:
    _node: LocalNode
    _records: RecordStore
    _peers: Peers
    _roles: Roles
    _conflict: BackendConflict
    founding: bool

    def __post_init__(self) -> None:
        profile = self._node.profile
        self._election = Election(
            boot=profile.boot,
            started_at=profile.started_at,
            coordinates=profile.coordinates,
            addresses=profile.addresses,
            epoch=self._records.epoch,
            now=time.monotonic(),
            listen_s=0.0 if self.founding else LISTEN_S,
        )
        self._group = asyncio.TaskGroup()
        self._role: asyncio.Task[None] | None = None  # leading or following
        self._wake = asyncio.Event()
        self._running = False
        for peer in self._peers.named:
            self._election.learn(peer)
        for known in self._records.registry.profiles():
            self._election.learn(known.addresses, known.boot)
        self._records.watchers.append(self._learn_members)

    @property
    def obstacle(self) -> str | None:
        return self._conflict.objection

    async def run(self) -> None:
        async with self._group:
            self._running = True
            try:
                while True:
                    self._election.addresses = self._node.profile.addresses
                    self._update_eligibility()
                    self._apply(self._election.tick(time.monotonic()))
                    self._wake.clear()
                    await wait_for_event(
                        self._wake, RETRY_S / 2 if self._election.role == "seeking" else TICK_S
                    )
            finally:
                self._running = False

    def answer(self, other: PeerStatus) -> PeerStatus:
        own = self._status()
        if self._conflict.accepts(own, other):
            self._update_eligibility()
            self._apply(self._election.asked_by(other, time.monotonic()))
        return own

    def learn(self, peer: Addresses, boot: str) -> None:
        self._election.learn(peer, boot)
        self._wake.set()

    def _status(self) -> PeerStatus:
        return self._election.standing(time.monotonic())

    def _learn_members(self, news: tuple[Record, ...]) -> None:
        for record in news:
            if isinstance(record.value, Member) and (profile := record.value.profile):
                self._election.learn(profile.addresses, profile.boot)

    def _update_eligibility(self) -> None:
        """Call before any event that may end in a claim."""
        self._election.coordinates = self._node.profile.coordinates and not self._conflict.objection

    def _apply(self, effects: list[Effect]) -> None:
        if not self._running:
            return
        for effect in effects:
            match effect:
                case Ask(peer):
                    self._group.create_task(self._ask(peer))
                case Follow(peer):
                    self._take_role(self._follow(peer))
                case Lead(epoch):
                    self._records.see_epoch(epoch)
                    if self._roles.leader:
                        self._roles.leader.raise_epoch(epoch)
                    elif not self._role or self._role.get_name() != "lead":
                        self._take_role(self._lead(), "lead")
                case StepDown(successor):
                    log.info("found a larger or older group at %s; stepping down", successor[0])
                    self._roles.step_down(successor)

    def _take_role(self, work: Coroutine[Any, Any, None], name: str = "follow") -> None:
        """Starts once the previous role has cleaned up after itself."""
        previous = self._role

        async def in_turn() -> None:
            if previous:
                await asyncio.wait([previous])
            await work

        if previous:
            previous.cancel()
        self._role = self._group.create_task(in_turn(), name=name)
        self._role.add_done_callback(lambda _: work.close())  # it may be cancelled before it begins

    async def _ask(self, peer: Addresses) -> None:
        status = await self._peers.ask(peer, self._status())
        if status and not self._conflict.accepts(self._status(), status):
            status = None
        self._update_eligibility()
        self._apply(self._election.answered(peer, status, time.monotonic()))

    async def _follow(self, peer: Addresses) -> None:
        ending = await self._roles.follow(peer, self._election.welcomed)
        self._role = None
        successor, joined = ending.successor, ending.was_welcomed
        seniors, candidates = place_in_line(self._node.profile, self._records.registry)
        now = time.monotonic()
        self._apply(
            self._election.lost(
                now, successor=successor, joined=joined, seniors=seniors, candidates=candidates
            )
        )
        self._wake.set()

    async def _lead(self) -> None:
        await self._roles.lead(self._election.epoch, self._election.welcomed, self._on_group)

    def _on_group(self, boots: frozenset[str], epoch: int) -> None:
        self._apply(self._election.group_changed(boots, epoch))
