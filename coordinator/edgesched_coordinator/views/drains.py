"""How far the emptying of a node has come."""

from functools import cached_property

from edgesched._protocol.data import Holding
from edgesched._protocol.views import DrainView, ModelView
from edgesched._text import size_text
from edgesched_coordinator.data.replication import File, checkpoint_files, deployed_files
from edgesched_coordinator.deployments.candidates import is_open
from edgesched_coordinator.fairshare.live_arbiter import protected_until
from edgesched_coordinator.state.nodes import Attempt, Node
from edgesched_coordinator.views.sources import Sources

_DATA = {"stored": "stored item", "result": "task output", "input": "task input"}


class Progress:
    """Of one moment. It costs nothing unless a node is draining."""

    def __init__(self, sources: Sources, models: list[ModelView], now: float) -> None:
        self._sources = sources
        self._cluster = sources.cluster
        self._models = models
        self._now = now

    def view(self, node: Node) -> DrainView | None:
        by_operator = node.name in self._cluster.drains
        if not (by_operator or node.draining):
            return None
        waiting_for = [f"{_count(len(node.attempts), 'task')} to end"] if node.attempts else []
        stuck = {
            (
                model.name,
                replica.device,
            ): f"a replica of {model.name}, which cannot move: {replica.cannot_move}"
            for model in self._models
            for replica in model.replicas
            if replica.node == node.name and replica.cannot_move
        }
        moving = {one.model for one in node.replicas.values() if (one.model, one.device) not in stuck}
        waiting_for += [f"a replica of {name} to move" for name in sorted(moving)]
        left_behind = list(stuck.values())
        for noun, files in self._files.items():
            if sizes := [file.size_bytes for file in files if self._is_only_on(node, file)]:
                if self._has_open_node:
                    waiting_for.append(f"another node to copy {_amount(sizes, noun)}")
                else:
                    left_behind.append(f"{_amount(sizes, noun)}, with no ready node to take a copy")
        if left_behind and any(until > self._now for until in self._others_expected(node)):
            waiting_for.append("nodes that were up a moment ago to return")
        for purpose, noun in _DATA.items():
            if sizes := [
                one.size_bytes for one in self._exposed.get(node.name, ()) if one.purpose == purpose
            ]:
                left_behind.append(f"{_amount(sizes, noun)} that no ready node holds")
        protected_to = max(map(_stopped_at, node.attempts.values()), default=0.0)
        return DrainView(
            by_operator=by_operator,
            faults=list(node.faults),
            waiting_for=waiting_for,
            protected_s=round(max(0.0, protected_to - self._now), 1),
            left_behind=left_behind,
        )

    def _others_expected(self, node: Node) -> list[float]:
        return [until for name, until in self._cluster.expected.items() if name != node.name]

    def _is_only_on(self, node: Node, file: File) -> bool:
        catalog = self._cluster.catalog
        return node.name in catalog.copies(file.digest) and not self._is_safe(file.ref)

    def _is_safe(self, ref: str) -> bool:
        return any(is_open(self._cluster.nodes[name]) for name in self._cluster.catalog.holders(ref))

    @cached_property
    def _has_open_node(self) -> bool:
        return any(map(is_open, self._cluster.nodes.values()))

    @cached_property
    def _files(self) -> dict[str, list[File]]:
        checkpoints = checkpoint_files(self._sources.table)
        kinds = {"checkpoint": checkpoints, "deployed file": deployed_files(self._cluster)}
        return {noun: list({file.ref: file for file in files}.values()) for noun, files in kinds.items()}

    @cached_property
    def _exposed(self) -> dict[str, list[Holding]]:
        """By node, what only draining nodes hold."""
        exposed: dict[str, list[Holding]] = {}
        for holding in self._cluster.catalog.listing(self._now):
            if not self._is_safe(holding.ref):
                for name in self._cluster.catalog.holders(holding.ref):
                    exposed.setdefault(name, []).append(holding)
        return exposed


def _stopped_at(attempt: Attempt) -> float:
    """One that may not be preempted still has a timeout."""
    return min(protected_until(attempt), attempt.started_at + attempt.task.spec.timeout_s)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _amount(sizes_bytes: list[int], noun: str) -> str:
    return f"{_count(len(sizes_bytes), noun)} ({size_text(sum(sizes_bytes))})"
