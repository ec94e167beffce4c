"""What an agent does on meeting one of its mesh that has the other back end. They cannot share a ledger."""

import asyncio

from edgesched._protocol.records import ETCD
from edgesched._protocol.wire import PeerStatus
from edgesched_agent.config.settings import AgentError
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.node.warnings import Warn
from edgesched_agent.process.timer import Timer
from edgesched_agent.storage.record_store import RecordStore

_REMEMBERED_S = 5.0  # longer than a failover, and than the pause between two questions to a peer
_LEFT_OUT = (
    "this mesh keeps its ledger in etcd, and this node was started without --etcd, so it will not "
    "coordinate. Start it with --etcd; or, to take the mesh out of etcd, run `edgesched leave-etcd`"
)


class BackendConflict:
    def __init__(self, uplink: Uplink, records: RecordStore, warn: Warn, *, has_etcd: bool) -> None:
        self._uplink = uplink
        self._registry = records.registry
        self._warn = warn
        self._has_etcd = has_etcd
        self._objection: str | None = None
        self._expiry = Timer(self._forget)
        self._fatal: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        records.watchers.append(lambda news: self._warn_if_left_out())
        self._warn_if_left_out()

    @property
    def objection(self) -> str | None:
        """Why this agent must not coordinate now."""
        return _LEFT_OUT if not self._has_etcd and ETCD in self._registry.holders() else self._objection

    def accepts(self, own: PeerStatus, other: PeerStatus) -> bool:
        """Whether the two have one back end. If not, one of them has to give way."""
        if own.etcd == other.etcd:
            return True
        self._expiry.set(_REMEMBERED_S)
        where = f"the node at {other.addresses[0]}"
        if not _gives_way(own, other, settled=self._uplink.has_followed):
            if own.term:
                how = "with" if other.etcd else "without"
                self._warn("back end", f"{where} is refused: it runs {how} --etcd, unlike this mesh")
            return False
        if other.etcd:
            problem = f"{where} keeps this mesh's ledger in etcd. Start this node with the same --etcd"
        else:
            problem = (
                f"{where} runs this mesh without etcd. Leave out --etcd here; or, to move the mesh "
                "to etcd, restart every node with it"
            )
        self._objection = problem
        if own.epoch and not own.term:  # it may be waiting for the rest of its mesh to be switched
            self._warn("back end", problem)
        elif not self._fatal.done():
            self._fatal.set_result(problem)
        return False

    async def run(self) -> None:
        """Raises AgentError when the agent has to stop."""
        raise AgentError(await self._fatal, exit_code=2)

    def _forget(self) -> None:
        self._objection = None
        self._warn("back end", None)

    def _warn_if_left_out(self) -> None:
        self._warn("left out", _LEFT_OUT if self.objection is _LEFT_OUT else None)


def _gives_way(own: PeerStatus, other: PeerStatus, *, settled: bool) -> bool:
    """`settled`: it has been in a group since it started, so it is only between two coordinators."""
    if own.term:
        rival = other.term
        return rival is not None and (rival.nodes, own.started_at) > (own.term.nodes, other.started_at)
    if own.leader or settled:
        return False
    if other.term or other.leader:
        return True
    return other.epoch > 0 and (other.epoch, own.etcd) > (own.epoch, other.etcd)
