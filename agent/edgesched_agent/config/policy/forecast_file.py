"""Reads a CSV forecast of carbon or price: a column of times, and one of values."""

import re
from pathlib import Path
from statistics import median
from typing import NamedTuple

from edgesched._spec.limits import MIB
from edgesched._spec.policy import Forecast
from edgesched._text import quoted
from edgesched_agent.config.csv_files import CsvTable, is_number, plain_name, some
from edgesched_agent.config.policy.forecast_times import ForecastOptions, TimeColumn
from edgesched_agent.config.policy.forecast_units import WANTED, names_energy, quantity, scale

MOST_VALUE = 1e9
_BYTES = 8 * MIB
_ROWS = 40_000  # a year of quarter hours
_TIME_NAME = re.compile(
    r"time|hour|(?:^|_)(?:date|datum|(?:uhr)?zeit|minutes?|seconds?|days?|start|from|period|mtu|epoch|unix|utc)"
    r"|^(?:t|ts|h)(?:_|$)|^[a-z]+_s$"
)
_END_NAME = re.compile(r"(?:^|_)(?:end(?:ing|s|time|date)?|to|until|till|bis|he)(?:_|$)|(?:period|hour)end")
_PLAIN_NAME = re.compile(r"value|\d+|[a-z]{3}_[km]wh")  # no title at all, or a currency's code
_ZONE_NAMES = ("tz", "timezone", "time_zone", "utc_offset")
_UNIT_NAMES = ("unit", "units")
_NO_VALUE = ("", "-", "n/a", "n/e", "na", "nan", "null")


class ForecastFile(NamedTuple):
    forecast: Forecast
    is_dated: bool  # its times are Unix times
    path: str | None = None  # None: it is written in the policy
    warnings: tuple[str, ...] = ()


def least_value(key: str) -> float:
    """Power can have a negative price."""
    return 0.0 if key == "carbon" else -MOST_VALUE


def read_forecast(folder: Path, key: str, options: ForecastOptions) -> ForecastFile:
    """`key` is what it forecasts, which picks the column where there are several, and sets the unit."""
    warnings: list[str] = []
    path, warn = str((folder / options.file).absolute()), warnings.append
    table = _table(path)
    times = _time_columns(table)
    value = _value_column(table, times, key, options.column)
    table.choose((*times, value), _UNIT_NAMES, (times[0], value))
    factor = _scale(table, value, key)
    if key != "carbon":
        table.rewrite(value, lambda text: re.sub(r"\s?[$\u20ac\xa3\xa5]\s?", "", text))
    seconds, since = TimeColumn(table, times, options, warn).read()
    points: dict[float, float] = {}
    gaps = []
    for row, at in zip(table.rows, seconds, strict=True):
        if since == "1970" and table.text(row, value).lower() in _NO_VALUE:
            gaps.append(row.number)
            continue
        amount = table.number(row, value, least_value(key) / factor, MOST_VALUE / factor)
        if points.setdefault(at, amount) != amount:
            hint = "; if the clocks went back, set time_zone" * (since == "1970")
            raise table.fault(row, times[0], f"a row above has the same time, and another value{hint}")
    if not points:
        raise table.column_fault(value, "has no values")
    if gaps:
        warn(f"there is no value in {some('row', gaps)}, so the one before holds")
    if unread := table.unread():
        warn(f"{key} is read from {quoted(table.title(value))}; {unread}")
    elif options.column is None and not (quantity(table.title(value)) or _PLAIN_NAME.fullmatch(value)):
        warn(f"the column {quoted(table.title(value))} is read as {key}; name it so, if that is right")
    if key == "price_per_kwh" and factor == 1 and "kwh" not in value and median(points.values()) > 10:
        warn(f"{quoted(table.title(value))} is read as the price of a kWh; if not, add /MWh to its title")
    order = tuple(sorted(points))
    values = tuple(points[at] * factor for at in order)
    named = tuple(f"{options.file}: {warning}" for warning in warnings)
    return ForecastFile(Forecast(order, values, daily=since == "midnight"), since == "1970", path, named)


