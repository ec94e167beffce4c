"""Reads the lists of jobs and of nodes."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from difflib import get_close_matches

from edgesched._protocol.records import DEFAULT_ACCOUNT
from edgesched._spec.limits import MIB
from edgesched._text import quoted
from edgesched_agent.config.csv_files import CsvTable, Row, some
from edgesched_agent.config.exits import BadInput, errors_in
from edgesched_agent.config.quantities import SIZE_UNITS, TIME_UNITS, parse_duration, parse_size
from edgesched_coordinator.fairshare.engine.replay import JobRow, NodeRow

_BYTES = 64 * MIB
_JOBS = 500_000
_NODES = 10_000
_DEVICES = 256  # of one node
_MOST_S = 1e10
_JOB_COLUMNS = ("id", "submit_s", "account", "devices", "duration_s", "min_runtime_s", "priority")
_NEEDS = ("cpus", "memory_bytes", "device_model")
_TEXTS = ("id", "name", "account", "device_model")
_TOTAL = re.compile(r"(?:(?:grand |sub)?totals?|sum):?", re.IGNORECASE)
_CLOCK = re.compile(r"(?:([0-9]{1,5})-)?([0-9]{1,6}):([0-5][0-9]):([0-5][0-9])")  # as Slurm writes a duration
# Other names of columns: the usual one, and how many of its unit each of theirs is.
_ALIASES: dict[str, tuple[str, float]] = {
    **dict.fromkeys(("gpus", "gpu_count", "num_gpus"), ("devices", 1)),
    **dict.fromkeys(("gpu_model", "gpu_models", "gpu_type", "device_models"), ("device_model", 1)),
    **dict.fromkeys(("cores", "cpu_cores", "num_cpus"), ("cpus", 1)),
    **{
        f"{stem}_{unit}": (f"{stem}_s", seconds)
        for stem in ("submit", "duration", "min_runtime", "defer")
        for unit, seconds in TIME_UNITS.items()
    },
    **{
        f"{stem}_{unit}": ("memory_bytes", size)
        for stem in ("memory", "mem", "ram")
        for unit, size in SIZE_UNITS.items()
    },
}
Warn = Callable[[str], None]


def read_jobs(name: str, warn: Warn) -> list[JobRow]:
    with _table(name, _JOB_COLUMNS, (*_NEEDS, "defer_s"), _JOBS, warn) as table:
        return [_job(table, row, job_id) for row, job_id in _named_rows(table, "id")]


def read_nodes(given: str, warn: Warn) -> list[NodeRow]:
    """From `COUNTxDEVICES`, or from a file."""
    if match := re.fullmatch(r"\s*([0-9]{1,20})\s*[xX\xd7]\s*([0-9]{1,20})\s*", given):
        count, devices = map(int, match.groups())
        if not (1 <= count <= _NODES and 1 <= devices <= _DEVICES):
            raise BadInput(f"--nodes {given}: give 1 to {_NODES:,} nodes, of 1 to {_DEVICES} devices each")
        return [NodeRow(f"gpu-{number}", devices) for number in range(count)]
    if re.fullmatch(r"[-0-9xX*, ]{2,}|[0-9]", given):
        raise BadInput(f"--nodes {quoted(given)} must be nodes by devices, such as 32x8, or a CSV file")
    with _table(given, ("name", "devices"), _NEEDS, _NODES, warn) as table:
        return [_node(table, row, name) for row, name in _named_rows(table, "name")]


class _ListTable(CsvTable):
    """A table whose columns may have other names and units than the usual ones."""

    def __init__(self, name: str, known: set[str], limit_rows: int) -> None:
        def likeness(names: list[str]) -> int:
            return len(known.intersection(_ALIASES.get(one, (one,))[0] for one in names))

        super().__init__(name, likeness, _BYTES, limit_rows)
        names, self._units = self.names[:], dict[str, float]()
        for index, given in enumerate(self.names):
            usual, unit = _ALIASES.get(given, (given, 1))
            if usual in known and usual not in self.names:
                names[index], self._units[usual] = usual, unit
        self.retitle(self.header.cells, names)

    def amount(self, row: Row, column: str, most: float, blank: float | None = None) -> float:
        """Seconds or bytes. A cell may have a unit of its own."""
        text, unit = self.text(row, column), self._units.get(column, 1)
        amount = math.inf
        if column.endswith("_s") and (clock := _CLOCK.fullmatch(text)):
            days, hours, minutes, seconds = map(int, clock.groups("0"))
            amount = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
        elif text[-1:].isalpha():
            with contextlib.suppress(ValueError):  # then it is refused as a number
                amount = parse_duration(text, may_be_zero=True) if column.endswith("_s") else parse_size(text)
        return float(amount) if amount <= most else self.number(row, column, 0, most / unit, blank) * unit


@contextlib.contextmanager
def _table(
    name: str, required: tuple[str, ...], optional: tuple[str, ...], limit_rows: int, warn: Warn
) -> Iterator[_ListTable]:
    known, label = {*required, *optional}, "stdin" if name == "-" else name
    with errors_in(label):
        table = _ListTable(name, known, limit_rows)
        table.choose(required, optional, known.difference(_TEXTS))
        if not table.rows:
            raise ValueError("it has no rows below its header")
        yield table
    if unread := table.unread():
        others, absent = set(table.names) - known, sorted(known.difference(table.names))
        near = [one for one in absent if get_close_matches(one, others, 1, 0.65)]
        warn(f"{label}: {unread}" + (f"; did you mean {' and '.join(map(repr, near))}?" if near else ""))
    marked = [row.number for row in table.rows if row.cells[0].startswith(("#", "//"))]
    if 0 < len(marked) < len(table.rows):
        warn(f"{label}: CSV has no comments, so {some('row', marked)} will count")


def _named_rows(table: CsvTable, column: str) -> Iterator[tuple[Row, str]]:
    seen: dict[str, int] = {}
    for row in table.rows:
        if not (name := _text(table, row, column)):
            raise table.fault(row, column, "it is empty")
        if seen.setdefault(name, row.number) != row.number:
            raise table.fault(row, column, f"{quoted(name)} is also in row {seen[name]}")
        if row is table.rows[-1] and len(seen) > 1 and _TOTAL.fullmatch(name):
            raise table.fault(row, column, f"{quoted(name)} looks like a row of sums; delete or rename it")
        yield row, name


def _job(table: _ListTable, row: Row, job_id: str) -> JobRow:
    submit_s = table.amount(row, "submit_s", _MOST_S)
    if (devices := table.number(row, "devices", 0, _NODES * _DEVICES)) > 1 and not devices.is_integer():
        raise table.fault(row, "devices", f"{devices:g} must be a whole number, or a fraction below 1")
    return JobRow(
        job_id,
        submit_s,
        _text(table, row, "account") or DEFAULT_ACCOUNT,
        devices,
        table.amount(row, "duration_s", _MOST_S),
        table.amount(row, "min_runtime_s", _MOST_S),
        _whole(table, row, "priority", table.number(row, "priority", -1e9, 1e9, blank=0.0)),
        table.number(row, "cpus", 0, 1e9, blank=0.0),
        _memory_bytes(table, row) or 0,
        frozenset(filter(None, map(str.strip, _text(table, row, "device_model").lower().split("|")))),
        table.amount(row, "defer_s", _MOST_S, blank=0.0),
    )


def _node(table: _ListTable, row: Row, name: str) -> NodeRow:
    devices = _whole(table, row, "devices", table.number(row, "devices", 0, _DEVICES))
    cpus = table.number(row, "cpus", 0, 1e9) if table.text(row, "cpus") else None
    return NodeRow(name, devices, cpus, _memory_bytes(table, row), _text(table, row, "device_model"))


def _text(table: CsvTable, row: Row, column: str) -> str:
    if len(text := table.text(row, column)) > 255:
        raise table.fault(row, column, "it is over the limit of 255 characters")
    return text


def _whole(table: CsvTable, row: Row, column: str, value: float) -> int:
    if not value.is_integer():
        raise table.fault(row, column, f"{value:g} must be a whole number")
    return int(value)


def _memory_bytes(table: _ListTable, row: Row) -> int | None:
    return math.ceil(table.amount(row, "memory_bytes", 1e18)) if table.text(row, "memory_bytes") else None
