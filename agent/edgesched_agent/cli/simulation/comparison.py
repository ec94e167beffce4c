"""Several policies side by side, by figures that mean the same under each."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.text import Text

from edgesched_agent.cli.simulation.figures import Figures, Outcome
from edgesched_agent.cli.simulation.summary import (
    WAIT_LEGEND,
    Span,
    power_totals,
    spans,
    time_text,
    work_done,
)
from edgesched_agent.cli.table import Cell, Column, table
from edgesched_agent.cli.terminal import plain, prose

ALL = "(all)"
_Cells = dict[str, Span | str | None]


class Line(NamedTuple):
    title: str
    cells: list[str]  # one for each policy
    best: int | None  # the policy whose wait is the shortest


def comparison_lines(policies: Sequence[Figures]) -> list[Text]:
    columns = [Column("ACCOUNT", shrinks_to=12), Column("FIGURE")]
    columns += [Column(one.policy, right=True) for one in policies]
    lines: list[list[Cell]] = []
    for account, section in sections(policies):
        for title, cells, best in section:
            marked = (plain(f"* {cell}", "green") if n == best else cell for n, cell in enumerate(cells))
            lines.append([plain(account, "bold" if title == section[0].title else "dim"), title, *marked])
    return [*table(columns, lines), *prose(plain(legend(policies), "dim"))]


def sections(policies: Sequence[Figures]) -> Iterator[tuple[str, list[Line]]]:
    """All the jobs; and then each account's, if there are several."""
    yield ALL, _lines([_outcome(one.overall, one) | _totals(one) for one in policies])
    accounts = dict.fromkeys(account for one in policies for account in one.by_account)
    for account in accounts if len(accounts) > 1 else ():
        yield account, _lines([_outcome(one.by_account.get(account), one) for one in policies])


def legend(policies: Sequence[Figures]) -> str:
    done = {one.overall and work_done(one.overall) for one in policies}
    is_uneven = len(done) > 1 and any(any(power_totals(one).values()) for one in policies)
    caution = " The work done differs, and less work takes less energy, cost and carbon." * is_uneven
    return f"* marks the shortest. {WAIT_LEGEND}{caution}"


def _outcome(outcome: Outcome | None, figures: Figures) -> _Cells:
    if outcome is None:
        return {}
    return {
        **dict(zip(("Median wait", "P90 wait", "Longest wait"), spans(outcome.wait, figures), strict=True)),
        "Queued": spans(outcome.queued, figures)[0],
        "Finished": f"{outcome.completed:,} of {outcome.jobs:,}",
        "Never started": f"{outcome.never_started:,}",
        "Work done": work_done(outcome),
    }


def _totals(figures: Figures) -> _Cells:
    return {
        "Cut short": f"{figures.cut_short:,}",
        "Could never run": f"{figures.unplaceable:,}",
        "After the end": f"{figures.after_end:,}",
        "Started late": f"{figures.started_late:,}",
        "Simulated": time_text(figures.end_s),
        "Occupancy": None if figures.occupancy is None else f"{figures.occupancy:.1%}",
        "Preemptions": f"{figures.preemptions:,}",
        **power_totals(figures),
    }


def _lines(by_policy: list[_Cells]) -> list[Line]:
    """A line that has nothing to say of any policy is left out."""
    lines = []
    for title in dict.fromkeys(title for cells in by_policy for title in cells):
        cells = [own.get(title) for own in by_policy]
        if any(cell not in (None, "0") for cell in cells):
            texts = ["-" if cell is None else str(cell) for cell in cells]
            lines.append(Line(title, texts, _shortest(cells)))
    return lines


def _shortest(cells: list[Span | str | None]) -> int | None:
    """Only if it is sure to be, and shows as such."""
    if len(known := [cell for cell in cells if isinstance(cell, Span)]) < len(cells):
        return None
    best, *others = sorted(known)
    is_clear = all(best.most_s < other.least_s and str(best) != str(other) for other in others)
    return known.index(best) if is_clear else None
