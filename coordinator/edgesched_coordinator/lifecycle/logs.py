"""Holds back a command's result until each of its nodes has copied its log.

A node reports an attempt's end only after that. But a cancel or a deadline ends a task while it still runs,
and rank 0 reports before the others have closed their logs. The result is recorded at once all the same.
"""

from dataclasses import dataclass

from edgesched_coordinator.ledger.ledger import Ledger
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.tasks.state import TaskState

_WAIT_S = 15.0  # enough for a node to pass over a neighbour that takes nothing


@dataclass(slots=True)
class _Wait:
    attempt: int
    nodes: set[str]
    until: float


class UncopiedLogs:
    def __init__(self, cluster: ClusterState, ledger: Ledger) -> None:
        self._cluster, self._ledger = cluster, ledger
        self.waiting: dict[Key, _Wait] = {}

    def hold(self, task: TaskState, now: float) -> None:
        """Call as it ends, before its result is to be announced."""
        for run in task.attempts.history.runs[-1:]:
            wait = _Wait(run.attempt, set(run.nodes), now + _WAIT_S)
            if task.key not in self.waiting and not self._is_over(wait):
                self.waiting[task.key] = wait
                self._ledger.withhold(task.key)

    def copied(self, node: str, attempt: int) -> None:
        for wait in self.waiting.values():
            if wait.attempt == attempt:
                wait.nodes.discard(node)

    def review(self, now: float) -> None:
        for key in [key for key, wait in self.waiting.items() if now >= wait.until or self._is_over(wait)]:
            del self.waiting[key]
            self._ledger.release(key, now)

    def _is_over(self, wait: _Wait) -> bool:
        """A node that has left has no attempts."""
        nodes = map(self._cluster.nodes.get, wait.nodes)
        return not any(node and wait.attempt in node.attempts for node in nodes)
