"""Requests about stored data, each of which may have to wait for other nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgesched._errors import TaskError
from edgesched._protocol.data import tombstone
from edgesched._protocol.records import Service
from edgesched._text import quoted
from edgesched_coordinator.data.deletion import Tombstones
from edgesched_coordinator.data.replication import Replication
from edgesched_coordinator.lifecycle import inputs
from edgesched_coordinator.requests.pending import NEXT_EVENT, Wait
from edgesched_coordinator.requests.waits import for_nodes
from edgesched_coordinator.state.cluster_state import ClusterState


@dataclass
class DataRequests:
    _cluster: ClusterState
    _replication: Replication
    _tombstones: Tombstones

    def arrival(self, refs: Sequence[str], now: float) -> Wait[None]:
        while now < (
            due := max((inputs.data_awaited_until(self._cluster, ref) for ref in refs), default=0.0)
        ):
            now = yield due

    def copies(self, service: Service, ref: str, version: int, now: float) -> Wait[list[str]]:
        """Refused as `data_lost` or `not_found` if the data must be sent again."""
        catalog = self._cluster.catalog

        def has_arrived() -> bool:
            return (held := catalog.holding(ref)) is not None and held.version >= version

        since = now = yield from for_nodes(
            self._cluster, now, lambda: has_arrived() or catalog.deleted_up_to(ref) >= version
        )
        while True:
            inputs.look_up(self._cluster, service, ref)
            if not has_arrived() or (holding := catalog.known(ref, now)) is None:
                raise TaskError("data_lost", f"the node that took {quoted(ref)} was lost")
            try:
                if self._replication.ensure(holding, since, now):
                    return catalog.holders(ref)
            except TaskError as error:  # it is not dropped: an earlier `put` may have stored the same
                raise TaskError(error.code, f"{error.message}; it stays as {ref}, short of copies") from None
            now = yield NEXT_EVENT

    def delete(self, service: Service, ref: str, now: float) -> Wait[None]:
        """Data whose holders are all down can be deleted too."""
        catalog = self._cluster.catalog
        now = yield from for_nodes(self._cluster, now, lambda: catalog.spread(ref))
        holding = catalog.known(ref, now)
        if holding is None or not service.reaches(holding.account):
            holding = inputs.look_up(self._cluster, service, ref)
        if holding.purpose not in ("stored", "result"):
            return self._replication.discard(holding)
        self._tombstones.check_room()
        since, record = now, tombstone(holding)
        try:
            while not self._replication.ensure(record, since, now):
                now = yield NEXT_EVENT
        except TaskError as error:
            self._replication.discard(holding)  # all the same: deleting is how full disks are given room
            if not all(node.up for node in self._cluster.nodes.values()):
                problem = "it is deleted on the nodes that are up, but may return with one that is down"
                raise TaskError("overloaded", f"{problem}: {error.message}") from None
        return None
