"""How far the emptying of a node has come."""

from collections import Counter

from edgesched._protocol.views import DrainView, ModelView
from edgesched_coordinator.data.replication import deployed_files
from edgesched_coordinator.deployments.candidates import is_open
from edgesched_coordinator.fairshare.live_arbiter import protected_until
from edgesched_coordinator.lifecycle.checkpoints import kept_holdings
from edgesched_coordinator.state.nodes import Attempt, Node
from edgesched_coordinator.views.copies import NOUNS, amount
from edgesched_coordinator.views.sources import Sources

_DATA = ("stored", "result", "input")


def drain_views(sources: Sources, models: list[ModelView], now: float) -> dict[str, DrainView]:
    """By node, of those that are draining."""
    cluster, catalog = sources.cluster, sources.cluster.catalog
    nodes = [node for node in cluster.nodes.values() if node.draining or node.name in cluster.drains]
    if not nodes:
        return {}
    ready = {name for name, node in cluster.nodes.items() if is_open(node)}
    # The files that no ready node holds.
    files = {
        noun: {file.ref: file for file in kept if ready.isdisjoint(catalog.holders(file.ref))}.values()
        for noun, kept in (
            ("checkpoint", kept_holdings(cluster)),
            ("deployed file", (file.holding for file in deployed_files(cluster))),
        )
    }
    counts: Counter[tuple[str, str]] = Counter()  # by node and purpose, of the data that is yet to move
    sizes_bytes: Counter[tuple[str, str]] = Counter()
    for spread, group in catalog.groups.items():
        for name in catalog.up(spread.holders) - ready:
            # An agent that only stops will be back, so it need not wait for more than one copy elsewhere.
            due = min(spread.copies_due, len(ready) if name in cluster.drains and ready else 1)
            if len(spread.holders & ready) < due:
                counts[name, spread.purpose] += len(group.refs)
                sizes_bytes[name, spread.purpose] += group.size_bytes

    def view(node: Node) -> DrainView:
        waiting_for = [f"{_count(len(node.attempts), 'task')} to end"] if node.attempts else []
        own = [(model.name, one) for model in models for one in model.replicas if one.node == node.name]
        stuck = {(name, one.device): one.cannot_move for name, one in own if one.cannot_move}
        moving = {one.model for one in node.replicas.values() if (one.model, one.device) not in stuck}
        waiting_for += [f"a replica of {name} to move" for name in sorted(moving)]
        left_behind = [f"a replica of {name}, which cannot move: {why}" for (name, _), why in stuck.items()]
        for noun, exposed in files.items():
            sizes = [file.size_bytes for file in exposed if node.name in catalog.copies(file.digest)]
            if sizes and ready:
                waiting_for.append(f"another node to copy {_amount(sizes, noun)}")
            elif sizes:
                left_behind.append(f"{_amount(sizes, noun)}, with no ready node to take a copy")
        for purpose in _DATA:
            if count := counts[node.name, purpose]:
                what = amount(count, sizes_bytes[node.name, purpose], NOUNS[purpose])
                if ready:
                    waiting_for.append(f"another node to copy {what}")
                else:
                    left_behind.append(f"{what} that no ready node holds")
        if left_behind and any(until > now for name, until in cluster.expected.items() if name != node.name):
            waiting_for.append("nodes that were up a moment ago to return")
        protected_to = max(map(_stopped_at, node.attempts.values()), default=0.0)
        return DrainView(
            by_operator=node.name in cluster.drains,
            faults=list(node.faults),
            waiting_for=waiting_for,
            protected_s=round(max(0.0, protected_to - now), 1),
            left_behind=left_behind,
        )

    return {node.name: view(node) for node in nodes}


def _stopped_at(attempt: Attempt) -> float:
    """One that may not be preempted still has a timeout."""
    return min(protected_until(attempt), attempt.started_at + attempt.task.spec.timeout_s)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _amount(sizes_bytes: list[int], noun: str) -> str:
    return amount(len(sizes_bytes), sum(sizes_bytes), noun)
