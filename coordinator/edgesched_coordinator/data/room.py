"""How much of the nodes' disks and refs one account's unread large outputs may take."""

from collections import Counter, defaultdict

from edgesched._spec import limits
from edgesched_coordinator.ledger.room import is_full
from edgesched_coordinator.state.cluster_state import ClusterState


def accounts_without_room(cluster: ClusterState) -> dict[str, list[str]]:
    """Those for which fewer than two nodes have room, each with the nodes on which it has none."""
    refs: Counter[str] = Counter()  # by node
    unread_refs: Counter[tuple[str, str]] = Counter()  # by account and node
    unread_bytes: Counter[tuple[str, str]] = Counter()
    for spread, group in cluster.catalog.groups.items():
        for name in cluster.catalog.up(spread.holders):
            refs[name] += len(group.refs)
            if spread.unread_by:
                unread_refs[spread.unread_by, name] += len(group.refs)
                unread_bytes[spread.unread_by, name] += group.size_bytes
    full = defaultdict(list)
    for (account, name), count in sorted(unread_refs.items()):
        free_bytes = cluster.nodes[name].load.disk_free_bytes - limits.SPARE_DISK_BYTES
        if is_full(unread_bytes[account, name], free_bytes) or is_full(count, limits.HOLDINGS - refs[name]):
            full[account].append(name)
    up = sum(node.up for node in cluster.nodes.values()) if full else 0
    return {account: names for account, names in full.items() if up - len(names) < min(2, up)}
