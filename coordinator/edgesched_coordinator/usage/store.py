"""Every node's usage records, as the coordinator holds them."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from edgesched._protocol.wire import Row
from edgesched._spec.limits import MIB
from edgesched._spec.policy import DAY_S
from edgesched_coordinator.usage.records import Dated, read_record
from edgesched_coordinator.usage.window import History, Window

KEPT_S = 400 * DAY_S
MOST_RECORDS = 50_000
MOST_BYTES = 64 * MIB
_SWEEP_S = 600.0
_JITTER_S = 0.05


class UsageStore:
    def __init__(self) -> None:
        self.changed_at = -math.inf
        self._rows: dict[str, Row] = {}
        self._dated: dict[str, Dated] = {}
        self._size_bytes = 0
        self._unsaved: dict[str, None] = {}
        self._saved_at = self._swept_at = -math.inf
        self._window: Window | None = None
        self._uncounted: dict[str, Dated | None] = {}  # changed records, as the window last saw them

    def rank(self, record_id: str) -> bytes | None:
        return self._rows[record_id].rank if record_id in self._rows else None

    def row(self, record_id: str, now: float) -> Row | None:
        row = self._rows.get(record_id)
        return replace(row, age_s=now - self._dated[record_id].began_at) if row else None

    def ids(self) -> Iterator[str]:
        return iter(self._rows)

    def records(self) -> list[Dated]:
        """They never change, so another thread may read them."""
        return list(self._dated.values())

    def merge(self, row: Row, now: float, *, offered: bool = False) -> bool:
        """Returns whether the row was news. One that a ledger `offered` does not fall `due`."""
        if row.age_s > KEPT_S:
            return False
        known, began_at = self._dated.get(row.id), now - row.age_s
        is_news = known is None or row.rank > self._rows[row.id].rank
        # Time in transit, or on a node that was off, is missing from an age. So the greatest is the truest.
        if known and began_at > known.began_at - _JITTER_S:
            if not is_news:
                return False
            began_at = known.began_at
        self._put(row if is_news else self._rows[row.id], began_at)
        if is_news and not offered:
            self._unsaved[row.id] = None
            self.changed_at = now
        return is_news

    def due(self, window_s: float, now: float) -> list[str]:
        """The records that the ledger should now write or drop. Called a few times a second."""
        if now - self._swept_at >= _SWEEP_S or self._is_over(1.0):
            self._sweep(now)
        self._counted(window_s, now)  # as records arrive, so that recovery does not end in one long stall
        return self.take_unsaved(now) if now - self._saved_at >= min(10.0, window_s / 20) else []

    def take_unsaved(self, now: float) -> list[str]:
        """As `due`, without waiting for their turn."""
        unsaved, self._unsaved = list(self._unsaved), {}
        if unsaved:
            self._saved_at = now
        return unsaved

    def history(self, window_s: float, steps: int, now: float) -> History:
        """Of the window that ends now."""
        return self._counted(window_s, now).history(steps, now)

    def _counted(self, window_s: float, now: float) -> Window:
        if self._window is None or self._window.length_s != window_s:
            self._window, self._uncounted = Window(window_s), dict.fromkeys(self._dated)
        self._window.slide(now)
        for record_id, counted in self._uncounted.items():
            self._window.exchange(counted, self._dated.get(record_id))
        self._uncounted.clear()
        return self._window

    def _put(self, row: Row, began_at: float) -> None:
        self._remove(row.id)
        self._rows[row.id], self._dated[row.id] = row, Dated(began_at, read_record(row.body))
        self._size_bytes += len(row.body)

    def _remove(self, record_id: str) -> None:
        dated = self._dated.pop(record_id, None)
        if self._window:
            self._uncounted.setdefault(record_id, dated)
        if dated:
            self._size_bytes -= len(self._rows.pop(record_id).body)

    def _is_over(self, share: float) -> bool:
        return len(self._rows) > share * MOST_RECORDS or self._size_bytes > share * MOST_BYTES

    def _sweep(self, now: float) -> None:
        """Drops the oldest. A full store is left with some room, so that this is seldom needed."""
        self._swept_at, share = now, 0.95 if self._is_over(1.0) else 1.0
        for record_id in sorted(self._dated, key=lambda record_id: self._dated[record_id].began_at):
            if now - self._dated[record_id].began_at <= KEPT_S and not self._is_over(share):
                break
            self._remove(record_id)
            self._unsaved[record_id] = None
