"""Adds usage records up by period and account."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from edgesched._errors import TaskError
from edgesched._protocol.records import DEFAULT_ACCOUNT
from edgesched._protocol.usage import MeteredUsage, PeriodUsage
from edgesched._spec.policy import DAY_S, HOUR_S
from edgesched_coordinator.usage.records import OWED, Dated, Line, read_slices

MOST_ROWS = 40_000
UNLISTED = "(unlisted)"
_EARLIEST_S = 1_704_067_200.0  # 2024: a clock that says less has not been set


@dataclass(slots=True)
class _Tally:
    amounts: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    hours: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by kind
    core_hours: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def count(self, line: Line, part: float) -> None:
        hours, amounts = part * line.seconds / HOUR_S, self.amounts
        if line.kind == OWED:
            amounts["owed"] += hours
            return
        amounts["energy"] += part * line.energy_kwh
        amounts["cost"] += part * line.cost
        amounts["carbon"] += part * line.carbon_g
        if line.on_cpu:
            self.core_hours[line.kind] += hours
        else:
            self.hours[line.kind] += hours
            amounts["allocated" if line.allocated else "unallocated"] += hours
            amounts["debug"] += hours * line.jumped

    def include(self, other: "_Tally") -> None:
        pairs = (
            (self.amounts, other.amounts),
            (self.hours, other.hours),
            (self.core_hours, other.core_hours),
        )
        for own, theirs in pairs:
            for key, amount in theirs.items():
                own[key] += amount

    def usage(self, account: str, budget_devices: float) -> MeteredUsage:
        keys = ("allocated", "unallocated", "owed", "owed_received", "energy", "cost", "carbon", "debug")
        allocated, unallocated, owed, received, energy, cost, carbon, debug = (self.amounts[k] for k in keys)
        return MeteredUsage(
            *(account, budget_devices, allocated, unallocated, owed, received, energy, cost, carbon, debug),
            core_hours=sum(self.core_hours.values(), 0.0),
            hours_by_kind=dict(self.hours),
            core_hours_by_kind=dict(self.core_hours),
        )


def statement(
    records: Iterable[Dated],
    edges_s: Sequence[float],
    budgets: Mapping[str, float],
    is_shown: Callable[[str], bool],
    to_wall_s: float,
    *,
    by_age: bool,
) -> list[PeriodUsage]:
    """The periods lie between the edges. `to_wall_s` turns the records' `began_at` into such times.

    Unless `by_age`, a record is placed by its writer's date, where that is credible.
    """
    tallies: list[defaultdict[str, _Tally]] = [defaultdict(_Tally) for _ in edges_s[1:]]
    for began_at, record in records:
        began_s = began_at + to_wall_s
        # An age may be too small but never too great, so a much later date is that of a wrong clock.
        if not by_age and record.wall_s >= _EARLIEST_S and not _EARLIEST_S <= began_s < record.wall_s - DAY_S:
            began_s = record.wall_s
        if began_s < edges_s[-1] and began_s + record.length_s > edges_s[0]:
            for one in read_slices(record.slices):
                for period, part in _parts(began_s + one.start_s, one.end_s - one.start_s, edges_s):
                    for line in one.lines:
                        tallies[period][line.account].count(line, part)
    periods, rows = [], 0
    for (start_s, end_s), own in zip(pairwise(edges_s), tallies, strict=True):
        _settle(own, budgets)
        total, accounts = _rolled_up(own, budgets, is_shown, with_idle=len(tallies) == 1)
        periods.append(PeriodUsage(start_s, end_s, total, accounts))
        if (rows := rows + len(accounts)) > MOST_ROWS:
            problem = f"that is over {MOST_ROWS:,} rows; ask for fewer periods, or for one account"
            raise TaskError("too_large", problem)
    return periods


def _parts(start_s: float, length_s: float, edges_s: Sequence[float]) -> Iterator[tuple[int, float]]:
    for period in range(max(0, bisect_right(edges_s, start_s) - 1), len(edges_s) - 1):
        inside_s = min(length_s, edges_s[period + 1] - start_s) - max(0.0, edges_s[period] - start_s)
        if inside_s <= 0:
            return
        yield period, inside_s / length_s


def _settle(own: defaultdict[str, _Tally], listed: Collection[str]) -> None:
    """Sets what each account received against what it was owed, its own work and that of unlisted ones."""
    creditors = {"", *listed, *(name for name, tally in own.items() if tally.amounts["owed"])}
    received: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for name, tally in own.items():
        if hours := sum(tally.hours.values()):
            received[next(one for one in _lineage(name) if one in creditors)][name] = hours
    for name, tally in own.items():
        tally.amounts["owed_received"] = min(tally.amounts["owed"], sum(received[name].values()))
    # The root has no row. What it was owed goes to those whose work it stands for, by their hours.
    if root := own.pop("", None):
        takers = received[""] or {UNLISTED if any(listed) else DEFAULT_ACCOUNT: 1.0}
        all_hours = sum(takers.values())
        for name, hours in takers.items():
            for key in ("owed", "owed_received"):
                own[name].amounts[key] += root.amounts[key] * hours / all_hours


def _rolled_up(
    own: Mapping[str, _Tally],
    budgets: Mapping[str, float],
    is_shown: Callable[[str], bool],
    *,
    with_idle: bool,
) -> tuple[MeteredUsage, list[MeteredUsage]]:
    sums = defaultdict(_Tally, {name: _Tally() for name in budgets if with_idle and name and is_shown(name)})
    for name in filter(is_shown, own):
        for above in _lineage(name):
            if not above or is_shown(above):
                sums[above].include(own[name])
    total = sums.pop("", _Tally())
    names = sorted(sums, key=lambda name: name.split("/"))
    tops = (budgets.get(name, 0.0) for name in names if name.rpartition("/")[0] not in sums)
    return (
        total.usage("", budgets.get("", 0.0) if is_shown("") else sum(tops, 0.0)),
        [sums[name].usage(name, budgets.get(name, 0.0)) for name in names],
    )


def _lineage(account: str) -> Iterator[str]:
    """The account, each one above it, and the root."""
    while account:
        yield account
        account = account.rpartition("/")[0]
    yield ""
