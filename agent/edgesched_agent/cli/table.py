"""Lays out a table for the width at hand, one line to a row, so that grep and awk work on it too."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from edgesched_agent.cli.terminal import plain, width

Cell = Text | str | None
_GAP = 2


class Column(NamedTuple):
    title: str
    right: bool = False
    shrinks_to: int | None = None  # None: never cut, as for an id that users copy
    spare: int = 0  # where room is short, the highest is left out first; 0 never is


def table(columns: Sequence[Column], rows: Sequence[Sequence[Cell]]) -> list[Text]:
    """The titles, then each row. A column that is None in every row is left out."""
    cells = [[plain(column.title, "bold dim") for column in columns]]
    cells += [[_text(cell) for cell in row] for row in rows]
    widths = {
        index: max(row[index].cell_len for row in cells)
        for index in range(len(columns))
        if any(row[index] is not None for row in rows)
    }
    if (room := width()) is not None:
        _fit(columns, widths, room)
    lines = []
    for row in cells:
        for index, cell_width in widths.items():
            row[index].truncate(cell_width, overflow="ellipsis")
            row[index].align("right" if columns[index].right else "left", cell_width)
        lines.append(Text(" " * _GAP).join(row[index] for index in widths))
        lines[-1].rstrip()
    return lines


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
