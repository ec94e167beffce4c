"""Orders the tasks of a graph by critical path: the predicted time from a task's start to the graph's end.

A task counts as submitted that much earlier. So tasks outside any graph stay first come, first served, and
none is overtaken by work that is submitted more than the length of its path later.
"""

import heapq

from edgesched_coordinator.placement import binding
from edgesched_coordinator.placement.placement import Placement
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.links import DEFAULT_BYTES_PER_MS
from edgesched_coordinator.tasks.state import TaskState

STEPS_AN_EVENT = 16
STEPS_A_TICK = 4000
_HANDOVER_MS = 1.0  # from one task's end to the next one's start
_MOVED_SHARE = 0.5  # of the outputs that are handed on, which change node


class CriticalPaths:
    def __init__(self, cluster: ClusterState, placement: Placement) -> None:
        self._cluster = cluster
        self._placement = placement
        # The tasks whose paths have grown, the latest submitted first: then each is passed on only once.
        self.grown: list[tuple[float, TaskState]] = []
        self._listed: set[TaskState] = set()

    def link(self, task: TaskState, earlier: TaskState) -> None:
        """Notes that a task waits for an unfinished one."""
        for one in (task, earlier):
            if not one.queue.own_ms:
                one.queue.own_ms = self._typical_ms(one)
                self._lengthen(one, one.queue.own_ms)
        self._list(task)

    def spread(self, steps: int) -> None:
        """Passes longer paths on to the tasks before them. What is left over waits for the next call."""
        while self.grown and steps > 0:
            task = heapq.heappop(self.grown)[1]
            self._listed.remove(task)
            steps -= 1 + len(task.graph.earlier)
            for earlier in task.graph.earlier:
                if earlier.phase not in ("running", "done"):
                    self._lengthen(earlier, earlier.queue.own_ms + task.queue.path_ms)

    def _lengthen(self, task: TaskState, path_ms: float) -> None:
        if path_ms > task.queue.path_ms:
            task.queue.path_ms = path_ms
            self._placement.reorder(
                task, (task.queue.order[0], task.submitted_at - path_ms / 1000, task.queue.order[-1])
            )
            self._list(task)

    def _list(self, task: TaskState) -> None:
        if task.graph.earlier and task not in self._listed:
            self._listed.add(task)
            heapq.heappush(self.grown, (-task.queue.order[-1], task))

    def _typical_ms(self, task: TaskState) -> float:
        """The harmonic mean over the models of device, since the quick ones do most of the work."""
        if task.traits.batch:  # nothing predicts its time
            return _HANDOVER_MS
        if task.ledger.recovered and task.phase == "blocked":
            binding.measure(task)
        costs, models = self._cluster.costs, self._placement.queues.of(task).models
        speed = sum(1 / costs.run_ms(task, slot.device) for slot in models)
        moved_ms = _MOVED_SHARE * (task.bound.output_bytes + task.bound.kept_bytes) / DEFAULT_BYTES_PER_MS
        return _HANDOVER_MS + moved_ms + (len(models) / speed if models else 0.0)
