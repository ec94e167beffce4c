"""Election by lease: whoever holds the mesh's key in etcd coordinates, and the others join it there."""

import asyncio
import contextlib
import logging
import random
import time
from dataclasses import dataclass

from edgesched._background import first_error
from edgesched._protocol.records import ETCD
from edgesched._protocol.wire import Addresses, Leadership, PeerStatus
from edgesched._security import rotation
from edgesched_agent.cluster.backend_conflict import BackendConflict
from edgesched_agent.cluster.etcd.client import EtcdClient, EtcdError
from edgesched_agent.cluster.etcd.lease import Claimant, Deposed, Lease, MeshKeys
from edgesched_agent.cluster.etcd.ledger import EtcdLedger
from edgesched_agent.cluster.keyring import Keyring
from edgesched_agent.cluster.peers import Peers
from edgesched_agent.cluster.roles import Roles
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.node.warnings import Warn
from edgesched_agent.storage.record_store import RecordStore
from edgesched_coordinator.cluster.election import PROBE_S
from edgesched_coordinator.node.roles import LISTEN_S

log = logging.getLogger(__name__)

_SEEK_S = 0.2
_CHECK_S = 5.0  # that etcd is there, and still names the coordinator that this node follows
_SPACE_S = 10.0  # between looks at how full etcd is
_SURVEYED = 32
_REWORD_S = 10.0  # the causes of an outage come and go, and each change is a line of the log


