"""Reads CSV files as spreadsheets save them. Errors are ValueErrors that name the row and column."""

import csv
import io
import math
import re
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from edgesched._text import quoted, suggestion
from edgesched_agent.cli.documents import read_text

_SEPARATORS = "\t;,"  # a comma may also be part of a number, so it comes last
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)
_HEADER_WITHIN = 50  # rows
_GAPS = " \xa0\u202f\u2009'\u2019"  # that only ever group digits
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}{_GAPS}][0-9]{{3}})+|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}})"
        rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}


class Row(NamedTuple):
    number: int  # as a spreadsheet shows it
    cells: list[str]


class Sheet:
    def __init__(self, name: str, likeness: Callable[[list[str]], int], limit_bytes: int, limit_rows: int):
        """The header is the first of the top rows whose names have the most `likeness` to one."""
        text, separators = read_text(name, limit_bytes), _SEPARATORS
        if "\0" in text:
            raise ValueError("it is not text; save the sheet as CSV")
        if stated := _SEPARATOR_LINE.match(text):
            text, separators = text[stated.end() :], stated[1]
        tops = [(row, separator) for separator in separators for row in _top(text, separator)]
        if not tops:
            raise ValueError("it is empty")
        self.header, self._separator = max(tops, key=lambda top: (likeness(_names(top[0])), -top[0].number))
        self.names = _names(self.header)
        self.rows: list[Row] = []
        self._columns: dict[str, int] = {}
        self._numeric: Collection[str] = ()
        for row in _rows(text, self._separator, strict=True):
            if row.number <= self.header.number or row.cells == self.header.cells:
                continue
            if len(self.rows) == limit_rows:
                raise ValueError(f"it is over the limit of {limit_rows:,} rows")
            self.rows.append(row)

    def choose(self, required: Collection[str], optional: Collection[str], numeric: Collection[str]) -> None:
        """Says which columns will be read."""
        for name in (*required, *optional):
            if self.names.count(name) > 1:
                raise ValueError(f"row {self.header.number}: the column {name} is given twice")
            if name in self.names:
                self._columns[name] = self.names.index(name)
            elif name in required:
                others = [other for other in self.names if other not in (*required, *optional)]
                near = suggestion(name, others).partition("did you mean ")[2]
                hint = f"; is it {near}" if near else f"; it needs {', '.join(required)}"
                raise ValueError(f"row {self.header.number}: the header has no column {name}{hint}")
        self._numeric = numeric
        for row in self.rows:
            if any(row.cells[len(self.names) :]):
                raise ValueError(
                    f"row {row.number}, column {len(self.names) + 1}: the header has no such column;"
                    f" put quotes round a value that holds {self._separator!r}"
                )

    def text(self, row: Row, column: str) -> str:
        index = self._columns.get(column)
        return "" if index is None or index >= len(row.cells) else row.cells[index]

    def number(self, row: Row, column: str, least: float, most: float, blank: float | None = None) -> float:
        """`blank` stands for an empty cell, where one is allowed."""
        if not (text := self.text(row, column)):
            if blank is None:
                raise self.fault(row, column, "it is empty")
            return blank
        if text.isascii() and text.isdigit():
            value = float(text)
        elif not (readings := _readings(text)):
            raise self.fault(row, column, f"{quoted(text)} is not a number")
        elif len(set(readings.values())) == 1:
            value = next(iter(readings.values()))
        elif self._decimal_mark:
            value = readings[self._decimal_mark]
        else:
            low, high = sorted(readings.values())
            problem = f"{quoted(text)} may be {low:g} or {high:g}; save the numbers without grouped digits"
            raise self.fault(row, column, f"{problem}, and with other than three decimals")
        if not least <= value <= most or not math.isfinite(value):
            raise self.fault(row, column, f"{quoted(text)} must be from {least:g} to {most:g}")
        return value

    def fault(self, row: Row, column: str, problem: str) -> ValueError:
        return ValueError(f"row {row.number}, column {column}: {problem}")

    @cached_property
    def _decimal_mark(self) -> str | None:
        """The one that the file's unambiguous numbers have. With none, commas between cells imply a point."""
        texts = {self.text(row, column) for column in self._numeric for row in self.rows}
        readings = (_readings(text) for text in texts if not text.isdigit())
        marks = {mark for reading in readings if len(reading) == 1 for mark in reading}
        if not marks and self._separator == ",":
            return "."
        return marks.pop() if len(marks) == 1 else None


def _readings(text: str) -> dict[str, float]:
    """Its value under each decimal mark that it could have."""
    text = text.replace("\u2212", "-")
    return {
        mark: float(re.sub(f"[^0-9eE+{mark}-]", "", text).replace(",", "."))
        for mark, pattern in _NUMBERS.items()
        if pattern.fullmatch(text)
    }


def _names(header: Row) -> list[str]:
    """`Submit (s)` becomes `submit_s`."""
    return [re.sub(r"[\W_]+", "_", cell[:200].lower()).strip("_") for cell in header.cells]


def _top(text: str, separator: str) -> Iterator[Row]:
    return islice(_rows(text[: csv.field_size_limit()], separator, strict=False), _HEADER_WITHIN)


def _rows(text: str, separator: str, *, strict: bool) -> Iterator[Row]:
    """Those that are not blank. When `strict`, an open quote is refused: it would swallow the rows below."""
    number = 0
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        for number, cells in enumerate(reader, start=1):
            if any(cells := [cell.strip() for cell in cells]):
                yield Row(number, cells)
    except csv.Error as error:
        raise ValueError(f"row {number + 1}: malformed CSV ({error}); check its quotes") from None
