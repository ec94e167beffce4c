"""Lays out a table for the width at hand. Piped, it has one line to a row, so that grep and awk work."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from edgesched_agent.cli.terminal import plain, width

Cell = Text | str | None
_GAP = 2
_BAR_CELLS = 10
_LONG = 40  # a ref, or an id that the SDK drew, is shorter


class Column(NamedTuple):
    title: str
    right: bool = False
    shrinks_to: int | None = None  # None: never cut, as for an id that users copy
    spare: int = 0  # where room is short, the highest is left out first; 0 never is


def table(columns: Sequence[Column], rows: Sequence[Sequence[Cell]]) -> list[Text]:
    """The titles, then each row. A column that is None in every row is left out.

    A long cell that may not be cut moves no other row. On a terminal, its own row goes on in the next line.
    """
    cells = [[plain(column.title, "bold dim") for column in columns]]
    cells += [[_text(cell) for cell in row] for row in rows]
    widths = {
        index: max(row[index].cell_len for row in cells if column.shrinks_to or row[index].cell_len <= _LONG)
        for index, column in enumerate(columns)
        if any(row[index] is not None for row in rows)
    }
    if (room := width()) is not None:
        _fit(columns, widths, room)
    lines = []
    for row in cells:
        line, indent = Text(), 0
        for index, cell_width in widths.items():
            cell = row[index]
            if columns[index].shrinks_to:
                cell.truncate(cell_width, overflow="ellipsis")
            if cell.cell_len <= cell_width:
                cell.align("right" if columns[index].right else "left", cell_width)
            elif room is not None and line.plain.strip() and indent + cell.cell_len > room:
                lines.append(line)
                line = Text(" " * _GAP)
            line, indent = line + cell + " " * _GAP, indent + cell_width + _GAP
            if room is not None and cell.cell_len > cell_width:
                lines.append(line)
                line = Text(" " * indent)
        lines.append(line)
    for line in lines:
        line.rstrip()
    return [line for line in lines if line]


def bar(share: float, style: str) -> Text:
    """A cell that shows a share from 0 to 1."""
    filled = round(share * _BAR_CELLS)
    return Text.assemble(plain("#" * filled, style), plain("." * (_BAR_CELLS - filled), "dim"))


def _text(cell: Cell) -> Text:
    return plain("-", "dim") if cell is None else plain(cell) if isinstance(cell, str) else cell.copy()


def _fit(columns: Sequence[Column], widths: dict[int, int], room: int) -> None:
    def slack(index: int) -> int:
        return max(0, widths[index] - (columns[index].shrinks_to or widths[index]))

    def excess() -> int:
        return sum(widths.values()) + _GAP * (len(widths) - 1) - room

    for index in sorted(widths, key=lambda index: -columns[index].spare):
        if columns[index].spare and excess() > sum(map(slack, widths)):
            del widths[index]
    for index in sorted(widths, key=slack, reverse=True):
        widths[index] -= max(0, min(excess(), slack(index)))
    for index in sorted(widths, key=lambda index: -widths[index]):
        if not columns[index].shrinks_to:
            widths[index] = max(len(columns[index].title), widths[index] - max(0, excess()))
