"""Reads CSV files as spreadsheets save them. Errors are ValueErrors that name the row and column."""

import csv
import io
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from edgesched._spec.documents import read_text
from edgesched._text import quoted, suggestion

_SEPARATORS = "\t;,"  # a comma may also be part of a number, so it comes last
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)
_HEADER_WITHIN = 50  # rows
_NAMED = 5
_MOST_COLUMNS = 1000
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


class CsvTable:
    def __init__(self, name: str, likeness: Callable[[list[str]], int], limit_bytes: int, limit_rows: int):
        """The header is the first of the top rows whose names have the most `likeness` to one."""
        text, separators = read_text(name, limit_bytes), _SEPARATORS
        if "\0" in text:
            raise ValueError("it is not text; save the spreadsheet as CSV")
        if stated := _SEPARATOR_LINE.match(text):
            text, separators = text[stated.end() :], stated[1]
        tops = [(row, separator) for separator in separators for row in _top(text, separator)]
        if not tops:
            raise ValueError("it is empty")
        self.header, self._separator = max(
            tops, key=lambda top: (likeness([*map(plain_name, top[0].cells[:_MOST_COLUMNS])]), -top[0].number)
        )
        if len(self.header.cells) > _MOST_COLUMNS:
            raise ValueError(f"it is over the limit of {_MOST_COLUMNS:,} columns")
        self.retitle(self.header.cells)
        self.rows: list[Row] = []
        self._above: list[Row] = []
        self._chosen: Collection[str] = ()
        self._numeric: Collection[str] = ()
        for row in _rows(text, self._separator, strict=True):
            if row.number < self.header.number:
                self._above.append(row)
            if row.number <= self.header.number or row.cells == self.header.cells:
                continue
            if len(self.rows) == limit_rows:
                raise ValueError(f"it is over the limit of {limit_rows:,} rows")
            self.rows.append(row)

    @property
    def heading(self) -> str:
        """What stands above the header."""
        return " ".join(cell for row in self._above for cell in row.cells)[:2000]

    def retitle(self, titles: list[str], names: list[str] | None = None) -> None:
        """Messages show a column's title, and code asks for it by name."""
        self._titles, self.names = titles, names or [*map(plain_name, titles)]
        self._columns = {name: index for index, name in enumerate(self.names)}

    def title(self, column: str) -> str:
        return self._titles[self._columns[column]][:200]

    def choose(self, required: Collection[str], optional: Collection[str], numeric: Collection[str]) -> None:
        """Says which columns will be read."""
        for name in (*required, *optional):
            if self.names.count(name) > 1:
                raise ValueError(f"row {self.header.number}: the column {name} is given twice")
            if name in required and name not in self.names:
                others = [other for other in self.names if other not in (*required, *optional)]
                near = suggestion(name, others).partition("did you mean ")[2]
                hint = f"; is it {near}" if near else f"; it needs {', '.join(required)}"
                raise ValueError(f"row {self.header.number}: the header has no column {name}{hint}")
        self._chosen, self._numeric = {*required, *optional}, numeric
        for row in self._above:
            if all(re.match(r"\W?\d", self.text(row, name)) for name in required if name in numeric):
                raise ValueError(f"row {row.number} looks like data, but the header is below it")
        for row in self.rows:
            if any(row.cells[len(self.names) :]):
                raise ValueError(
                    f"row {row.number}, column {len(self.names) + 1}: the header has no such column;"
                    f" put quotes round a value that holds {self._separator!r}"
                )

    def unread(self) -> str:
        """Names every column that holds something and was not chosen; empty if there is none."""
        filled = {index for row in self.rows for index, cell in enumerate(row.cells) if cell}
        left = [self._titles[n] or n + 1 for n in sorted(filled) if self.names[n] not in self._chosen]
        return f"{some('column', left, 20)} {'are' if left[1:] else 'is'} not read" if left else ""

    def rewrite(self, column: str, change: Callable[[str], str]) -> None:
        for row in self.rows:
            if text := self.text(row, column):
                row.cells[self._columns[column]] = change(text)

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

    def column_fault(self, column: str, problem: str) -> ValueError:
        return ValueError(f"row {self.header.number}: the column {quoted(self.title(column))} {problem}")

    @cached_property
    def _decimal_mark(self) -> str | None:
        """The one that the file's unambiguous numbers have. With none, commas between cells imply a point."""
        texts = {self.text(row, column) for column in self._numeric for row in self.rows}
        readings = (_readings(text) for text in texts if not text.isdigit())
        marks = {mark for reading in readings if len(reading) == 1 for mark in reading}
        if not marks and self._separator == ",":
            return "."
        return marks.pop() if len(marks) == 1 else None


def some(noun: str, names: Sequence[object], most: int = _NAMED) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return f"the {noun}{'s' * (len(names) > 1)} {', '.join(map(quoted, names[:most]))}{more}"


def is_number(text: str) -> bool:
    return bool(_readings(text))


def plain_name(title: str) -> str:
    """`Submit (s)` becomes `submit_s`."""
    return re.sub(r"[\W_]+", "_", title[:200].lower()).strip("_")


def _readings(text: str) -> dict[str, float]:
    """Its value under each decimal mark that it could have."""
    text = text.replace("\u2212", "-")
    return {
        mark: float(re.sub(f"[^0-9eE+{mark}-]", "", text).replace(",", "."))
        for mark, pattern in _NUMBERS.items()
        if pattern.fullmatch(text)
    }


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
