"""What each account was owed, and what it used."""

from collections.abc import Sequence

from msgspec import Struct
from rich.text import Text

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


class AccountUsage(Struct, frozen=True):
    account: str
    budget_devices: float
    allocated_hours: float
    unallocated_hours: float
    owed_hours: float
    owed_received_hours: float  # one account's excess makes up for no other's lack
    energy_kwh: float
    cost: float
    carbon_g: float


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
        if usage.owed_hours:
            row[_RECEIVED] = _bar(usage.owed_received_hours / usage.owed_hours) + f" {row[_RECEIVED]!s:>6}"
    return table(COLUMNS, rows)


def _bar(share: float) -> Text:
    filled = round(share * _BAR_CELLS)
    style = "green" if share >= 0.95 else "yellow" if share >= 0.8 else "red"
    return Text.assemble(plain("#" * filled, style), plain("." * (_BAR_CELLS - filled), "dim"))
