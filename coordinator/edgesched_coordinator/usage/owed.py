"""Counts the device time that accounts are owed, which no node knows."""

from collections.abc import Callable, Mapping

from edgesched_coordinator.usage.records import OWED, Line, report_every_s
from edgesched_coordinator.usage.store import UsageStore
from edgesched_coordinator.usage.writer import Writer


class OwedMeter:
    def __init__(self, store: UsageStore, name: str, now: float, wall_s: float) -> None:
        self._store = store
        self._writer = Writer(name)
        self._counted_at = now
        self._wall_offset_s = wall_s - now

    def tick(
        self, owed: Callable[[], Mapping[str, float]], window_s: float, now: float, wall_s: float
    ) -> None:
        self._wall_offset_s = wall_s - now
        if now - self._counted_at >= report_every_s(window_s):
            self.count(owed(), window_s, now)

    def count(self, owed: Mapping[str, float], window_s: float, now: float) -> None:
        """Takes each account to have been owed these devices since the last count."""
        since, self._counted_at = self._counted_at, now
        lines = [Line(name, OWED, False, False, False, n * (now - since)) for name, n in owed.items() if n]
        if lines:
            self._store.merge(self._writer.add(lines, since, now, now + self._wall_offset_s, window_s), now)
