"""Usage by account and period, as a table or as CSV."""

import csv
import io
import math
from collections.abc import Callable, Iterable
from decimal import Decimal

from rich.text import Text

from edgesched._protocol.usage import MeteredUsage, UsageView
from edgesched_agent.cli.periods import time_text
from edgesched_agent.cli.table import Cell, Column, bar, table
from edgesched_agent.cli.terminal import plain, prose

_COLUMNS = (
    Column("FROM"),
    Column("ACCOUNT", shrinks_to=16),
    Column("BUDGET", right=True, spare=4),
    Column("USED", spare=5),
    Column("ALLOCATED", right=True),
    Column("UNALLOCATED", right=True),
    Column("OWED", right=True, spare=2),
    Column("RECEIVED", right=True),
    Column("CORES", right=True, spare=1),
    Column("ENERGY", right=True, spare=7),
    Column("COST", right=True, spare=3),
    Column("CARBON", right=True, spare=6),
)
_LEGEND = (
    "Budgets are in accelerators. Times are of one accelerator, and under CORES of one CPU core."
    " Received is a share of the time owed. An account's row includes those within it."
)
_FIGURES = tuple(name for name in MeteredUsage.__struct_fields__[1:] if not name.endswith("_by_kind"))
_TIME_UNITS: dict[str, float] = {"h": 1, "min": 60, "s": 3600, "ms": 3_600_000}


def usage_lines(view: UsageView) -> list[Text]:
    periods = view.periods
    rows = [(period, usage) for period in periods for usage in period.accounts]
    if len(periods) == 1 and len(rows) > 1:
        rows.append((periods[0], periods[0].total))
    every = [usage for _, usage in rows]
    most_hours, most_core_hours = max(map(_hours, every)), max(one.core_hours for one in every)
    hours = _writer((max(_hours(one), one.owed_hours) for one in every), _TIME_UNITS)
    cores = _writer([most_core_hours], _TIME_UNITS)
    energy = _writer((one.energy_kwh for one in every), {"kWh": 1, "Wh": 1000})
    cost = _writer((one.cost for one in every), {"": 1}, places=2)
    carbon = _writer((one.carbon_g for one in every), {"kg": 0.001, "g": 1})
    has_budgets = any(one.budget_devices for one in every if one.account)

    def cells(start_s: float, usage: MeteredUsage) -> list[Cell]:
        share = _hours(usage) / most_hours if most_hours else usage.core_hours / (most_core_hours or 1)
        return [
            time_text(start_s) if len(periods) > 1 else None,
            usage.account or plain("(all)", "bold"),
            f"{usage.budget_devices:,.2f}" if has_budgets else None,
            bar(share, "cyan"),
            *map(hours, (usage.allocated_hours, usage.unallocated_hours, usage.owed_hours)),
            _received(usage),
            cores(usage.core_hours),
            energy(usage.energy_kwh),
            cost(usage.cost),
            carbon(usage.carbon_g),
        ]

    return [
        plain(f"From {time_text(periods[0].start_s)} to {time_text(periods[-1].end_s)}", "bold"),
        *table(_COLUMNS, [cells(period.start_s, usage) for period, usage in rows]),
        *prose(plain(_LEGEND, "dim")),
    ]


def usage_csv(view: UsageView) -> str:
    """An account starts with a letter or a digit, and figures are plain numbers, so no cell is a formula."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(("start", "end", "account", *_FIGURES))
    for period in view.periods:
        times = time_text(period.start_s), time_text(period.end_s)
        for usage in period.accounts:
            figures = (format(Decimal(f"{getattr(usage, name):.9g}"), "f") for name in _FIGURES)
            writer.writerow((*times, usage.account, *figures))
    return text.getvalue()


def _received(usage: MeteredUsage) -> Text | None:
    if not usage.owed_hours:
        return None
    share = usage.owed_received_hours / usage.owed_hours
    return bar(share, "green" if share >= 0.95 else "yellow" if share >= 0.8 else "red") + f" {share:>6.1%}"


def _hours(usage: MeteredUsage) -> float:
    return usage.allocated_hours + usage.unallocated_hours


def _writer(amounts: Iterable[float], units: dict[str, float], places: int = 1) -> Callable[[float], Cell]:
    """One unit for a column: the first that suits its largest amount. A column of zeros is left out."""
    if not (most := max(map(abs, amounts))):
        return lambda amount: None
    unit = next((unit for unit, scale in units.items() if most * scale >= 2), list(units)[-1])
    places = max(places, min(9, 1 - math.floor(math.log10(most * units[unit]))))
    return lambda amount: f"{amount * units[unit]:,.{places}f} {unit}".rstrip()
