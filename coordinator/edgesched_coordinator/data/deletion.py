"""Makes a deletion last. It is stored as a tombstone, which nodes hold and copy like any other data.

The catalog has a node drop whatever a tombstone covers, however late that node returns. A later `put` of the
same content has a greater version, which the tombstone does not cover.
"""

from edgesched._errors import TaskError
from edgesched._spec import limits
from edgesched_coordinator.data.replication import Replication
from edgesched_coordinator.state.cluster_state import ClusterState

_SWEEP_S = 60.0


class Tombstones:
    def __init__(self, cluster: ClusterState, replication: Replication, now: float) -> None:
        self._cluster, self._replication = cluster, replication
        self._sweep_at = now + _SWEEP_S
        self._spent: dict[str, int] = {}  # the versions of those that every node had obeyed at the last sweep
        self._era = -1

    def check_room(self) -> None:
        """Raises TaskError rather than drop a tombstone that an absent node is yet to obey."""
        groups = self._cluster.catalog.groups
        count = sum(len(group.refs) for spread, group in groups.items() if spread.purpose == "deleted")
        if count >= limits.TOMBSTONES and (down := self._down()):
            waiting = f"{count:,} deletions wait for {', '.join(down[:8])} to return"
            raise TaskError("overloaded", f"{waiting}; start or forget what is down, and delete again")

    def tick(self, now: float) -> None:
        """Drops the oldest, once every node has been up from one sweep to the next.

        The latest stay, for a node that was forgotten and returns after all.
        """
        if now < self._sweep_at:
            return
        self._sweep_at, cluster, catalog = now + _SWEEP_S, self._cluster, self._cluster.catalog
        spent, self._spent = self._spent, {}
        if self._down():
            return
        for ref, version in spent.items() if cluster.era == self._era else ():
            if (held := catalog.holding(ref)) and held.version == version:
                self._replication.discard(held)
        kept = [held for ref in catalog.refs("deleted") if (held := catalog.holding(ref))]
        kept.sort(key=lambda held: held.version, reverse=True)
        self._spent = {held.ref: held.version for held in kept[limits.TOMBSTONES_KEPT :]}
        self._era = cluster.era

    def _down(self) -> list[str]:
        return sorted(name for name, node in self._cluster.nodes.items() if not node.up)
