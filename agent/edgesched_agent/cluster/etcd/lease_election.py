"""Election by lease: whoever holds the mesh's key in etcd coordinates, and the others join it there."""

import asyncio
import logging
import random
import time

from edgesched._protocol.wire import Addresses, Leadership, PeerStatus
from edgesched_agent.cluster.etcd.client import EtcdClient, EtcdError
from edgesched_agent.cluster.etcd.lease import Claimant, Deposed, Lease, Seat
from edgesched_agent.cluster.etcd.ledger import EtcdLedger
from edgesched_agent.cluster.node import Node
from edgesched_agent.cluster.roles import LISTEN_S, Roles
from edgesched_coordinator.cluster.election import PATROL_S
from edgesched_coordinator.ledger.replication import ETCD

log = logging.getLogger(__name__)

_SEEK_S = 0.2
_CHECK_S = 5.0  # that etcd is there, and still names the coordinator that this node follows
_SURVEYED = 32
_REWORD_S = 10.0  # the causes of an outage come and go, and each change is a line of the log


class LeaseElection(Roles):
    def __init__(self, node: Node, cluster: EtcdClient, *, founding: bool) -> None:
        super().__init__(node)
        self._seat = Seat(cluster, node.credential.fingerprint)
        self._claim_from = time.monotonic() + (0.0 if founding else LISTEN_S)
        self._peers: dict[Addresses, None] = {}  # the latest last
        self._nodes = 1
        self._lease: Lease | None = None  # the last that it held
        self._unreachable: str | None = None
        self._warned_at = 0.0
        self._holder: Claimant | None = None
        self._following: asyncio.Task[object] | None = None

    @property
    def obstacle(self) -> str | None:
        if self._holder and not self._unreachable and self._holder.boot != self._node.profile.boot:
            return f"it cannot reach {self._holder.name}, which holds the lease in etcd"
        return self._unreachable or super().obstacle

    async def _run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                while True:
                    try:
                        await self._step(group)
                    except EtcdError as error:
                        self._warn(str(error))
                    await self._pause()
        finally:
            await self._seat.cluster.close()

    async def _step(self, group: asyncio.TaskGroup) -> None:
        node, holder = self._node, await self._seat.look()
        if self._following and (self._following.done() or holder != self._holder):
            self._following.cancel()
            await asyncio.wait([self._following])
            self._following = None
        self._holder = holder
        if holder is None and node.profile.coordinates:
            if await self._may_claim() and (lease := await self._claim()):
                await self._reign(lease)
            return
        self._warn(None)
        node.warn("another etcd", None)
        if holder and holder.boot == node.profile.boot:
            if self._lease:  # etcd renews every lease when it gets its quorum back
                await self._lease.give_up()
        elif holder and not self._following:
            self._following = group.create_task(self._join(holder.addresses))

    async def _pause(self) -> None:
        jitter = random.uniform(0.5, 1.5)
        await asyncio.sleep(_SEEK_S * jitter * (3 if self._unreachable else 1))
        if self._following and self._node.joined.is_set():
            await asyncio.wait([self._following], timeout=_CHECK_S * jitter)

    async def _may_claim(self) -> bool:
        """A node that has just started first asks its peers, lest it found a rival to their mesh."""
        node = self._node
        if node.has_followed or self._lease:
            return True
        if time.monotonic() < self._claim_from:
            return False
        known = (profile.addresses for profile in node.records.registry.profiles())
        peers = dict.fromkeys([*((peer,) for peer in node.settings.peers), *reversed(self._peers), *known])
        answers = await asyncio.gather(*map(self._ask, list(peers)[:_SURVEYED]))
        if await self._seat.look():
            return False
        rivals = [
            f"the node at {one.addresses[0]} has a coordinator that this node's etcd does not name. "
            "Give every node the same --etcd"
            for one in answers
            if one and (one.reign or one.leader)
        ]
        node.warn("another etcd", min(rivals, default=None))
        if rivals or self._rivalry.objection:
            self._warn(None)
            self._claim_from = time.monotonic() + PATROL_S / 2
            return False
        return True

    async def _claim(self) -> Lease | None:
        node, was_new = self._node, self._seat.is_new
        lease = await self._seat.claim(self._claimant(), node.records.epoch)
        if lease and was_new and ETCD in node.records.registry.holders():
            node.warn("empty etcd", "etcd had nothing of this mesh: it was wiped, or --etcd names another")
        return lease

    async def _reign(self, lease: Lease) -> None:
        node, self._lease = self._node, lease
        node.records.see_epoch(lease.epoch)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(lease.keep(self._claimant, self._warn))
                group.create_task(self._watch_members())
                ledger = EtcdLedger(lease, node.records, await self._seat.cluster.majority())
                await ledger.read_records()
                await self._lead(lease.epoch, ledger)
        except* (Deposed, EtcdError) as errors:
            cause: BaseException = errors
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            log.warning("no longer coordinating: %s", cause)
        finally:
            node.warn("etcd's members", None)
            await lease.give_up()
        # A task group that is ending with an error drops a cancellation, and the agent would never stop.
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError

    async def _watch_members(self) -> None:
        while True:
            ailing = await self._seat.cluster.ailing(self._seat.key)
            problem = f"not every member of etcd answers ({'; '.join(ailing)})"
            self._node.warn("etcd's members", problem if ailing and not self._unreachable else None)
            await asyncio.sleep(PATROL_S)

    def _claimant(self) -> Claimant:
        profile = self._node.profile
        return Claimant(profile.name, profile.boot, profile.addresses)

    def _warn(self, problem: str | None) -> None:
        if self._unreachable and not problem:
            log.info("etcd answers again")
        if not (problem and self._unreachable) or time.monotonic() >= self._warned_at + _REWORD_S:
            self._warned_at = time.monotonic()
            self._node.warn("etcd", problem)
        self._unreachable = problem

    def _standing(self) -> PeerStatus:
        node, profile = self._node, self._node.profile
        return PeerStatus(
            profile.boot,
            profile.started_at,
            profile.coordinates,
            profile.addresses,
            node.records.epoch,
            Leadership(self.leader.epoch, self._nodes) if self.leader else None,
            () if self.leader else node.coordinator,
            etcd=True,
        )

    def _learn(self, peer: Addresses, boot: str) -> None:
        self._peers[peer] = None
        if len(self._peers) > _SURVEYED:
            del self._peers[next(iter(self._peers))]

    def _on_group(self, boots: frozenset[str], epoch: int) -> None:
        self._nodes = len(boots)
