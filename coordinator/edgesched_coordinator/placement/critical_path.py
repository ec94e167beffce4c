"""Orders the tasks of a graph by critical path: the predicted time from a task's start to the graph's end.

A task counts as submitted that much earlier. So tasks outside any graph stay first come, first served, and
none is overtaken by work that is submitted more than the length of its path later.
"""

import heapq

from edgesched_coordinator.lifecycle import binding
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

    def link(self, entry: TaskState, earlier: TaskState) -> None:
        """Notes that a task waits for an unfinished one."""
        entry.earlier.append(earlier)
        for one in (entry, earlier):
            if not one.own_ms:
                one.own_ms = self._typical_ms(one)
                self._lengthen(one, one.own_ms)
        self._list(entry)

    def spread(self, steps: int) -> None:
        """Passes longer paths on to the tasks before them. What is left over waits for the next call."""
        while self.grown and steps > 0:
            entry = heapq.heappop(self.grown)[1]
            self._listed.remove(entry)
            steps -= 1 + len(entry.earlier)
            for earlier in entry.earlier:
                if earlier.phase not in ("running", "done"):
                    self._lengthen(earlier, earlier.own_ms + entry.path_ms)

    def _lengthen(self, entry: TaskState, path_ms: float) -> None:
        if path_ms > entry.path_ms:
            entry.path_ms = path_ms
            self._placement.reorder(
                entry, (entry.order[0], entry.submitted_at - path_ms / 1000, entry.order[-1])
            )
            self._list(entry)

    def _list(self, entry: TaskState) -> None:
        if entry.earlier and entry not in self._listed:
            self._listed.add(entry)
            heapq.heappush(self.grown, (-entry.order[-1], entry))

    def _typical_ms(self, entry: TaskState) -> float:
        """The harmonic mean over the models of device, since the quick ones do most of the work."""
        if entry.task.kind == "command":  # nothing predicts its time
            return _HANDOVER_MS
        if entry.inherited and entry.phase == "blocked":
            binding.measure(entry)
        costs, models = self._cluster.costs, self._placement.lanes.of(entry).models
        speed = sum(1 / costs.run_ms(entry, slot.device) for slot in models)
        moved_ms = _MOVED_SHARE * (entry.output_bytes + entry.kept_bytes) / DEFAULT_BYTES_PER_MS
        return _HANDOVER_MS + moved_ms + (len(models) / speed if models else 0.0)
