"""Carries out the built-in election: asks peers, joins the coordinator, or becomes it."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import Any

from edgesched._protocol.records import Member, Record
from edgesched._protocol.wire import Addresses, PeerStatus
from edgesched_agent.cluster.node import Node
from edgesched_agent.cluster.roles import LISTEN_S, Roles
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


class PeerElection(Roles):
    def __init__(self, node: Node, *, founding: bool) -> None:
        super().__init__(node)
        profile = node.profile
        self._election = Election(
            boot=profile.boot,
            started_at=profile.started_at,
            coordinates=profile.coordinates,
            addresses=profile.addresses,
            epoch=node.records.epoch,
            now=time.monotonic(),
            listen_s=0.0 if founding else LISTEN_S,
        )
        self._group = asyncio.TaskGroup()
        self._role: asyncio.Task[None] | None = None  # leading or following
        self._stirred = asyncio.Event()
        self._running = False
        for peer in node.settings.peers:
            self._election.learn((peer,))
        for known in node.records.registry.profiles():
            self._election.learn(known.addresses, known.boot)
        node.records.watchers.append(self._learn_members)

    async def _run(self) -> None:
        async with self._group:
            self._running = True
            try:
                while True:
                    self._election.addresses = self._node.profile.addresses
                    self._heed()
                    self._apply(self._election.tick(time.monotonic()))
                    self._stirred.clear()
                    pause_s = RETRY_S / 2 if self._election.role == "seeking" else TICK_S
                    timer = asyncio.get_running_loop().call_later(pause_s, self._stirred.set)
                    await self._stirred.wait()
                    timer.cancel()
            finally:
                self._running = False

    def _standing(self) -> PeerStatus:
        return self._election.standing(time.monotonic())

    def _asked_by(self, other: PeerStatus) -> None:
        self._heed()
        self._apply(self._election.asked_by(other, time.monotonic()))

    def _learn(self, peer: Addresses, boot: str) -> None:
        self._election.learn(peer, boot)
        self._stirred.set()

    def _learn_members(self, news: tuple[Record, ...]) -> None:
        for record in news:
            if isinstance(record.value, Member) and (profile := record.value.profile):
                self._election.learn(profile.addresses, profile.boot)

    def _heed(self) -> None:
        """Call before any event that may end in a claim."""
        self._election.coordinates = self._node.profile.coordinates and not self._rivalry.objection

    def _apply(self, effects: list[Effect]) -> None:
        if not self._running:
            return
        for effect in effects:
            match effect:
                case Ask(peer):
                    self._group.create_task(self._trade(peer))
                case Follow(peer):
                    self._take_role(self._follow(peer))
                case Lead(epoch):
                    self._node.records.see_epoch(epoch)
                    if self.leader:
                        self.leader.raise_epoch(epoch)
                    elif not self._role or self._role.get_name() != "lead":
                        self._take_role(self._reign(), "lead")
                case StepDown(successor):
                    log.info("found a larger or older group at %s; stepping down", successor[0])
                    if self.leader:
                        self.leader.close(successor)
                        self.leader = None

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

    async def _trade(self, peer: Addresses) -> None:
        standing = await self._ask(peer)
        self._heed()
        self._apply(self._election.answered(peer, standing, time.monotonic()))

    async def _follow(self, peer: Addresses) -> None:
        membership = await self._join(peer)
        self._role = None
        successor, joined = (membership.successor, membership.welcomed) if membership else ((), False)
        seniors, heirs = place_in_line(self._node.profile, self._node.records.registry)
        now = time.monotonic()
        self._apply(
            self._election.lost(now, successor=successor, joined=joined, seniors=seniors, heirs=heirs)
        )
        self._stirred.set()

    async def _reign(self) -> None:
        await self._lead(self._election.epoch)

    def _on_epoch(self, epoch: int) -> None:
        self._election.welcomed(epoch)
        super()._on_epoch(epoch)

    def _on_group(self, boots: frozenset[str], epoch: int) -> None:
        self._apply(self._election.group_changed(boots, epoch))
