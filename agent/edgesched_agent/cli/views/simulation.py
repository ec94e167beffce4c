"""The summary of a simulation."""

from rich.text import Text

from edgesched._text import duration_text
from edgesched_agent.cli.simulation.figures import Figures, Waits
from edgesched_agent.cli.terminal import plain, prose
from edgesched_agent.cli.views.accounts import LEGEND, account_table


def summary_lines(figures: Figures) -> list[Text]:
    lines = [Text.assemble(plain(f"{title:<13}", "bold"), plain(fact)) for title, fact in facts(figures)]
    if figures.accounts:
        lines += [Text(), *account_table(figures.accounts), *prose(plain(LEGEND, "dim"))]
    return lines


def facts(figures: Figures) -> list[tuple[str, str]]:
    """Titles, and what to say under each. Those with nothing to say are left out."""
    started = figures.jobs - figures.unplaceable - figures.never_started
    fates = {
        "finished": figures.finished,
        "unfinished": started - figures.finished,
        "never started": figures.never_started,
        "could never run": figures.unplaceable,
    }
    outcome = ", ".join(f"{count:,} {fate}" for fate, count in fates.items() if count)
    said = {
        "Simulated": f"{duration_text(figures.end_s)} on {figures.devices:,} device"
        + "s" * (figures.devices != 1),
        "Jobs": f"{figures.jobs:,}: {outcome}" if outcome else "none",
        "Occupancy": figures.occupancy is not None and f"{figures.occupancy:.1%}",
        "Received": figures.owed_received is not None
        and f"{figures.owed_received:.1%} of hours owed; {figures.worst_account:.1%} for the worst served",
        "Preemptions": started and f"{figures.preemptions:,}, or {figures.preemptions / started:.2f} a job",
        "Wait": figures.wait and _waits(figures.wait),
        "Debug wait": figures.debug_wait and _waits(figures.debug_wait),
        "Cut short": figures.cut_short and f"{figures.cut_short:,} of the debug jobs, at debug_runtime",
        "Deferrable": figures.deferrable
        and f"{figures.deferrable:,}, of which {figures.started_late:,} started late",
        "Energy": figures.energy_kwh and f"{figures.energy_kwh:,.1f} kWh",
        "Cost": figures.cost and f"{figures.cost:,.2f}",
        "Carbon": figures.carbon_g and f"{figures.carbon_g / 1000:,.1f} kg of CO2",
    }
    return [(title, fact) for title, fact in said.items() if isinstance(fact, str)]


def _waits(waits: Waits) -> str:
    median, p90, longest = map(duration_text, (waits.p50_s, waits.p90_s, waits.max_s))
    return f"median {median}, p90 {p90}, longest {longest}"
