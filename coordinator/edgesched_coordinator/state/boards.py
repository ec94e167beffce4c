"""What an FPGA board holds, and the tasks parked on it, grouped by the image that they want."""

import math
from bisect import bisect_left, insort
from dataclasses import dataclass, field

from edgesched_coordinator.tasks.state import Share, TaskState

Image = tuple[str, str]  # (account, program): accounts share no worker, and so no loaded image

# How many reprogramming times the next task in line may be passed over for.
OVERTAKE = 10.0
OTHERS_OVERTAKE = 1.0  # in favour of another service's tasks
_DEMAND_S = 10.0  # an image that ran this recently is taken to be wanted again


@dataclass(slots=True)
class _Group:
    tasks: list[TaskState] = field(default_factory=list)  # in order
    total_ms: float = 0.0

    def ahead_ms(self, task: TaskState) -> float:
        return self.total_ms * bisect_left(self.tasks, task.queue.order, key=_order) / len(self.tasks)


class Board:
    def __init__(self) -> None:
        self.image: Image | None = None  # that it holds, or is loading
        self.used_at = -math.inf
        self.saved_ms = 0.0  # in all, by tasks that found their image loaded, against their next best device
        self._groups: dict[tuple[Image, Share], _Group] = {}
        self._keys: dict[TaskState, tuple[Image, Share]] = {}

    def is_in_demand(self, now: float) -> bool:
        return self.image is not None and (now - self.used_at < _DEMAND_S or bool(self.firsts()))

    def firsts(self) -> list[TaskState]:
        """Each service's first parked task that wants the present image."""
        return [group.tasks[0] for (image, _), group in self._groups.items() if image == self.image]

    def park(self, task: TaskState, image: Image) -> None:
        key = self._keys[task] = (image, task.queue.share)
        group = self._groups.setdefault(key, _Group())
        insort(group.tasks, task, key=_order)
        group.total_ms += task.queue.parked_ms

    def unpark(self, task: TaskState) -> None:
        key = self._keys.pop(task)
        group = self._groups[key]
        del group.tasks[bisect_left(group.tasks, task.queue.order, key=_order)]
        group.total_ms -= task.queue.parked_ms
        if not group.tasks:
            del self._groups[key]

    def queue_ms(self, task: TaskState, image: Image, load_ms: float, now: float) -> float:
        """The parked work that goes before this task, when each image's tasks run together."""
        wait_ms = present_ms = 0.0
        for (other, _), group in self._groups.items():
            if other == image:
                wait_ms += group.ahead_ms(task)
            elif other == self.image:
                present_ms += group.total_ms
            elif image != self.image and group.tasks[0].queue.order < task.queue.order:
                wait_ms += load_ms + min(group.total_ms, OVERTAKE * load_ms)
        passed_ms = 0.0 if task.queue.passed_at is None else (now - task.queue.passed_at) * 1000
        return wait_ms + min(present_ms, max(0.0, OVERTAKE * load_ms - passed_ms))


def _order(task: TaskState) -> tuple[float, ...]:
    return task.queue.order
