import pytest

from edgesched_agent.cli import terminal
from edgesched_agent.cli.table import Column, table

COLUMNS = (Column("ID"), Column("NAME", spare=1), Column("DEVICE"), Column("NOTE", shrinks_to=8))
LONG, GANG = "x" * 118, ",".join(f"rack-{n}/gpu0" for n in range(4))
ROWS = [("short", "one", "a/gpu0", "first"), (LONG, "two", "b/gpu0", "second"), ("g", "three", GANG, "third")]


def test_on_a_terminal_a_long_cell_stays_whole_and_moves_no_column(monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setattr(terminal.stdout, "_width", 80)
    assert [line.plain for line in table(COLUMNS, ROWS)] == [
        "ID     NAME   DEVICE  NOTE",
        "short  one    a/gpu0  first",
        LONG,
        "       two    b/gpu0  second",
        f"g      three  {GANG}",
        "                      third",
    ]


@pytest.mark.parametrize("columns", [40, 60, 80])
def test_many_wide_cells_still_fit(monkeypatch, columns):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setattr(terminal.stdout, "_width", columns)
    lines = [line.plain for line in table(COLUMNS, [("i" * 38, "one", "d" * 36, "n" * 200)])]
    assert max(map(len, lines)) <= columns and {"i" * 38, "d" * 36} < set(" ".join(lines).split())


def test_piped_a_row_is_one_line_and_a_long_cell_pads_no_other():
    lines = [line.plain for line in table(COLUMNS, ROWS)]
    assert [tuple(line.split()) for line in lines[1:]] == ROWS
    assert lines[1] == "short  one    a/gpu0  first"
