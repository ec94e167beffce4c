"""Reads a forecast's column of times. What could be read in two ways is refused, with how to settle it."""

import contextlib
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from msgspec import Meta, Struct

from edgesched._spec.policy import DAY_S, HOUR_S
from edgesched._text import quoted
from edgesched_agent.config.csv_files import CsvTable, is_number
from edgesched_agent.config.quantities import TIME_UNITS

UNIX_TIME_S = 1e9  # from 2001 on
_SERIAL_EPOCH = datetime(1899, 12, 30)  # of a spreadsheet's numbers for dates
_COMPACT = re.compile(
    r"(20\d\d)-?(0[1-9]|1[0-2])-?([0-2]\d|3[01])(?:[Tt ]?([01]\d|2[0-4])([0-5]\d)?([0-5]\d)?)?(?=$|[Zz+-])"
)
_CLOCK = re.compile(
    r"(?<![\d:])(\d\d?)(?::([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?|(?=\s*[ap]\.?m\b))(?:\s*([ap])\.?m\b\.?)?", re.I
)
# Without spaces, `06:00-08:00` after a date or after seconds is an offset from UTC.
_RANGE = re.compile(r"\s(?:-|to)\s|\s?\u2013\s?|(?:(?<=^\d:\d\d)|(?<=^\d\d:\d\d))-")
_DAY_FIRST, _MONTH_FIRST = ("%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y"), ("%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y")
_PLAIN_DATES = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", "%d-%b-%Y", "%d-%b-%y"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"),
)
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*", re.I)
_OFFSET = re.compile(r"(?:UTC|GMT|Z)?\s*(?:([+-])(0?\d|1[0-4])(?::?([0-5]\d))?)?", re.I)
_ZONE_PAIRS = {
    "CET/CEST": "Europe/Brussels",
    "EET/EEST": "Europe/Athens",
    "WET/WEST": "Europe/Lisbon",
    "GMT/BST": "Europe/London",
}
_ZONE_IN_TITLE = re.compile(
    rf"{'|'.join(_ZONE_PAIRS)}|(?:Africa|America|Asia|Atlantic|Australia|Europe|Indian|Pacific|US)/[\w/-]+"
    r"|(?i:UTC|GMT)(?:\s*[+-][\d:]+)?|[+-]\d\d:\d\d|(?<![A-Z])[ECMP]T(?![A-Za-z])"
    r"|(?i:(?<![a-z])(?:local|[ecmp][sdp]t|[cew]es?t|[bijk]st|a[ecw][sd]t|nz[sd]t|mes?z|msk|sgt|hkt"
    r"|eastern|central|mountain|pacific)(?![a-z]))"
)
_SET_ZONE = 'set time_zone, such as "Europe/Berlin" or "+01:00"'


class ForecastOptions(Struct, frozen=True, forbid_unknown_fields=True):
    """A forecast's table in a policy: its file, and what the file leaves open."""

    file: Annotated[str, Meta(min_length=1)]
    column: Annotated[str, Meta(min_length=1)] | None = None
    time_zone: str | None = None
    day_first: bool | None = None

    def __post_init__(self) -> None:
        if self.time_zone is not None and zone_of(self.time_zone) is None:
            problem = 'is not an offset such as "+01:00", or a zone such as "Europe/Berlin"'
            raise ValueError(f"time_zone {quoted(self.time_zone)} {problem}")


class Times(NamedTuple):
    seconds: list[float]  # for each row
    since: Literal["midnight", "1970", "the start"]


class _Stamp(NamedTuple):
    date: str
    clock_s: float
    zone: str


def zone_of(text: str) -> tzinfo | None:
    """None for an abbreviation: `CST` is three zones, and `CET` is written for summer time too."""
    if (offset := _OFFSET.fullmatch(text)) and text:
        sign = -1 if offset[1] == "-" else 1
        return timezone(sign * timedelta(hours=int(offset[2] or 0), minutes=int(offset[3] or 0)))
    with contextlib.suppress(ZoneInfoNotFoundError, ValueError, OSError):
        return ZoneInfo(_ZONE_PAIRS.get(text, text)) if "/" in text else None
    return None


