"""Writes the usage records of one agent since its start, or of one coordinator for its term."""

from collections import deque
from collections.abc import Iterable

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from edgesched._protocol.wire import Row
from edgesched._spec.policy import HOUR_S
from edgesched_coordinator.usage.records import (
    FORMAT,
    USAGE_SERVICE,
    Line,
    Slice,
    UsageRecord,
    slice_length_s,
)

_SLICES = 24
_LINES = 512  # a record travels whole with each report
# Records are kept to be sent again: a few always, and more while they are recent.
_FEWEST_KEPT, _MOST_KEPT, _RECENT_S = 4, 256, 600.0
_SHORTEST_S = 1e-6
_encode = msgspec.msgpack.Encoder().encode


class Writer:
    def __init__(self, name: str) -> None:
        """No other writer may ever have this name."""
        self._name = name
        self._number = self._reports = 0
        self._kept: deque[tuple[Row, float]] = deque(maxlen=_MOST_KEPT)  # each with when it began
        self._began_at = self._slice_at = 0.0
        self._closed: list[Raw] = []
        self._closed_lines = 0
        self._lines: dict[tuple[str, str, bool, bool, bool], Line] = {}
        self._open = Raw()

    def add(self, lines: Iterable[Line], since: float, now: float, wall_s: float, window_s: float) -> Row:
        """Counts what was used between two times, and returns the record. `wall_s` is the date at `now`."""
        self._turn(since, wall_s - now, slice_length_s(window_s), now)
        for line in lines:
            key = (line.account, line.kind, line.on_cpu, line.allocated, line.jumped)
            self._lines[key] = _sum(self._lines[key], line) if key in self._lines else line
        length_s, start_s = now - self._began_at, self._slice_at - self._began_at
        latest = Slice(start_s, max(length_s, start_s + _SHORTEST_S), tuple(self._lines.values()))
        self._open = Raw(_encode(latest))
        self._reports += 1
        body = _encode(UsageRecord(FORMAT, wall_s - length_s, latest.end_s, (*self._closed, self._open)))
        row = Row(USAGE_SERVICE, f"{self._name}.{self._number}", self._reports.to_bytes(8), length_s, body)
        if self._kept and self._kept[-1][0].id == row.id:
            self._kept.pop()
        self._kept.append((row, self._began_at))
        return row

    def recent(self, now: float) -> list[Row]:
        """The records that a coordinator may have died before saving."""
        return [replace(row, age_s=now - began_at) for row, began_at in self._kept]

    def _turn(self, since: float, to_wall_s: float, slice_s: float, now: float) -> None:
        """Starts a slice, or a record, if one is due. Slices end on the hour, as periods of usage do."""
        is_full = self._closed_lines + len(self._lines) >= _LINES or len(self._closed) >= 2 * _SLICES
        if not self._number or is_full or since - self._began_at >= _SLICES * slice_s:
            self._number += 1
            self._began_at, self._closed, self._closed_lines = since, [], 0
            while len(self._kept) >= _FEWEST_KEPT and now - self._kept[1][1] > _RECENT_S:
                self._kept.popleft()
        elif (
            since - self._slice_at >= slice_s
            or (since + to_wall_s) // HOUR_S != (self._slice_at + to_wall_s) // HOUR_S
        ):
            self._closed.append(self._open)
            self._closed_lines += len(self._lines)
        else:
            return
        self._slice_at, self._lines = since, {}


def _sum(one: Line, other: Line) -> Line:
    return replace(
        one,
        seconds=one.seconds + other.seconds,
        energy_kwh=one.energy_kwh + other.energy_kwh,
        cost=one.cost + other.cost,
        carbon_g=one.carbon_g + other.carbon_g,
    )
