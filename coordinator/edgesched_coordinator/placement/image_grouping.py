"""Which task may go before the next in line, so that a board keeps its image."""

from collections.abc import Iterable
from itertools import islice

from edgesched_coordinator.placement.feasibility import mismatch, shortfall
from edgesched_coordinator.state.boards import OTHERS_OVERTAKE, OVERTAKE
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Slot, turn
from edgesched_coordinator.tasks.state import Share, TaskState

_DEADLINES_WEIGHED = 64


class ImageGrouping:
    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._timed: dict[TaskState, None] = {}  # unfinished tasks with a deadline that a board might run

    def note(self, task: TaskState) -> None:
        if task.spec.deadline_ms is not None and self._cluster.programs.added(task.spec):
            self._timed[task] = None

    def forget(self, task: TaskState) -> None:
        self._timed.pop(task, None)

    def stand_in(
        self, task: TaskState, slot: Slot, heads: Iterable[TaskState], waiting: int, now: float
    ) -> TaskState | None:
        """`task` would reprogram the free board. `heads` lead its queues; `waiting` counts all its tasks."""
        cluster, board = self._cluster, slot.board
        assert board is not None
        rivals = [*heads, *(queue[0] for queue in slot.parked.values()), *board.firsts(), task]
        urgency: dict[Share, float] = {}
        for other in rivals:
            urgency[other.queue.share] = min(
                urgency.get(other.queue.share, other.queue.order[0]), other.queue.order[0]
            )
        load_ms = cluster.costs.warmup_ms(task, slot.device)
        passed_ms = 0.0 if task.queue.passed_at is None else (now - task.queue.passed_at) * 1000
        candidates = [
            other
            for other in rivals
            if cluster.image(other, slot) == board.image
            and other.queue.order[0] == urgency[other.queue.share]
            and passed_ms < load_ms * (OVERTAKE if other.queue.share is task.queue.share else OTHERS_OVERTAKE)
            and shortfall(other, slot) is None
            and slot.fits(other.bound.demand)
        ]
        if not candidates:
            return None
        overtaker = min(candidates, key=lambda other: turn(other, now))
        # At worst, a task that is passed over then waits for a reprogramming each way, and for all others.
        needed_ms = 2 * load_ms + (waiting + 1) * cluster.costs.run_ms(overtaker, slot.device)
        return None if self._is_anyone_late(slot, overtaker, load_ms, needed_ms, now) else overtaker

    def _is_anyone_late(
        self, slot: Slot, overtaker: TaskState, load_ms: float, needed_ms: float, now: float
    ) -> bool:
        """Whether an earlier task needs the reprogramming now, to meet a deadline that it still can."""
        cluster = self._cluster
        for other in islice(self._timed, _DEADLINES_WEIGHED):
            if (
                (other.phase == "queued" or cluster.parked.get(other) is slot)
                and turn(other, now) < turn(overtaker, now)
                and cluster.image(other, slot) != cluster.image(overtaker, slot)
                and mismatch(other, slot, cluster.programs) is None
            ):
                left_ms = (other.spec.deadline_ms or 0.0) - (now - other.submitted_at) * 1000
                left_ms -= cluster.costs.run_ms(other, slot.device)
                if load_ms / 2 <= left_ms < needed_ms:
                    return True
        return False
