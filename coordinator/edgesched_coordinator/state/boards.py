"""What an FPGA board holds, and the tasks parked on it, grouped by the image that they want."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edgesched_coordinator.tasks.state import Share, TaskState

Image = tuple[str, str]  # (account, program): accounts share no worker, and so no loaded image

# How many reprogramming times the next task in line may be passed over for.
PATIENCE = 10.0
PATIENCE_WITH_OTHERS = 1.0  # in favour of another service's tasks
_DEMAND_S = 10.0  # an image that ran this recently is taken to be wanted again


@dataclass(slots=True)
class _Group:
    entries: list[TaskState] = field(default_factory=list)  # in order
    total_ms: float = 0.0

    def ahead_ms(self, entry: TaskState) -> float:
        return self.total_ms * bisect_left(self.entries, entry.order, key=_order) / len(self.entries)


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
        return [group.entries[0] for (image, _), group in self._groups.items() if image == self.image]

    def park(self, entry: TaskState, image: Image) -> None:
        key = self._keys[entry] = (image, entry.share)
        group = self._groups.setdefault(key, _Group())
        insort(group.entries, entry, key=_order)
        group.total_ms += entry.parked_ms

    def unpark(self, entry: TaskState) -> None:
        key = self._keys.pop(entry)
        group = self._groups[key]
        del group.entries[bisect_left(group.entries, entry.order, key=_order)]
        group.total_ms -= entry.parked_ms
        if not group.entries:
            del self._groups[key]

    def queue_ms(self, entry: TaskState, image: Image, load_ms: float, now: float) -> float:
        """The parked work that goes before this task, when each image's tasks run together."""
        wait_ms = present_ms = 0.0
        for (other, _), group in self._groups.items():
            if other == image:
                wait_ms += group.ahead_ms(entry)
            elif other == self.image:
                present_ms += group.total_ms
            elif image != self.image and group.entries[0].order < entry.order:
                wait_ms += load_ms + min(group.total_ms, PATIENCE * load_ms)
        passed_ms = 0.0 if entry.passed_at is None else (now - entry.passed_at) * 1000
        return wait_ms + min(present_ms, max(0.0, PATIENCE * load_ms - passed_ms))


def _order(entry: TaskState) -> tuple[float, ...]:
    return entry.order
