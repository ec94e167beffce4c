"""What is short of copies, and what would go with a node."""

from itertools import islice

from edgesched._protocol.views import LossView, ShortageView
from edgesched._text import size_text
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


def losses(cluster: ClusterState, node: str, now: float) -> LossView:
    catalog = cluster.catalog
    groups = [
        group
        for spread, group in catalog.groups.items()
        if spread.holders == {node} and spread.copies_due and spread.purpose in NOUNS
    ]
    refs = islice((ref for group in groups for ref in group.refs), _LOSSES_NAMED)
    return LossView(
        is_known=node in catalog.seen,
        count=sum(len(group.refs) for group in groups),
        size_bytes=sum(group.size_bytes for group in groups),
        data=[
            {"ref": held.ref, "kind": held.purpose, "account": held.account, "size_bytes": held.size_bytes}
            for ref in refs
            if (held := catalog.known(ref, now))
        ],
    )


def amount(count: int, size_bytes: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)} ({size_text(size_bytes)})"
