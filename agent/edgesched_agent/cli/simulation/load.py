"""How many devices are held, or asked for, as time goes by."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate


class Load:
    def __init__(self) -> None:
        self._changes: Counter[float] = Counter()  # in thousandths, which add up exactly

    def add(self, start_s: float, end_s: float, devices: float) -> None:
        self._changes[start_s] += (thousandths := round(devices * 1000))
        self._changes[end_s] -= thousandths

    def device_s(self, most: float) -> float:
        """Counting at most that many devices at any moment."""
        return sum((end - start) * min(devices, most) for start, end, devices in self._steps())

    def means(self, end_s: float, count: int) -> list[float]:
        """Over each of `count` equal periods."""
        period_s, means = end_s / count, [0.0] * count
        for start, end, devices in self._steps():
            for index in range(int(start / period_s), min(count, int(end / period_s) + 1)):
                within_s = min(end, (index + 1) * period_s) - max(start, index * period_s)
                means[index] += devices * max(0.0, within_s) / period_s
        return means

    def _steps(self) -> Iterator[tuple[float, float, float]]:
        times = sorted(self._changes)
        levels = accumulate(self._changes[at] for at in times)
        return zip(times, times[1:], (level / 1000 for level in levels), strict=False)
