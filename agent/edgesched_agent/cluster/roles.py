"""An agent's two roles, member and coordinator. The election says when to take which."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

from edgesched._errors import TaskError, error_of, failure_of
from edgesched._protocol.wire import Addresses, Join, PeerStatus, Running
from edgesched._transport.dial import connect, greet
from edgesched._transport.link import Link
from edgesched_agent.cluster.leader.leader import Leader, OutsideLedger
from edgesched_agent.cluster.membership import Membership
from edgesched_agent.cluster.peers import Peers
from edgesched_agent.node.local import LocalNode
from edgesched_coordinator.node.member import Ending

log = logging.getLogger(__name__)

OnGroup = Callable[[frozenset[str], int], None]  # given the members' boots, and the epoch that a new one saw
MakeLeader = Callable[[int, OnGroup, OutsideLedger | None], Leader]  # given the epoch first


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

    async def follow(self, peer: Addresses) -> Ending:
        """Returns when the link to that coordinator has ended, or could not be made. Raises NameTaken."""

        async def join() -> Ending:
            try:
                link = await connect(peer, self._node.context, self._peers.backlog_s)
            except ConnectionError as error:
                log.debug("cannot join the coordinator: %s", error)
                return Ending()
            try:
                return await self._membership.run(partial(_send_join, link), peer)
            except TaskError as error:  # the Join is too large to send
                link.close()
                return Ending(refusal=failure_of(error))

        ending = await _keep_joining(join, coordinating=False)
        if ending.refusal:
            self._peers.refused(peer, error_of(ending.refusal))
        return ending

    async def lead(self, epoch: int, on_group: OnGroup, ledger: OutsideLedger | None = None) -> None:
        """Coordinates until cancelled, with this node as a member like any other."""
        log.info("coordinating the mesh %r (epoch %d)", self._node.token.mesh, epoch)
        leader = self.leader = self._make_leader(epoch, on_group, ledger)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(leader.run())
                await _keep_joining(
                    lambda: self._membership.run(leader.admit_own, self._node.profile.addresses),
                    coordinating=True,
                )
        finally:
            self.step_down(())

    def step_down(self, successor: Addresses) -> None:
        """Sends the members and clients on to the successor, if one is known."""
        if self.leader:
            self.leader.close(successor)
            self.leader = None


async def _keep_joining(join: Callable[[], Awaitable[Ending]], *, coordinating: bool) -> Ending:
    began_at = time.monotonic()
    while True:
        ending = await join()
        if (pause_s := ending.rejoin_in_s(time.monotonic() - began_at, coordinating=coordinating)) is None:
            return ending
        await asyncio.sleep(pause_s)


def _send_join(link: Link, join: Join, running: list[Running]) -> Link:
    greet(link, join)
    for attempt in running:
        link.send(attempt)
    return link
