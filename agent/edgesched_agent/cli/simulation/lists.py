"""Reads the lists of jobs and of nodes."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from difflib import get_close_matches

from edgesched._limits import MIB
from edgesched._records import DEFAULT_ACCOUNT
from edgesched._text import quoted
from edgesched_agent.cli.exits import BadInput
from edgesched_agent.cli.quantities import parse_size
from edgesched_agent.cli.sheets import Row, Sheet
from edgesched_coordinator.sharing.replay import JobRow, NodeRow

_BYTES = 64 * MIB
_JOBS = 500_000
_NODES = 10_000
_DEVICES = 256  # of one node
_MOST_S = 1e10
_JOB_COLUMNS = ("id", "submit_s", "account", "devices", "duration_s", "min_runtime_s", "priority")
_NEEDS = ("cpus", "memory_bytes", "device_model")
_TEXTS = ("id", "name", "account", "device_model")
_TOTAL = re.compile(r"(?:(?:grand |sub)?totals?|sum):?", re.IGNORECASE)
Warn = Callable[[str], None]


def read_jobs(name: str, warn: Warn) -> list[JobRow]:
    with _sheet(name, _JOB_COLUMNS, (*_NEEDS, "defer_s"), _JOBS, warn) as sheet:
        return [_job(sheet, row, job_id) for row, job_id in _named_rows(sheet, "id")]


def read_nodes(given: str, warn: Warn) -> list[NodeRow]:
    """From `COUNTxDEVICES`, or from a file."""
    if match := re.fullmatch(r"\s*([0-9]{1,20})\s*[xX\xd7]\s*([0-9]{1,20})\s*", given):
        count, devices = map(int, match.groups())
        if not (1 <= count <= _NODES and 1 <= devices <= _DEVICES):
            raise BadInput(f"--nodes {given}: give 1 to {_NODES:,} nodes, of 1 to {_DEVICES} devices each")
        return [NodeRow(f"gpu-{number}", devices) for number in range(count)]
    if re.fullmatch(r"[-0-9xX*, ]{2,}|[0-9]", given):
        raise BadInput(f"--nodes {quoted(given)} must be nodes by devices, such as 32x8, or a CSV file")
    with _sheet(given, ("name", "devices"), _NEEDS, _NODES, warn) as sheet:
        return [_node(sheet, row, name) for row, name in _named_rows(sheet, "name")]


@contextlib.contextmanager
def _sheet(
    name: str, required: tuple[str, ...], optional: tuple[str, ...], limit_rows: int, warn: Warn
) -> Iterator[Sheet]:
    known, label = {*required, *optional}, "stdin" if name == "-" else name
    try:
        sheet = Sheet(name, lambda names: len(known.intersection(names)), _BYTES, limit_rows)
        sheet.choose(required, optional, known.difference(_TEXTS))
        if not sheet.rows:
            raise ValueError("it has no rows below its header")
        for column in sorted(known.difference(sheet.names)):
            if near := get_close_matches(column, set(sheet.names) - known, n=1, cutoff=0.65):
                warn(f"{label}: the column {quoted(near[0])} is not read; did you mean {column!r}?")
        yield sheet
    except ValueError as error:
        raise BadInput(f"{label}: {error}") from None


def _named_rows(sheet: Sheet, column: str) -> Iterator[tuple[Row, str]]:
    seen: dict[str, int] = {}
    for row in sheet.rows:
        if not (name := _text(sheet, row, column)):
            raise sheet.fault(row, column, "it is empty")
        if seen.setdefault(name, row.number) != row.number:
            raise sheet.fault(row, column, f"{quoted(name)} is also in row {seen[name]}")
        if row is sheet.rows[-1] and len(seen) > 1 and _TOTAL.fullmatch(name):
            raise sheet.fault(
                row, column, f"{quoted(name)} looks like a row of sums; delete it, or rename it"
            )
        yield row, name


def _job(sheet: Sheet, row: Row, job_id: str) -> JobRow:
    submit_s = sheet.number(row, "submit_s", 0, _MOST_S)
    if (devices := sheet.number(row, "devices", 0, _NODES * _DEVICES)) > 1 and not devices.is_integer():
        raise sheet.fault(row, "devices", f"{devices:g} must be a whole number, or a fraction below 1")
    return JobRow(
        job_id,
        submit_s,
        _text(sheet, row, "account") or DEFAULT_ACCOUNT,
        devices,
        sheet.number(row, "duration_s", 0, _MOST_S),
        sheet.number(row, "min_runtime_s", 0, _MOST_S),
        _whole(sheet, row, "priority", sheet.number(row, "priority", -1e9, 1e9, blank=0.0)),
        sheet.number(row, "cpus", 0, 1e9, blank=0.0),
        _memory_bytes(sheet, row) or 0,
        frozenset(filter(None, map(str.strip, _text(sheet, row, "device_model").lower().split("|")))),
        sheet.number(row, "defer_s", 0, _MOST_S, blank=0.0),
    )


def _node(sheet: Sheet, row: Row, name: str) -> NodeRow:
    devices = _whole(sheet, row, "devices", sheet.number(row, "devices", 0, _DEVICES))
    cpus = sheet.number(row, "cpus", 0, 1e9) if sheet.text(row, "cpus") else None
    return NodeRow(name, devices, cpus, _memory_bytes(sheet, row), _text(sheet, row, "device_model"))


def _text(sheet: Sheet, row: Row, column: str) -> str:
    if len(text := sheet.text(row, column)) > 255:
        raise sheet.fault(row, column, "it is over the limit of 255 characters")
    return text


def _whole(sheet: Sheet, row: Row, column: str, value: float) -> int:
    if not value.is_integer():
        raise sheet.fault(row, column, f"{value:g} must be a whole number")
    return int(value)


def _memory_bytes(sheet: Sheet, row: Row) -> int | None:
    if not (text := sheet.text(row, "memory_bytes")):
        return None
    if text[-1].isalpha():
        with contextlib.suppress(ValueError):  # then it is refused as a number
            return parse_size(text)
    return math.ceil(sheet.number(row, "memory_bytes", 0, 1e18))
