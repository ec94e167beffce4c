"""Keeps learned costs in `Learned` records, for the next coordinator. Every node writes each change to disk.

A body is a byte for its format, and then a `_Page` in msgpack.
"""

import math
import zlib
from collections.abc import Iterable
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from edgesched._protocol.records import Learned
from edgesched_coordinator.costs.curves import MOST_MS, MOST_PACE, PACES, Curve, Pace, Point, differ
from edgesched_coordinator.costs.model import MOST_WORK, Costs, Figure, Key

_FORMAT = b"\x01"
_NAMES = tuple(f"costs-{number}" for number in range(8))
_PAGE_BYTES = 8000
_FIGURE_BYTES = 2000  # of those
_KEPT_PACES = 16  # of one curve
_PAUSE_S = 1.0
_BURST = 10  # rounds of writes a second apart, and after those
_REFILL_S = 60.0  # one in this long

_Micros = Annotated[int, Meta(ge=1, le=int(MOST_MS * 1000))]
_Work = Annotated[int, Meta(ge=1, le=MOST_WORK)]
_Runs = Annotated[int, Meta(ge=0, le=3)]  # 0: none that was warm and alone
_Factor = Annotated[float, Meta(ge=1 / MOST_PACE, le=MOST_PACE)]
Line = TypeVar("Line")


class _CurveLine(Struct, array_like=True):
    kernel: Key
    where: Key
    accelerated: bool
    points: Annotated[list[tuple[_Work, _Micros, _Runs]], Meta(min_length=1)]
    paces: Annotated[dict[str, _Factor], Meta(max_length=PACES)]


class _Page(Struct, array_like=True):
    """The most recently used first."""

    figures: list[tuple[Key, _Micros]]
    curves: list[_CurveLine]


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Page).decode


class CostRecords:
    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._bodies: dict[str, bytes] = {}  # as the records have them
        self._behind: set[str] = set()  # the records that lack something
        self._rounds = float(_BURST)
        self._written_at = -math.inf

    def read(self, record: Learned) -> None:
        """Takes in what is not known already. A damaged record, or one of another format, says nothing."""
        if record.name not in _NAMES or self._bodies.get(record.name) == record.body:
            return
        if record.name in self._bodies:  # another coordinator's has replaced it, as when two groups merge
            self._behind.add(record.name)
        self._bodies[record.name] = record.body
        try:
            page = _decode(record.body[1:]) if record.body[:1] == _FORMAT else _Page([], [])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return
        costs = self._costs
        for key, micros in reversed(page.figures):
            if key not in costs.figures:
                costs.put_figure(key, Figure(micros / 1000, [micros / 1000], micros / 1000))
        for line in reversed(page.curves):
            if line.where not in costs.kernels.get(line.kernel, ()):
                _fill(costs.curve_for(line.kernel, line.where, line.accelerated), line)
        costs.revision += 1

    def due(self, now: float) -> list[Learned]:
        """The records to publish now."""
        self._behind.update(map(_name_of, self._costs.news))
        self._costs.news.clear()
        idle_s = now - self._written_at
        rounds = min(_BURST, self._rounds + idle_s / _REFILL_S)
        if not self._behind or idle_s < _PAUSE_S or rounds < 1:
            return []
        bodies = {name: self._body(name) for name in sorted(self._behind)}
        records = [Learned(name, body) for name, body in bodies.items() if body != self._bodies.get(name)]
        self._behind.clear()
        self._bodies |= bodies
        if records:
            self._rounds, self._written_at = rounds - 1, now
        return records

    def _body(self, name: str) -> bytes:
        costs = self._costs
        figures = (
            (key, _micros(figure.ms))
            for key, figure in reversed(costs.figures.items())
            if _name_of(key) == name
        )
        curves = (
            _line(kernel, where, curve)
            for kernel, curves in reversed(costs.kernels.items())
            if _name_of(kernel) == name
            for where, curve in reversed(curves.items())
        )
        page = _Page(_as_many(figures, _FIGURE_BYTES), [])
        page.curves = _as_many(curves, _PAGE_BYTES - len(_encode(page)))
        return _FORMAT + _encode(page)


def _name_of(key: Key) -> str:
    return _NAMES[zlib.crc32(_encode(key)) % len(_NAMES)]


def _micros(ms: float) -> int:
    return min(max(round(ms * 1000), 1), int(MOST_MS * 1000))


def _as_many(lines: Iterable[Line], room_bytes: int) -> list[Line]:
    kept = []
    for line in lines:
        if (size := len(_encode(line))) <= room_bytes:
            kept.append(line)
            room_bytes -= size
        elif room_bytes < size <= _FIGURE_BYTES:  # the page is full, and it is not that one line is huge
            break
    return kept


def _line(kernel: Key, where: Key, curve: Curve) -> _CurveLine:
    points = [(p.work, _micros(p.ms), min(len(p.samples), 3) * p.clean) for p in curve.points.values()]
    paces = [(name, pace.factor) for name, pace in curve.paces.items() if differ(pace.factor, 1.0)]
    return _CurveLine(kernel, where, curve.accelerated, points, dict(paces[:_KEPT_PACES]))


def _fill(curve: Curve, line: _CurveLine) -> None:
    for work, micros, runs in line.points:
        ms = micros / 1000
        curve.points[work.bit_length()] = Point(work, ms, [ms] * max(runs, 1), runs > 0, ms)
    for name, factor in line.paces.items():
        curve.paces[name] = Pace(factor, [factor, factor], factor)