def _table(name: str) -> CsvTable:
    """The header may be missing, or have a row of units below it."""
    table = CsvTable(name, _likeness, _BYTES, _ROWS)
    header = table.header.cells
    cells = [cell for cell in header if cell]
    is_numeric = any(map(is_number, cells)) or all(re.match(r"\W*\d", cell) for cell in cells)
    if is_numeric and not any(map(_is_time, table.names)):
        table.rows.insert(0, table.header)
        table.retitle([str(number) if cell else "" for number, cell in enumerate(header, start=1)])
    elif table.rows and not any(re.match(r"\W*\d|.*\d{4}", cell) for cell in table.rows[0].cells):
        units = table.rows.pop(0).cells + [""] * len(header)
        table.retitle([f"{title} {unit}".strip() for title, unit in zip(header, units, strict=False)])
    if not table.rows:
        raise ValueError("it has no rows below its header")
    return table


def _likeness(names: list[str]) -> int:
    if sum(map(bool, names)) < 2:
        return 0
    has_time = any(map(_is_time, names))
    return 1 + has_time + (has_time and any(name == "value" or quantity(name) for name in names))


def _is_time(name: str) -> bool:
    is_value = re.match(r"\d|.*\d{4}_\d\d?_\d\d", name)  # as is `2026-03-14 00:00 UTC`
    return bool(_TIME_NAME.search(name)) and not (name in _ZONE_NAMES or is_value or quantity(name))


def _time_columns(table: CsvTable) -> list[str]:
    """That of the times; or of the dates and that of the times of day. Then that of the zones, if any."""
    first = {name: table.text(table.rows[0], name) for name in table.names if name}
    times = [name for name, text in first.items() if _is_time(name) and re.search(r"\d", text)]
    if len(first) == 2 and len(times) != 1:  # as with `t,v`, or `time,rate_per_hour`
        times = [min(first, key=lambda name: (name != "time", quantity(table.title(name)) is not None))]
    starts = [name for name in times if not _END_NAME.search(name)]
    if times and not starts:
        raise table.column_fault(times[0], "holds the ends of periods; give the times at which they start")
    zones = [name for name in _ZONE_NAMES if name in first][:1]
    dates = [name for name in starts if ":" not in first[name] and not is_number(first[name])]
    clocks = [name for name in starts if re.match(r"\d\d?:", first[name])]
    if len(dates) == 1 and not clocks and "hour" in starts and "minute" not in starts:
        if "24" in {table.text(row, "hour") for row in table.rows}:
            raise table.column_fault("hour", "goes up to 24; count each day's hours from 0 to 23")
        table.rewrite("hour", lambda text: f"{text}:00")
        clocks = ["hour"]
    if len(dates) == len(clocks) == 1:
        return dates + clocks + zones
    for chosen in (starts, [n for n in starts if n == "time"], [n for n in starts if "utc" in n]):
        if len(chosen) == 1:
            return chosen + zones
    raise ValueError(f"row {table.header.number}: cannot tell the column of times; name just that one time")


def _value_column(table: CsvTable, times: list[str], key: str, asked: str | None) -> str:
    others = [name for name in table.names if name and name not in times]
    if asked is not None:
        part = plain_name(asked)
        found = [name for name in others if name == part] or [name for name in others if part in name]
    elif len(found := others) > 1:
        found = [name for name in others if not _is_time(name) and name not in (*_UNIT_NAMES, "end", "to")]
        top = table.rows[:100]
        for likelier in (
            {key},
            {name for name in found if any(re.match(r"\W*\d", table.text(row, name)) for row in top)},
            {name for name in found if name == "value" or quantity(table.title(name)) == WANTED[key]},
        ):
            found = [name for name in found if name in likelier] or found
    if len(found) == 1:
        return found[0]
    if not (titles := [table.title(name) for name in found or others]):
        raise ValueError(f"row {table.header.number}: it needs a column of times and one of {key}")
    raise ValueError(
        f"row {table.header.number}: cannot tell the column of {key} among {some('column', titles)};"
        f' choose it by a part of its title, as {key} = {{ file = "...", column = "..." }}'
    )


def _scale(table: CsvTable, value: str, key: str) -> float:
    """The unit may be in the column's title, in a column of its own, or above the header."""
    title = table.title(value)
    units = {table.text(row, name) for row in table.rows for name in _UNIT_NAMES} - {""}
    if len(units) > 1:
        raise ValueError(f"its rows have {some('unit', sorted(units))}; give them all in one")
    if not units and not names_energy(title) and value != key:
        units = set(re.findall(r"\S+(?: CO2\w*)? ?(?:/|per) ?[kM]Wh", table.heading, re.IGNORECASE)[:1])
    try:
        return scale(" ".join([title, *units]), key)
    except ValueError as error:
        stated = "".join(f"in {quoted(unit)} " for unit in units)
        raise table.column_fault(value, f"{stated}{error}") from None
