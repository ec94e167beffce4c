"""Reads a CSV forecast of carbon or price: a column of times, and one of values."""

import re
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from edgesched._limits import MIB
from edgesched._policy import DAY_S, HOUR_S, Forecast
from edgesched._text import quoted
from edgesched_agent.cli.sheets import Row, Sheet

MOST_VALUE = 1e9
_BYTES = 4 * MIB
_ROWS = 20_000  # a year of half hours
_TIME_NAME = re.compile(r"(?:time|timestamp|date|datetime|hours?|seconds?|start|from|t)(?:_.*)?|[a-z]+_s")
_VALUE_NAMES = {"carbon": "carbon|co2|intensity|value", "price_per_hour": "price|cost|value"}
_CLOCK = re.compile(r"([0-9]{1,2}):([0-5][0-9])(?::([0-5][0-9]))?\s*(?:([ap])\.?m\.?)?", re.IGNORECASE)
_DATE = re.compile(r"[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]")
_Kind = Literal["clock time", "timestamp", "number"]


class ForecastFile(NamedTuple):
    forecast: Forecast
    is_dated: bool  # its times are Unix times


def read_forecast(name: str, key: str) -> ForecastFile:
    """`key` is what it forecasts, which picks the column where there are several."""
    sheet = Sheet(name, _likeness, _BYTES, _ROWS)
    if all(cell[0].isdigit() for cell in sheet.header.cells if cell):
        sheet.rows.insert(0, sheet.header)
        sheet.names = [str(number) if cell else "" for number, cell in enumerate(sheet.header.cells, start=1)]
    time, value = _columns(sheet, key)
    sheet.choose((time, value), (), (time, value))
    if not sheet.rows:
        raise ValueError("it has no rows below its header")
    kind, in_hours = _kind(sheet.text(sheet.rows[0], time)), bool({"hour", "hours", "h"} & {*time.split("_")})
    times = [_seconds(sheet, row, time, kind, HOUR_S if in_hours else 1) for row in sheet.rows]
    if not time.endswith("_s") and len(times) > 1 and _are_day_numbers(min(times), max(times)):
        problem = "these look like a spreadsheet's numbers for dates; save them as ISO timestamps"
        raise sheet.fault(sheet.rows[0], time, f"{problem}, or name the column time_s if they are seconds")
    daily = kind != "timestamp" and (
        max(times) < DAY_S or (max(times) == DAY_S and (in_hours or kind == "clock time"))
    )
    points: dict[float, float] = {}
    for row, at in zip(sheet.rows, times, strict=True):
        amount = sheet.number(row, value, 0, MOST_VALUE)
        if points.setdefault(at % DAY_S if daily else at, amount) != amount:
            raise sheet.fault(row, time, "a row above has the same time, and another value")
    order = tuple(sorted(points))
    return ForecastFile(Forecast(order, tuple(points[at] for at in order), daily), kind == "timestamp")


def _likeness(names: list[str]) -> int:
    return 0 if sum(map(bool, names)) < 2 else 1 + any(map(_TIME_NAME.fullmatch, names))


def _columns(sheet: Sheet, key: str) -> tuple[str, str]:
    names = [name for name in sheet.names if name]
    times = [name for name in names if _TIME_NAME.fullmatch(name)] or names[: len(names) == 2]
    values = [name for name in names if name not in times]
    if len(values) > 1:
        values = [name for name in values if re.search(_VALUE_NAMES[key], name)]
    if len(times) != 1 or len(values) != 1:
        raise ValueError(
            f"row {sheet.header.number}: cannot tell the column of times and that of values;"
            f" name just those two time and {key}"
        )
    return times[0], values[0]


def _are_day_numbers(first: float, last: float) -> bool:
    """A spreadsheet counts days from 1900; these are up to two years, from between 2000 and 2100."""
    return 36_526 <= first < 73_051 and last - first <= 731


def _kind(text: str) -> _Kind:
    return "clock time" if _CLOCK.fullmatch(text) else "timestamp" if _DATE.match(text) else "number"


def _seconds(sheet: Sheet, row: Row, column: str, kind: _Kind, unit_s: float) -> float:
    if _kind(text := sheet.text(row, column)) != kind:
        raise sheet.fault(row, column, f"{quoted(text)} is not a {kind}, as the first row's is")
    if kind == "number":
        return sheet.number(row, column, 0, 1e9 / unit_s) * unit_s
    if clock := _CLOCK.fullmatch(text):
        hours, half = int(clock[1]), (clock[4] or "").lower()
        seconds = (hours % 12 + 12 * (half == "p") if half else hours) * HOUR_S
        if (seconds := seconds + int(clock[2]) * 60 + int(clock[3] or 0)) > DAY_S or (half and hours > 12):
            raise sheet.fault(row, column, f"{quoted(text)} is not a time of day")
        return seconds
    try:
        moment = datetime.fromisoformat(text.upper().replace("/", "-").removesuffix(" UTC"))
    except ValueError:
        problem = f"{quoted(text)} is not an ISO timestamp, such as 2025-03-31T14:00Z"
        raise sheet.fault(row, column, problem) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
