"""What each account was owed, and what it used."""

from collections.abc import Sequence

from rich.text import Text

from edgesched._usage import AccountUsage
from edgesched_agent.cli.table import Cell, Column, table
from edgesched_agent.cli.terminal import plain

COLUMNS = (
    Column("ACCOUNT", shrinks_to=16),
    Column("BUDGET", right=True),
    Column("ALLOCATED", right=True),
    Column("UNALLOCATED", right=True),
    Column("OWED", right=True, spare=1),
    Column("RECEIVED", right=True),
    Column("ENERGY", right=True, spare=4),
    Column("COST", right=True, spare=2),
    Column("CARBON", right=True, spare=3),
)
LEGEND = "Budgets are in devices, and hours are of one device. Received is a share of the hours owed."
_RECEIVED = [column.title for column in COLUMNS].index("RECEIVED")
_BAR_CELLS = 10


def account_cells(usage: AccountUsage) -> list[str | None]:
    """One for each of `COLUMNS`."""
    return [
        usage.account,
        f"{usage.budget_devices:,.1f}",
        *(f"{hours:,.1f} h" for hours in (usage.allocated_hours, usage.unallocated_hours, usage.owed_hours)),
        f"{usage.owed_received_hours / usage.owed_hours:.1%}" if usage.owed_hours else None,
        f"{usage.energy_kwh:,.1f} kWh" if usage.energy_kwh else None,
        f"{usage.cost:,.2f}" if usage.cost else None,
        f"{usage.carbon_g / 1000:,.1f} kg" if usage.carbon_g else None,
    ]


def account_table(accounts: Sequence[AccountUsage]) -> list[Text]:
    rows: list[list[Cell]] = [[*account_cells(usage)] for usage in accounts]
    for row, usage in zip(rows, accounts, strict=True):
        row[_RECEIVED] = received_cell(usage)
    return table(COLUMNS, rows)


def received_cell(usage: AccountUsage) -> Text | None:
    if not usage.owed_hours:
        return None
    share = usage.owed_received_hours / usage.owed_hours
    return bar(share, "green" if share >= 0.95 else "yellow" if share >= 0.8 else "red") + f" {share:>6.1%}"


def bar(share: float, style: str) -> Text:
    filled = round(share * _BAR_CELLS)
    return Text.assemble(plain("#" * filled, style), plain("." * (_BAR_CELLS - filled), "dim"))
