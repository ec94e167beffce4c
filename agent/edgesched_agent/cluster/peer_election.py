"""Carries out the built-in election: asks peers, joins the coordinator, or becomes it."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from edgesched._protocol.wire import Addresses, PeerStatus
from edgesched_agent.cluster.backend_conflict import BackendConflict
from edgesched_agent.cluster.peers import Peers
from edgesched_agent.cluster.roles import Roles
from edgesched_agent.node.local import LocalNode
from edgesched_agent.process.timer import wait_for_event
from edgesched_agent.storage.record_store import RecordStore
from edgesched_coordinator.cluster.election import Ask, Follow, Lead, StepDown
from edgesched_coordinator.node.roles import Effect, PeerRoles, RaiseEpoch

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
        self._core = PeerRoles(
            lambda: self._node.profile,
            self._records,
            self._peers.named,
            time.monotonic(),
            founding=self.founding,
            may_coordinate=lambda: not self._conflict.objection,
        )
        self._group = asyncio.TaskGroup()
        self._role: asyncio.Task[None] | None = None  # leading or following
        self._wake = asyncio.Event()
        self._running = False

    @property
    def obstacle(self) -> str | None:
        return self._conflict.objection

    async def run(self) -> None:
        async with self._group:
            self._running = True
            try:
                while True:
                    self._apply(self._core.wake(time.monotonic()))
                    self._wake.clear()
                    await wait_for_event(self._wake, self._core.wake_at - time.monotonic())
            finally:
                self._running = False

    def answer(self, other: PeerStatus) -> PeerStatus:
        own = self._status()
        if self._running and self._conflict.accepts(own, other):  # or the core's effects would be lost
            self._apply(self._core.asked_by(other, time.monotonic()))
        return own

    def learn(self, peer: Addresses, boot: str) -> None:
        self._core.learn(peer, boot, time.monotonic())
        self._wake.set()

    def _status(self) -> PeerStatus:
        return self._core.status(time.monotonic())

    def _apply(self, effects: list[Effect]) -> None:
        if not self._running:
            return
        for effect in effects:
            match effect:
                case Ask(peer):
                    self._group.create_task(self._ask(peer))
                case Follow(peer):
                    self._take_role(self._follow(peer))
                case Lead():
                    self._take_role(self._lead())
                case RaiseEpoch(epoch) if self._roles.leader:  # or else it is yet to begin, with this epoch
                    self._roles.leader.raise_epoch(epoch)
                case StepDown(successor):
                    log.info("found a larger or older group at %s; stepping down", successor[0])
                    self._roles.step_down(successor)

    def _take_role(self, work: Coroutine[Any, Any, None]) -> None:
        """Starts once the previous role has cleaned up after itself."""
        previous = self._role

        async def in_turn() -> None:
            if previous:
                await asyncio.wait([previous])
            await work

        if previous:
            previous.cancel()
        self._role = self._group.create_task(in_turn())
        self._role.add_done_callback(lambda _: work.close())  # it may be cancelled before it begins

    async def _ask(self, peer: Addresses) -> None:
        status = await self._peers.ask(peer, self._status())
        if status and not self._conflict.accepts(self._status(), status):
            status = None
        self._apply(self._core.answered(peer, status, time.monotonic()))

    async def _follow(self, peer: Addresses) -> None:
        ending = await self._roles.follow(peer)
        self._role = None
        self._apply(self._core.lost(ending, time.monotonic()))
        self._wake.set()

    async def _lead(self) -> None:
        await self._roles.lead(self._records.epoch, self._on_group)

    def _on_group(self, boots: frozenset[str], epoch: int) -> None:
        self._apply(self._core.group_changed(boots, epoch))
