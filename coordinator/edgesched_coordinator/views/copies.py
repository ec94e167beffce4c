"""What is short of copies, and what would go with a node."""

from itertools import islice

from edgesched._protocol.records import OnlyCopies
from edgesched._protocol.views import LossView, ShortageView
from edgesched._text import size_text
from edgesched_coordinator.data.only_copies import groups_by_only_holder, summary
from edgesched_coordinator.state.cluster_state import ClusterState

NOUNS = {
    "stored": "stored item",
    "result": "task output",
    "input": "task input",
    "deployed": "deployed file",
    "checkpoint": "checkpoint",
}
_EXAMPLES = 3
_LOSSES_NAMED = 1000


def shortages(cluster: ClusterState) -> list[ShortageView]:
    """No more copies are wanted than the mesh has nodes, up or down."""
    catalog = cluster.catalog
    found: dict[tuple[int, str, int], ShortageView] = {}
    for spread, group in catalog.groups.items():
        wanted, up = min(spread.copies_due, len(cluster.nodes)), catalog.up(spread.holders)
        if len(up) < wanted and spread.purpose in NOUNS:
            view = found.setdefault(
                (len(up), spread.purpose, wanted),
                ShortageView(
                    kind=spread.purpose,
                    copies=len(up),
                    copies_wanted=wanted,
                    count=0,
                    size_bytes=0,
                    refs=[],
                    down=[],
                ),
            )
            view.count += len(group.refs)
            view.size_bytes += group.size_bytes
            view.refs += islice(group.refs, _EXAMPLES - len(view.refs))
            view.down = sorted({*view.down, *spread.holders - up})
    return [view for _, view in sorted(found.items())]


def shortage_text(view: ShortageView) -> str:
    what = amount(view.count, view.size_bytes, NOUNS[view.kind])
    down = f"; down: {', '.join(view.down[:8])}" if view.down else ""
    return f"short of copies: {what}, with {view.copies} of {view.copies_wanted} on nodes that are up{down}"


def losses(cluster: ClusterState, node: str) -> LossView:
    catalog, found = cluster.catalog, cluster.only_copies.get(node, OnlyCopies(node))
    if node in catalog.seen:
        found = summary(catalog, node, groups_by_only_holder(catalog).get(node, []), _LOSSES_NAMED)
    data: list[dict[str, str | int]] = [
        {"ref": ref, "kind": kind, "account": account, "size_bytes": size_bytes}
        for ref, kind, account, size_bytes in found.data
    ]
    return LossView(is_known=node in catalog.seen, count=found.count, size_bytes=found.size_bytes, data=data)


def amount(count: int, size_bytes: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)} ({size_text(size_bytes)})"
