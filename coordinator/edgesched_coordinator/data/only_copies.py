"""Records what only one node holds, so that a coordinator that never sees that node can name it.

A few refs whose copies are on their way are not worth a record, so those must be found at two reviews.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from edgesched._protocol.records import OnlyCopies
from edgesched_coordinator.state.catalog import Catalog, Group
from edgesched_coordinator.state.cluster_state import ClusterState

_REVIEW_S = 5.0
_NAMED = 20  # of one node. Every node stores the record


def groups_by_only_holder(catalog: Catalog) -> dict[str, list[Group]]:
    found = defaultdict(list)
    for spread, group in catalog.groups.items():
        if len(spread.holders) == 1 and spread.copies_due and spread.purpose != "deleted":
            found[min(spread.holders)].append(group)
    return found


def summary(catalog: Catalog, node: str, groups: list[Group], named: int) -> OnlyCopies:
    refs = islice((ref for group in groups for ref in group.refs), named)
    held = filter(None, (catalog.known(ref, 0.0) for ref in refs))
    return OnlyCopies(
        node,
        sum(len(group.refs) for group in groups),
        sum(group.size_bytes for group in groups),
        tuple((one.ref, one.purpose, one.account, one.size_bytes) for one in held),
    )


class OnlyCopyRecords:
    def __init__(self, cluster: ClusterState, now: float) -> None:
        self._cluster = cluster
        self._review_at = now + _REVIEW_S
        self._named: dict[str, set[str]] = {}  # by node, at the last review

    def due(self, now: float) -> Iterator[OnlyCopies]:
        cluster, catalog = self._cluster, self._cluster.catalog
        if now < self._review_at or len(cluster.nodes) < 2:
            return
        self._review_at, groups = now + _REVIEW_S, groups_by_only_holder(catalog)
        before, self._named = self._named, {}
        for node in sorted(catalog.seen & (groups.keys() | cluster.only_copies.keys())):
            found = summary(catalog, node, groups.get(node, []), _NAMED)
            self._named[node] = {ref for ref, *_ in found.data}
            recorded = cluster.only_copies.get(node, OnlyCopies(node))
            lasts = not self._named[node].isdisjoint(before.get(node, ()))
            is_news = (found.count, found.size_bytes) != (recorded.count, recorded.size_bytes) or (
                found.count <= _NAMED and set(found.data) != set(recorded.data)
            )
            if is_news and (lasts or recorded.count or found.count > _NAMED):
                yield found