class TimeColumn:
    def __init__(
        self, table: CsvTable, names: list[str], options: ForecastOptions, warn: Callable[[str], None]
    ) -> None:
        """`names` are the columns that give a row's time: its date, time of day and zone, or fewer."""
        self._table, self._name, self._warn = table, names[0], warn
        self._day_first, self._given_zone = options.day_first, zone_of(options.time_zone or "")
        self._texts = [" ".join(table.text(row, name)[:100] for name in names).strip() for row in table.rows]
        stated = _ZONE_IN_TITLE.search(" ".join(map(table.title, names)))
        self._zone_text = stated[0] if stated else ""
        self._zones = [""] * len(self._texts)  # that each row itself ends in

    def read(self) -> Times:
        words = re.sub(r"of_(?:the_)?day|(?:half|quarter)_hours?", "", self._name).split("_")
        unit_s = min((TIME_UNITS[word] for word in words if word in TIME_UNITS), default=None)
        if not is_number(self._texts[0]) or (unit_s is None and all(map(_COMPACT.fullmatch, self._texts))):
            return self._written()
        numbers = [self._table.number(row, self._name, 0, 1e19) for row in self._table.rows]
        first, last = min(numbers), max(numbers)
        for per_second in (1, 1e3, 1e6, 1e9):
            if UNIX_TIME_S <= first / per_second <= last / per_second < 10 * UNIX_TIME_S:
                return Times([number / per_second for number in numbers], "1970")
        if unit_s in (None, DAY_S) and 36_526 <= first < 73_051 and last - first <= 731:  # 2000 to 2100
            moments = [_SERIAL_EPOCH + timedelta(minutes=round(days * 1440)) for days in numbers]
            return self._dated(moments)
        unit_s = unit_s or self._unstated_unit_s(numbers)
        if last * unit_s >= UNIX_TIME_S:
            raise self._fault(numbers.index(last), "is too late for a time from the start, and not Unix time")
        seconds = [number * unit_s for number in numbers]
        if last * unit_s > DAY_S or (last * unit_s == DAY_S and unit_s not in (60, HOUR_S)):
            return Times(seconds, "the start")
        if unit_s == HOUR_S and sorted(numbers) == [*range(1, 25)]:
            self._warn("hour 1 is read as starting at 01:00; if it ends then, count the hours from 0")
        return self._daily(seconds)

    def _unstated_unit_s(self, numbers: list[float]) -> float:
        distinct, last = set(numbers), max(numbers)
        if distinct in ({*range(24)}, {*range(25)}):
            return HOUR_S
        least_s = HOUR_S if len(distinct) < 24 else DAY_S / 4  # a week in minutes ends within it
        if len(distinct) > 1 and (last < least_s or last - min(numbers) < 60 * (len(distinct) - 1)):
            problem = f"has no unit, and as seconds, the whole forecast would last {last - min(numbers):g} s"
            raise self._table.column_fault(self._name, f"{problem}; name it hour, minute or time_s")
        if len(distinct) > 1 and last < DAY_S / 4:
            self._warn(f"the column {self._name} is read as seconds; name it time_s if so, or else minute")
        return 1.0

    def _written(self) -> Times:
        """Clock times, or dates with or without them. Of a period, the start is read."""
        periods = [[part.strip() for part in _RANGE.split(text, 1)] for text in self._texts]
        stamps = [self._stamp(index, period[0]) for index, period in enumerate(periods)]
        for index, stamp in enumerate(stamps):
            if bool(stamp.date) != bool(stamps[0].date) or is_number(stamp.date):
                kind = "date" if stamps[0].date else "clock time"
                raise self._fault(index, f"is not a {kind}, as the first row's is")
        ends = {index: self._stamp(index, period[1]) for index, period in enumerate(periods) if period[1:]}
        clocks = {stamp.clock_s % DAY_S for stamp in stamps}
        self._zones = [stamp.zone or ends.get(index, stamp).zone for index, stamp in enumerate(stamps)]
        if not stamps[0].date:
            for index, end in ends.items():
                if not {end.clock_s % DAY_S, (end.clock_s + 60) % DAY_S} & clocks:
                    raise self._fault(index, "ends when no row starts; the rows must cover the whole day")
            return self._daily([stamp.clock_s for stamp in stamps])
        days = self._days([stamp.date for stamp in stamps])
        moments = [day + timedelta(seconds=stamp.clock_s) for day, stamp in zip(days, stamps, strict=True)]
        return self._dated(moments)

    def _stamp(self, index: int, text: str) -> _Stamp:
        if not text:
            raise self._table.fault(self._table.rows[index], self._name, "it is empty")
        if compact := _COMPACT.match(text):
            text = "{}-{}-{} {}:{}:{}".format(*compact.groups("00")) + text[compact.end() :]
        if not (clock := _CLOCK.search(text)):
            return _Stamp(text, 0.0, "")
        hours, half = int(clock[1]), (clock[4] or "").lower()
        seconds = (hours % 12 + 12 * (half == "p") if half else hours) * HOUR_S
        seconds += int(clock[2] or 0) * 60 + float(clock[3] or 0)
        if seconds > DAY_S or (half and hours > 12):
            raise self._fault(index, "is not a time of day")
        return _Stamp(text[: clock.start()].rstrip(" ,Tt_"), seconds, text[clock.end() :].strip(" ()[]"))

    def _days(self, dates: list[str]) -> list[datetime]:
        """One order of day and month holds for the whole file."""
        orders = {True: [_DAY_FIRST], False: [_MONTH_FIRST], None: [_DAY_FIRST, _MONTH_FIRST]}
        readings: list[list[datetime]] = []
        for order in orders[self._day_first]:
            readings.append(days := [])
            for date in dates:
                if (day := _day(date, order)) is None:
                    break
                days.append(day)
        days, *others = sorted(readings, key=len, reverse=True)
        if len(days) < len(dates):
            problem = "is not a time such as 06:30, 2025-03-31T14:00Z or 31.03.2025 14:00"
            is_date = _day(dates[len(days)], _DAY_FIRST + _MONTH_FIRST)
            raise self._fault(len(days), "has its day and month the other way round" if is_date else problem)
        for other in others:
            if len(other) == len(days) and other != days:
                index = next(n for n, day in enumerate(days) if day != other[n])
                fix = "write it as YYYY-MM-DD, or set day_first to true or false"
                raise self._fault(index, f"may be {days[index]:%d %B} or {other[index]:%d %B}; {fix}")
        return days

    def _dated(self, moments: list[datetime]) -> Times:
        """When clocks go back an hour comes twice, and the order of the rows tells which is which."""
        seconds, seen = [0.0] * len(moments), set()
        for index in range(len(moments))[:: 1 if moments[0] <= moments[-1] else -1]:
            moment, zone = moments[index], self._zone(index)
            seconds[index] = moment.replace(tzinfo=zone, fold=moment in seen).timestamp()
            seen.add(moment)
        return Times(seconds, "1970")

    def _daily(self, clocks_s: list[float]) -> Times:
        seconds = []
        for index, clock_s in enumerate(clocks_s):
            if (offset := self._zone(index).utcoffset(None)) is None:
                fix = 'set time_zone to one, such as "+01:00"'
                raise self._fault(index, f"repeats every day, so it needs a fixed offset; {fix}")
            seconds.append((clock_s - offset.total_seconds()) % DAY_S)
        return Times(seconds, "midnight")

    def _zone(self, index: int) -> tzinfo:
        if (own := self._zones[index]) and (zone := zone_of(own)):
            return zone
        if own and not re.fullmatch(r"[A-Z]{2,5}", own):
            raise self._fault(index, f"ends in {quoted(own)}, which is not a time zone")
        if self._given_zone:
            return self._given_zone
        if not (stated := own or self._zone_text):
            above = _ZONE_IN_TITLE.search(self._table.heading) if index == 0 else None
            if above and zone_of(name := above[0]) != UTC:
                self._warn(f"times are read as UTC, though {quoted(name)} is above the header; {_SET_ZONE}")
            return UTC
        if zone := zone_of(stated) or zone_of(self._zone_text if own in self._zone_text else ""):
            return zone
        raise self._fault(index, f"is in the time zone {quoted(stated)}, which is not exact; {_SET_ZONE}")

    def _fault(self, index: int, problem: str) -> ValueError:
        row, text = self._table.rows[index], self._texts[index]
        return self._table.fault(row, self._name, f"{quoted(text)} {problem}")


@lru_cache(maxsize=64)
def _day(date: str, order: tuple[str, ...]) -> datetime | None:
    text = " ".join(_WEEKDAY.sub("", date).replace(",", " ").split())
    marks = {mark for mark in "/-. " if mark in text}
    for pattern in (one for one in (*order, *_PLAIN_DATES) if one[2] in marks):  # strptime caches only five
        with contextlib.suppress(ValueError):
            if 1970 <= (day := datetime.strptime(text, pattern)).year < 3000:
                return day
    return None
