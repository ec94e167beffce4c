"""What an agent does on meeting one of its mesh that has the other back end. They cannot share a ledger."""

import asyncio
import time

from edgesched._protocol.wire import PeerStatus
from edgesched_agent.cluster.node import Node
from edgesched_agent.config.settings import AgentError
from edgesched_coordinator.ledger.replication import ETCD

_HEEDED_S = 5.0  # longer than a failover, and than the pause between two questions to a peer
_LEFT_OUT = (
    "this mesh keeps its ledger in etcd, and this node was started without --etcd, so it will not "
    "coordinate. Start it with --etcd; or, to take the mesh out of etcd, run `edgesched leave-etcd`"
)


class BackendConflict:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._objection: str | None = None
        self._met_at = 0.0
        self._verdict: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @property
    def objection(self) -> str | None:
        """Why this agent must not claim now."""
        node = self._node
        if not node.profile.etcd and ETCD in node.records.registry.holders():
            return _LEFT_OUT
        return self._objection

    def meet(self, own: PeerStatus, other: PeerStatus) -> None:
        where, self._met_at = f"the node at {other.addresses[0]}", time.monotonic()
        if not _gives_way(own, other, settled=self._node.has_followed):
            if own.reign:
                how = "with" if other.etcd else "without"
                self._node.warn("rival", f"{where} is refused: it runs {how} --etcd, unlike this mesh")
            return
        if other.etcd:
            problem = f"{where} keeps this mesh's ledger in etcd. Start this node with the same --etcd"
        else:
            problem = (
                f"{where} runs this mesh without etcd. Leave out --etcd here; or, to move the mesh "
                "to etcd, restart every node with it"
            )
        self._objection = problem
        if own.epoch and not own.reign:  # it may be waiting for the rest of its mesh to be switched
            self._node.warn("rival", problem)
        elif not self._verdict.done():
            self._verdict.set_result(problem)

    async def run(self) -> None:
        """Raises AgentError when the agent has to stop."""
        while not self._verdict.done():
            if time.monotonic() > self._met_at + _HEEDED_S:
                self._objection = None
                self._node.warn("rival", None)
            self._node.warn("left out", _LEFT_OUT if self.objection is _LEFT_OUT else None)
            await asyncio.wait([self._verdict], timeout=_HEEDED_S / 5)
        raise AgentError(self._verdict.result(), exit_code=2)


def _gives_way(own: PeerStatus, other: PeerStatus, *, settled: bool) -> bool:
    """`settled`: it has been in a group since it started, so it is only between two coordinators."""
    if own.reign:
        rival = other.reign
        return rival is not None and (rival.nodes, own.started_at) > (own.reign.nodes, other.started_at)
    if own.leader or settled:
        return False
    if other.reign or other.leader:
        return True
    return other.epoch > 0 and (other.epoch, own.etcd) > (own.epoch, other.etcd)
