"""An agent's two roles, member and coordinator. The election says when to take which."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from edgesched._errors import TaskError
from edgesched._protocol.wire import Addresses, Join, PeerStatus, Running
from edgesched._transport.dial import connect, greet
from edgesched._transport.link import Link
from edgesched_agent.cluster.leader.leader import Leader, OutsideLedger
from edgesched_agent.cluster.membership import Ending, Membership, OnEpoch
from edgesched_agent.cluster.peers import Peers
from edgesched_agent.node.local import LocalNode
from edgesched_coordinator.cluster.election import RETRY_S

log = logging.getLogger(__name__)

LISTEN_S = 0.5  # for peers, before a new agent may coordinate: mDNS answers come in about 50 ms
_NAME_WAIT_S = 3.0  # longer than the coordinator takes to miss this node's previous run
_NAME_RETRY_S = 0.2

OnGroup = Callable[[frozenset[str], int], None]  # given the members' boots, and the epoch that a new one saw
MakeLeader = Callable[[int, OnGroup, OutsideLedger | None], Leader]  # given the epoch first


class NameTaken(Exception):
    pass


class ElectionBackend(Protocol):
    @property
    def obstacle(self) -> str | None:
        """Why this agent has no coordinator, where that is more than a failover."""

    async def run(self) -> None:
        """Takes one role at a time, for as long as the agent runs."""

    def answer(self, other: PeerStatus) -> PeerStatus:
        """This agent's status, for a peer that has called with its own."""

    def learn(self, peer: Addresses, boot: str) -> None:
        """Another agent of this mesh was seen."""


class Roles:
    def __init__(
        self, node: LocalNode, peers: Peers, membership: Membership, make_leader: MakeLeader
    ) -> None:
        self.leader: Leader | None = None  # while this agent coordinates
        self._node = node
        self._peers = peers
        self._membership = membership
        self._make_leader = make_leader

    async def follow(self, peer: Addresses, on_epoch: OnEpoch) -> Ending:
        """Returns when the link to that coordinator has ended, or could not be made. Raises NameTaken."""
        give_up_at = time.monotonic() + _NAME_WAIT_S
        while True:
            try:
                link = await connect(peer, self._node.context, self._peers.backlog_s)
                return await self._membership.run(partial(_send_join, link), peer, on_epoch)
            except ConnectionError as error:
                log.debug("cannot join the coordinator: %s", error)
                return Ending()
            except TaskError as error:
                if error.code != "conflict":
                    self._peers.refused(peer, error)
                    return Ending()
                if time.monotonic() >= give_up_at:
                    raise NameTaken(error.message) from None
            await asyncio.sleep(_NAME_RETRY_S)

    async def lead(
        self, epoch: int, on_epoch: OnEpoch, on_group: OnGroup, ledger: OutsideLedger | None = None
    ) -> None:
        """Coordinates until cancelled, with this node as a member like any other."""
        log.info("coordinating the mesh %r (epoch %d)", self._node.token.mesh, epoch)
        leader = self.leader = self._make_leader(epoch, on_group, ledger)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(leader.run())
                while True:  # again only if an internal error broke the link
                    await self._membership.run(leader.admit_own, self._node.profile.addresses, on_epoch)
                    await asyncio.sleep(RETRY_S)
        finally:
            self.step_down(())

    def step_down(self, successor: Addresses) -> None:
        """Sends the members and clients on to the successor, if one is known."""
        if self.leader:
            self.leader.close(successor)
            self.leader = None


def _send_join(link: Link, join: Join, running: list[Running]) -> Link:
    greet(link, join)
    for attempt in running:
        link.send(attempt)
    return link
