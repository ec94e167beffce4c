"""Running sums of the records over the policy's window, so that reading them costs little."""

import math
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Raw

from edgesched_coordinator.usage.records import OWED, Dated, read_slices

_BUCKETS = 64
_NOTHING_S = 1e-6  # what rounding may leave, when a slice is taken out again

_Sums = defaultdict[tuple[str, bool], list[float]]  # by account and pool: received, charged, debug
# For each account, as its tasks named it, and whether on cores: the seconds that it received, those of them
# that were allocated, and those that jumped the queue. Each is by step of the window, the oldest first.
History = dict[tuple[str, bool], list[list[float]]]


class Window:
    def __init__(self, length_s: float) -> None:
        self.length_s = length_s
        self._bucket_s = length_s / _BUCKETS
        self._buckets: defaultdict[int, _Sums] = defaultdict(lambda: defaultdict(lambda: [0.0, 0.0, 0.0]))
        self._from = -math.inf  # where the oldest bucket starts

    def slide(self, now: float) -> None:
        oldest = math.floor((now - self.length_s) / self._bucket_s)
        self._from = max(self._from, oldest * self._bucket_s)
        for number in [number for number in self._buckets if number < oldest]:
            del self._buckets[number]

    def exchange(self, old: Dated | None, new: Dated | None) -> None:
        """Counts one copy of a record in place of another."""
        same = 0
        if old and new and old.began_at == new.began_at:
            same = max(0, min(len(old.record.slices), len(new.record.slices)) - 1)
        for dated, sign in ((old, -1.0), (new, 1.0)):
            if dated and dated.began_at + dated.record.length_s > self._from:
                self._count(dated.began_at, dated.record.slices[same:], sign)

    def history(self, steps: int, now: float) -> History:
        since, step_s = now - self.length_s, self.length_s / steps
        used: History = defaultdict(lambda: [[0.0] * steps for _ in range(3)])
        for number, bucket in self._buckets.items():
            end = min(now, (number + 1) * self._bucket_s)
            start = min(number * self._bucket_s, end - _NOTHING_S)
            for step, part in _parts(start - since, end - since, step_s, 0.0):
                for key, sums in bucket.items():
                    if part * sums[0] > _NOTHING_S:
                        for by_step, seconds in zip(used[key], sums, strict=True):
                            by_step[min(step, steps - 1)] += part * max(0.0, seconds)
        return used

    def _count(self, began_at: float, slices: Sequence[Raw], sign: float) -> None:
        for one in read_slices(slices):
            start, end = began_at + one.start_s, began_at + one.end_s
            for number, part in _parts(start, end, self._bucket_s, self._from):
                bucket = self._buckets[number]
                for line in one.lines:
                    if line.kind != OWED:
                        sums, seconds = bucket[line.account, line.on_cpu], sign * part * line.seconds
                        sums[0] += seconds
                        if line.allocated:
                            sums[1] += seconds
                        if line.jumped:
                            sums[2] += seconds


def _parts(start: float, end: float, width: float, earliest: float) -> list[tuple[int, float]]:
    """The cells of a grid that a stretch lies in, and its share in each. `earliest` is a line of the grid."""
    first, last = int(start // width), int(end // width)
    if first == last:
        return [(first, 1.0)] if start >= earliest else []
    return [
        (cell, (min(end, (cell + 1) * width) - max(start, cell * width)) / (end - start))
        for cell in range(max(first, round(earliest / width)), last + 1)
    ]
