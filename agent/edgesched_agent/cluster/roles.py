"""An agent's roles, member and coordinator. Each back end of the election says when to take them."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod

from edgesched._errors import TaskError
from edgesched._protocol.records import Record
from edgesched._protocol.wire import Addresses, PeerStatus
from edgesched._transport.dial import WrongMesh, connect, dial, greet
from edgesched._transport.discovery import Announcement
from edgesched_agent.cluster.backend_conflict import BackendConflict
from edgesched_agent.cluster.leader.leader import Leader, OutsideLedger
from edgesched_agent.cluster.membership import Membership
from edgesched_agent.cluster.node import Node
from edgesched_agent.config.settings import AgentError
from edgesched_coordinator.cluster.election import RETRY_S, backlog_s

log = logging.getLogger(__name__)

LISTEN_S = 0.5  # mDNS answers come in about 50 ms
_NAME_WAIT_S = 3.0  # longer than the coordinator takes to miss this node's previous life


class NameTaken(Exception):
    pass


class Roles(ABC):
    def __init__(self, node: Node) -> None:
        self.leader: Leader | None = None
        self._node = node
        self._rivalry = BackendConflict(node)
        self._foreign: set[Addresses] = set()
        node.records.watchers.append(self._on_records)

    @property
    def obstacle(self) -> str | None:
        """Why this agent has no coordinator, where that is more than a failover."""
        return self._rivalry.objection

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._rivalry.run())
            await self._run()

    def answer(self, other: PeerStatus) -> PeerStatus:
        standing = self._standing()
        if other.etcd == standing.etcd:
            self._asked_by(other)
        else:
            self._rivalry.meet(standing, other)
        return standing

    def on_seen(self, sighting: Announcement) -> None:
        if sighting.fingerprint == self._node.credential.fingerprint:
            self._learn(sighting.addresses, sighting.boot)
        elif sighting.mesh == self._node.token.mesh and self._alone() and sighting.addresses:
            self._node.warn(
                "namesake",
                f"ignoring another mesh named {sighting.mesh!r} on this network: its token is not this "
                "node's. To join it, start this node with what `edgesched token` prints there",
            )

    @abstractmethod
    async def _run(self) -> None:
        """Calls `_join` or `_lead`, one at a time, for as long as the agent runs."""

    @abstractmethod
    def _standing(self) -> PeerStatus: ...

    @abstractmethod
    def _learn(self, peer: Addresses, boot: str) -> None: ...

    @abstractmethod
    def _on_group(self, boots: frozenset[str], epoch: int) -> None:
        """The agents that follow this one have changed."""

    def _asked_by(self, other: PeerStatus) -> None:
        self._learn(other.addresses, other.boot)

    def _on_epoch(self, epoch: int) -> None:
        self._node.records.see_epoch(epoch)

    @property
    def _backlog_s(self) -> float:
        return backlog_s(self._node.records.registry.size())

    def _alone(self) -> bool:
        return all(known.name == self._node.profile.name for known in self._node.records.registry.profiles())

    def _on_records(self, news: tuple[Record, ...]) -> None:
        if not self._alone():
            self._node.warn("namesake", None)

    async def _ask(self, peer: Addresses) -> PeerStatus | None:
        """None if the peer cannot be reached, or has the other back end."""
        link, standing, warning = None, None, None
        try:
            link = await dial(peer, self._node.context, self._standing(), self._backlog_s)
            answer = await link.receive(timeout_s=3 + self._backlog_s)
            standing = answer if isinstance(answer, PeerStatus) else None
        except WrongMesh as error:
            warning = self._wrong_token(peer, error)
        except TaskError as error:
            warning = f"{peer[0]} refuses this node: {error.message}"
        except ConnectionError as error:
            log.debug("no answer from a peer: %s", error)
            if self._alone() and peer[0] in self._node.settings.peers:
                warning = f"cannot reach the peer {error}"
        finally:
            if link:
                link.close()
        self._node.warn(f"peer {peer}", warning)
        if standing and standing.etcd != self._node.profile.etcd:
            self._rivalry.meet(self._standing(), standing)
            return None
        return standing

    def _wrong_token(self, peer: Addresses, error: WrongMesh) -> str | None:
        named = {(text,) for text in self._node.settings.peers}
        if peer not in named:
            return None  # a remembered address that another mesh has since taken
        self._foreign.add(peer)
        problem = (
            f"the peer {error}: this node's token is wrong for it. "
            "Run `edgesched token` on that node, and pass what it prints as --token"
        )
        if self._foreign == named and self._alone() and not self._node.records.registry.services():
            raise AgentError(problem, exit_code=2)
        return problem

    async def _join(self, peer: Addresses) -> Membership | None:
        """Returns when the link to the coordinator has ended, or could not be made."""
        node, membership = self._node, None
        give_up_at = time.monotonic() + _NAME_WAIT_S
        while True:
            try:
                link = await connect(peer, node.context, self._backlog_s)
                join, running = node.join_messages()
                greet(link, join)
                for attempt in running:
                    link.send(attempt)
                membership = Membership(node, link, peer, self._on_epoch)
                await membership.run()
            except ConnectionError as error:
                log.debug("cannot join the coordinator: %s", error)
            except TaskError as error:
                if error.code == "conflict":
                    if time.monotonic() >= give_up_at:
                        raise NameTaken(error.message) from None
                    await asyncio.sleep(0.2)
                    continue
                node.warn(f"peer {peer}", f"{peer[0]} refuses this node: {error.message}")
            return membership

    async def _lead(self, epoch: int, ledger: OutsideLedger | None = None) -> None:
        node = self._node
        log.info("coordinating the mesh %r (epoch %d)", node.token.mesh, epoch)
        leader = self.leader = Leader(node, epoch, self._on_group, ledger)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(leader.run())
                while True:  # again only if an internal error broke the link
                    link = leader.admit_own(*node.join_messages())
                    await Membership(node, link, node.profile.addresses, self._on_epoch).run()
                    await asyncio.sleep(RETRY_S)
        finally:
            leader.close(())
            if self.leader is leader:
                self.leader = None
