"""What the replicas have reported of their requests."""

import math
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from heapq import nlargest
from typing import TypeVar

from edgesched._spec.models import Traffic, bucket_ms

K = TypeVar("K")
WINDOW_S = 60.0
_RATE_S = 10.0
_CALLERS = 16


@dataclass(slots=True)
class Tally:
    """The totals count from the first report, and the rest is of the last minute."""

    answered: int = 0
    missed: int = 0
    failed: int = 0
    _recent: deque[tuple[float, Traffic]] = field(default_factory=deque)

    def add(self, traffic: Traffic, now: float) -> None:
        self.answered += traffic.answered
        self.missed += traffic.missed
        self.failed += traffic.failed
        self._recent.append((now, traffic))
        while now - self._recent[0][0] >= WINDOW_S:
            self._recent.popleft()

    def rate_per_s(self, now: float) -> float:
        """Of answers, in the last ten seconds. A report covers the second before it."""
        recent = [(at, traffic.answered) for at, traffic in self._recent if now - at < _RATE_S]
        return (
            sum(count for _, count in recent) / min(_RATE_S, now - self._recent[0][0] + 1) if recent else 0.0
        )

    def latency_ms(self, share: float, now: float) -> float | None:
        counts = _summed(traffic.latencies for traffic in self._within_window(now))
        left = math.ceil(share * counts.total())
        for bucket in sorted(counts):
            if (left := left - counts[bucket]) <= 0:
                return bucket_ms(bucket)
        return None

    def callers(self, now: float) -> dict[str, float]:
        """Requests by node, for the nodes with the most."""
        counts = _summed(traffic.callers for traffic in self._within_window(now))
        return dict(nlargest(_CALLERS, counts.items(), key=lambda pair: pair[1]))

    def _within_window(self, now: float) -> list[Traffic]:
        return [traffic for at, traffic in self._recent if now - at < WINDOW_S]


def _summed(tables: Iterable[dict[K, int]]) -> Counter[K]:
    total: Counter[K] = Counter()
    for table in tables:
        total.update(table)
    return total