@dataclass
class LeaseElection:
    _client: EtcdClient
    _node: LocalNode
    _uplink: Uplink
    _records: RecordStore
    _keyring: Keyring
    _peers: Peers
    _roles: Roles
    _conflict: BackendConflict
    _warn: Warn
    founding: bool

    def __post_init__(self) -> None:
        self._keys = MeshKeys(self._client, self._node.origin)
        self._claim_from = time.monotonic() + (0.0 if self.founding else LISTEN_S)
        self._seen: dict[Addresses, None] = {}  # the latest last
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
        return self._unreachable or self._conflict.objection

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                while True:
                    try:
                        await self._step(group)
                    except EtcdError as error:
                        self._note_outage(str(error))
                    await self._pause()
        finally:
            await self._client.close()

    def answer(self, other: PeerStatus) -> PeerStatus:
        if self._conflict.accepts(own := self._status(), other):
            self.learn(other.addresses, other.boot)
        return own

    def learn(self, peer: Addresses, boot: str) -> None:
        self._seen[peer] = None
        if len(self._seen) > _SURVEYED:
            del self._seen[next(iter(self._seen))]

    async def _step(self, group: asyncio.TaskGroup) -> None:
        node, holder = self._node, await self._keys.read_holder()
        if not await self._has_latest_token():
            return
        if self._following and (self._following.done() or holder != self._holder):
            self._following.cancel()
            await asyncio.wait([self._following])
            self._following = None
        self._holder = holder
        if holder is None and node.profile.coordinates:
            if await self._may_claim() and (lease := await self._claim()):
                await self._lead(lease)
            return
        self._note_outage(None)
        self._warn("another etcd", None)
        if holder and holder.boot == node.profile.boot:
            if self._lease:  # etcd renews every lease when it gets its quorum back
                await self._lease.give_up()
        elif holder and not self._following:
            self._following = group.create_task(self._roles.follow(holder.addresses))

    async def _has_latest_token(self) -> bool:
        """If not, either etcd or this node is told of the other's."""
        keys, token, identity = self._keys, self._node.token, self._node.identity
        if keys.generation < token.generation:
            await keys.replace_token(token.generation, rotation.marks(token, identity.retired))
        elif keys.generation and not rotation.shows(keys.marks, token, "used"):
            after = rotation.after_seeing(identity, keys.marks)
            await self._keyring.take(rotation.left_out(identity) if after == identity else after)
        else:
            return True
        return False

    async def _pause(self) -> None:
        jitter = random.uniform(0.5, 1.5)
        await asyncio.sleep(_SEEK_S * jitter * (3 if self._unreachable else 1))
        if self._following and self._uplink.joined.is_set():
            await asyncio.wait([self._following], timeout=_CHECK_S * jitter)

    async def _may_claim(self) -> bool:
        """A node that has just started first asks its peers, so as not to start a second mesh."""
        if self._uplink.has_followed or self._lease:
            return True
        if time.monotonic() < self._claim_from:
            return False
        known = (profile.addresses for profile in self._records.registry.profiles())
        peers = dict.fromkeys([*self._peers.named, *reversed(self._seen), *known])
        answers = await asyncio.gather(*map(self._ask, list(peers)[:_SURVEYED]))
        if await self._keys.read_holder() or not await self._has_latest_token():
            return False
        rivals = [
            f"the node at {one.addresses[0]} has a coordinator that this node's etcd does not name. "
            "Give every node the same --etcd"
            for one in answers
            if one and (one.term or one.leader)
        ]
        self._warn("another etcd", min(rivals, default=None))
        if rivals or self._conflict.objection:
            self._note_outage(None)
            self._claim_from = time.monotonic() + PROBE_S / 2
            return False
        return True

    async def _claim(self) -> Lease | None:
        was_new = self._keys.is_new
        lease = await self._keys.claim(self._claimant(), self._records.epoch)
        if lease and was_new and ETCD in self._records.registry.holders():
            self._warn("empty etcd", "etcd had nothing of this mesh: it was wiped, or --etcd names another")
        return lease

    async def _lead(self, lease: Lease) -> None:
        self._lease = lease
        self._records.see_epoch(lease.epoch)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(lease.keep(self._claimant, self._note_outage))
                group.create_task(self._watch_members())
                group.create_task(self._watch_space())
                ledger = EtcdLedger(lease, self._records, await self._client.majority())
                await ledger.read_records()
                await self._roles.lead(lease.epoch, self._on_group, ledger)
        except* (Deposed, EtcdError) as errors:
            log.warning("no longer coordinating: %s", first_error(errors))
        finally:
            self._warn("etcd's members", None)
            self._warn("etcd's space", None)
            await lease.give_up()
        # A task group that is ending with an error drops a cancellation, and the agent would never stop.
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError

    async def _watch_members(self) -> None:
        while True:
            failing = await self._client.failing_members(self._keys.key)
            problem = f"not every member of etcd answers ({'; '.join(failing)})"
            self._warn("etcd's members", problem if failing and not self._unreachable else None)
            await asyncio.sleep(PROBE_S)

    async def _watch_space(self) -> None:
        while True:
            with contextlib.suppress(
                OSError
            ):  # an outage has its own warning, and `doctor` names other causes
                self._warn("etcd's space", await self._client.space_warning())
            await asyncio.sleep(_SPACE_S)

    def _claimant(self) -> Claimant:
        profile = self._node.profile
        return Claimant(profile.name, profile.boot, profile.addresses)

    def _note_outage(self, problem: str | None) -> None:
        if self._unreachable and not problem:
            log.info("etcd answers again")
        if not (problem and self._unreachable) or time.monotonic() >= self._warned_at + _REWORD_S:
            self._warned_at = time.monotonic()
            self._warn("etcd", problem)
        self._unreachable = problem

    def _status(self) -> PeerStatus:
        profile, leader = self._node.profile, self._roles.leader
        return PeerStatus(
            profile.boot,
            profile.started_at,
            profile.coordinates,
            profile.addresses,
            self._records.epoch,
            Leadership(leader.epoch, self._nodes) if leader else None,
            () if leader else self._uplink.coordinator,
            etcd=True,
        )

    async def _ask(self, peer: Addresses) -> PeerStatus | None:
        status = await self._peers.ask(peer, self._status())
        return status if status and self._conflict.accepts(self._status(), status) else None

    def _on_group(self, boots: frozenset[str], epoch: int) -> None:
        self._nodes = len(boots)
