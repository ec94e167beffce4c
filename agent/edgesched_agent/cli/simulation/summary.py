"""The summary of a simulation. The terminal and the report show the same figures."""

import math
from typing import NamedTuple

from rich.text import Text

from edgesched_agent.cli.simulation.figures import Figures, Outcome, SimulatedUsage, Waits
from edgesched_agent.cli.table import Cell, Column, bar, table
from edgesched_agent.cli.terminal import plain, prose

WAIT_COLUMNS = (
    Column("ACCOUNT", shrinks_to=16),
    Column("JOBS", right=True, spare=2),
    Column("MEDIAN WAIT", right=True),
    Column("P90", right=True, spare=3),
    Column("LONGEST", right=True),
    Column("QUEUED", right=True, spare=1),
    Column("UNSTARTED", right=True),
    Column("WORK DONE", right=True),
)
WAIT_LEGEND = "A wait lasts until a job first starts. Queued is the median with the waits after preemptions."
BUDGET_COLUMNS = (
    Column("ACCOUNT", shrinks_to=16),
    Column("BUDGET", right=True),
    Column("ALLOCATED", right=True),
    Column("UNALLOCATED", right=True),
    Column("OWED", right=True, spare=1),
    Column("ASKED", right=True, spare=5),
    Column("SERVED", right=True),
    Column("ENERGY", right=True, spare=4),
    Column("COST", right=True, spare=2),
    Column("CARBON", right=True, spare=3),
)
BUDGET_LEGEND = (
    "Budgets are in devices, and hours are of one device. Jobs ask for devices until they finish, and"
    " served is the share of that time that they ran. Owed is at most the budget, so it does not"
    " compare policies."
)


class Span(NamedTuple):
    """A length of time that is known to lie between two."""

    least_s: float
    most_s: float

    def __str__(self) -> str:
        if self.least_s == math.inf:
            return "never"
        return "> " * (self.least_s < self.most_s) + time_text(self.least_s)


def summary_lines(figures: Figures) -> list[Text]:
    lines = [Text.assemble(plain(f"{title:<13}", "bold"), plain(text)) for title, text in overview(figures)]
    if figures.by_account:
        lines += [Text(), *table(WAIT_COLUMNS, wait_rows(figures)), *prose(plain(WAIT_LEGEND, "dim"))]
    if figures.accounts:
        rows: list[list[Cell]] = [[*budget_cells(usage)] for usage in figures.accounts]
        at = [column.title for column in BUDGET_COLUMNS].index("SERVED")
        for row, usage in zip(rows, figures.accounts, strict=True):
            if usage.asked_hours:
                row[at] = bar(_served(usage), "cyan") + f" {row[at]:>6}"
        lines += [Text(), *table(BUDGET_COLUMNS, rows), *prose(plain(BUDGET_LEGEND, "dim"))]
    return lines


def overview(figures: Figures) -> list[tuple[str, str]]:
    """Titles, and what to say under each. Those with nothing to say are left out."""
    started = figures.jobs - figures.unplaceable - figures.never_started
    counts = {
        "finished": figures.finished - figures.cut_short,
        "cut short at debug_runtime": figures.cut_short,
        "unfinished": started - figures.finished,
        "never started": figures.never_started,
        "could never run": figures.unplaceable,
    }
    outcome = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
    said = {
        "Policy": figures.policy or "none",
        "Simulated": f"{time_text(figures.end_s)} on {figures.devices:,} device"
        + "s" * (figures.devices != 1),
        "Jobs": (f"{figures.jobs:,}: {outcome}" if outcome else "none")
        + f"; {figures.after_end:,} more came after the end" * bool(figures.after_end),
        "Work done": figures.overall and work_done(figures.overall),
        "Occupancy": figures.occupancy is not None and f"{figures.occupancy:.1%}",
        "Preemptions": started and f"{figures.preemptions:,}, or {figures.preemptions / started:.2f} a job",
        "Wait": figures.wait and _waits(figures.wait, figures),
        "Debug wait": figures.debug_wait and _waits(figures.debug_wait, figures),
        "Deferrable": figures.deferrable
        and f"{figures.deferrable:,}, of which {figures.started_late:,} started late",
        **power_totals(figures),
    }
    return [(title, text) for title, text in said.items() if isinstance(text, str)]


def power_totals(of: Figures | SimulatedUsage) -> dict[str, str | None]:
    return {
        "Energy": f"{of.energy_kwh:,.1f} kWh" if of.energy_kwh else None,
        "Cost": f"{of.cost:,.2f}" if of.cost else None,
        "Carbon": f"{of.carbon_g / 1000:,.1f} kg" + " of CO2" * isinstance(of, Figures)
        if of.carbon_g
        else None,
    }


def wait_rows(figures: Figures) -> list[list[str | None]]:
    """For each account, a cell for each of `WAIT_COLUMNS`."""
    return [
        [
            account,
            f"{one.jobs:,}",
            *map(str, (*spans(one.wait, figures), spans(one.queued, figures)[0])),
            f"{one.never_started:,}" if figures.never_started else None,
            work_done(one),
        ]
        for account, one in figures.by_account.items()
    ]


def budget_cells(usage: SimulatedUsage) -> list[str | None]:
    """One for each of `BUDGET_COLUMNS`."""
    hours = (usage.allocated_hours, usage.unallocated_hours, usage.owed_hours, usage.asked_hours)
    return [
        usage.account,
        f"{usage.budget_devices:,.1f}",
        *(f"{amount:,.1f} h" for amount in hours),
        f"{_served(usage):.1%}" if usage.asked_hours else None,
        *power_totals(usage).values(),
    ]


def spans(waits: Waits, figures: Figures) -> list[Span]:
    """The median, the p90 and the longest."""
    return [
        Span(math.inf if figures.ran_out else seconds, math.inf)
        if key in waits.at_least
        else Span(seconds, seconds)
        for key, seconds in (("p50_s", waits.p50_s), ("p90_s", waits.p90_s), ("max_s", waits.max_s))
    ]


def work_done(outcome: Outcome) -> str | None:
    """Rounded down, so that 100% means all."""
    return None if outcome.work_done is None else f"{math.floor(outcome.work_done * 1000 + 1e-6) / 10:.1f}%"


def time_text(seconds: float) -> str:
    """Fine enough to tell two policies apart."""
    for unit, size, least in (("d", 86400, 10), ("h", 3600, 1), ("min", 60, 2)):
        if seconds >= least * size:
            return f"{seconds / size:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds:.0f} s"


def _served(usage: SimulatedUsage) -> float:
    """A gang holds whole nodes, which may be more than it asks for."""
    return min(1.0, (usage.allocated_hours + usage.unallocated_hours) / usage.asked_hours)


def _waits(waits: Waits, figures: Figures) -> str:
    return "median {}, p90 {}, longest {}".format(*spans(waits, figures))
