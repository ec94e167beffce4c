"""What a replay comes to. Nothing here reads or prints."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from edgesched._policy import HOUR_S, Policy
from edgesched._records import DEFAULT_ACCOUNT
from edgesched._usage import AccountUsage
from edgesched_agent.cli.simulation.load import Load
from edgesched_coordinator.sharing.accounts import Accounts, Branch
from edgesched_coordinator.sharing.replay import JobRow, Replay, Stretch, is_debug
from edgesched_coordinator.sharing.tariffs import Tariffs

_UNLISTED = "(unlisted)"
_PERIODS = 240  # of a timeline
_LATE_S = 0.001


class Waits(Struct, frozen=True):
    """From submission to the first start, or to the end if there was none."""

    jobs: int
    p50_s: float
    p90_s: float
    max_s: float


class Figures(Struct, frozen=True, kw_only=True):
    end_s: float
    devices: int
    jobs: int
    finished: int
    never_started: int
    unplaceable: int
    cut_short: int  # debug work that had longer to run than the policy lets it
    preemptions: int
    deferrable: int
    started_late: int
    occupancy: float | None
    owed_received: float | None
    worst_account: float | None
    wait: Waits | None
    debug_wait: Waits | None
    wait_by_devices: dict[int, Waits]  # of jobs up to each power of two
    energy_kwh: float
    cost: float
    carbon_g: float
    accounts: list[AccountUsage]


class Timeline(NamedTuple):
    """Means over equal periods."""

    devices: dict[str, list[float]]  # by account at the top of the tree
    carbon_g_per_kwh: list[float]  # over all the devices; empty if the policy gives none
    carbon_g_per_hour: list[float]


class _Life(NamedTuple):
    row: JobRow
    stretches: list[Stretch]

    @property
    def is_finished(self) -> bool:
        return bool(self.stretches) and self.stretches[-1].finished

    def wait_s(self, end_s: float) -> float:
        return (self.stretches[0].start_s if self.stretches else end_s) - self.row.submit_s


def figures_of(rows: Sequence[JobRow], devices: int, played: Replay, tariffs: Tariffs) -> Figures:
    policy, end_s, lives = tariffs.policy, played.end_s, _lives(rows, played)
    tree = Accounts(policy, devices, 0.0)
    by_leaf, by_size = defaultdict(list), defaultdict(list)
    debug = [life for life in lives if is_debug(life.row, policy)]
    ordinary = [life for life in lives if not is_debug(life.row, policy)]
    deferrable = [life for life in lives if life.row.defer_s]
    for life in lives:
        by_leaf[tree.leaf(life.row.account)].append(life)
    for life in ordinary:
        by_size[1 << (max(1, math.ceil(life.row.devices)) - 1).bit_length()].append(life)
    own = {leaf: _usage(leaf, theirs, end_s, tariffs) for leaf, theirs in by_leaf.items()}
    total = _sum("", devices, list(own.values()))
    return Figures(
        end_s=end_s,
        devices=devices,
        jobs=len(lives) + len(played.unplaceable),
        finished=sum(life.is_finished for life in lives),
        never_started=sum(not life.stretches for life in lives),
        unplaceable=len(played.unplaceable),
        cut_short=sum(life.is_finished and life.row.duration_s > policy.debug_runtime_s for life in debug),
        preemptions=sum(not one.finished and one.end_s < end_s for one in played.stretches),
        deferrable=len(deferrable),
        started_late=sum(life.wait_s(end_s) > life.row.defer_s + _LATE_S for life in deferrable),
        occupancy=_ratio((total.allocated_hours + total.unallocated_hours) * HOUR_S, devices * end_s),
        owed_received=_ratio(total.owed_received_hours, total.owed_hours),
        worst_account=min(
            (one.owed_received_hours / one.owed_hours for one in own.values() if one.owed_hours), default=None
        ),
        wait=_waits(ordinary, end_s) if ordinary else None,
        debug_wait=_waits(debug, end_s) if debug else None,
        wait_by_devices={size: _waits(by_size[size], end_s) for size in sorted(by_size)},
        energy_kwh=total.energy_kwh,
        cost=total.cost,
        carbon_g=total.carbon_g,
        accounts=_rolled_up(tree, own, policy),
    )


def timeline_of(devices_by_node: dict[str, int], played: Replay, tariffs: Tariffs) -> Timeline:
    """The replay must have taken some time."""
    policy, period_s = tariffs.policy, played.end_s / _PERIODS
    by_account: dict[str, Load] = defaultdict(Load)
    # A tariff is slow to hash, as its forecasts are; so each kind has one node that stands for it.
    kinds = {tariffs.of(node): node for node in devices_by_node}
    kind_of = {node: kinds[tariffs.of(node)] for node in devices_by_node}
    by_kind = {kind: Load() for kind in kinds.values()}
    for one in played.stretches:
        top = one.row.account.partition("/")[0]
        load = by_account[top if top in policy.accounts else _name_of_root(policy)]
        for node, devices in one.nodes:
            load.add(one.start_s, one.end_s, devices)
            by_kind[kind_of[node]].add(one.start_s, one.end_s, devices)
    kwh, grams, emitted = 0.0, [0.0] * _PERIODS, [0.0] * _PERIODS
    for kind, load in by_kind.items():
        count = sum(devices for node, devices in devices_by_node.items() if kind_of[node] == kind)
        for index, busy in enumerate(load.means(played.end_s, _PERIODS)):
            bill = tariffs.bill(tariffs.of(kind), index * period_s, (index + 1) * period_s)
            kwh += count * bill.energy_kwh / _PERIODS
            grams[index] += count * bill.carbon_g
            emitted[index] += busy * bill.carbon_g * HOUR_S / period_s
    return Timeline(
        {name: by_account[name].means(played.end_s, _PERIODS) for name in sorted(by_account)},
        [amount / kwh for amount in grams] if any(grams) else [],
        emitted,
    )


def _lives(rows: Iterable[JobRow], played: Replay) -> list[_Life]:
    """Of the jobs that were submitted by the end, and could have run."""
    stretches = defaultdict(list)
    for one in played.stretches:
        stretches[one.row.id].append(one)
    unplaceable = {row.id for row in played.unplaceable}
    return [
        _Life(row, stretches[row.id])
        for row in rows
        if row.id not in unplaceable and (row.submit_s < played.end_s or row.id in stretches)
    ]


def _usage(leaf: Branch, lives: list[_Life], end_s: float, tariffs: Tariffs) -> AccountUsage:
    """It is owed, at each moment, the smaller of its budget and what its unfinished jobs ask for."""
    asked, hours, kwh, cost, carbon_g = Load(), [0.0, 0.0], 0.0, 0.0, 0.0
    for life in lives:
        asked.add(
            life.row.submit_s, life.stretches[-1].end_s if life.is_finished else end_s, life.row.devices
        )
        for one in life.stretches:
            for node, devices in one.nodes:
                hours[one.allocated] += devices * (one.end_s - one.start_s) / HOUR_S
                bill = tariffs.bill(tariffs.of(node), one.start_s, one.end_s)
                kwh += devices * bill.energy_kwh
                cost += devices * bill.cost
                carbon_g += devices * bill.carbon_g
    owed = asked.device_s(leaf.budget) / HOUR_S
    received = min(owed, sum(hours))
    return AccountUsage(
        leaf.name, leaf.budget, hours[True], hours[False], owed, received, kwh, cost, carbon_g
    )


def _rolled_up(tree: Accounts, own: dict[Branch, AccountUsage], policy: Policy) -> list[AccountUsage]:
    """Each account with all those within it; then the work that belongs to none."""
    parts = defaultdict(list)
    for leaf, usage in own.items():
        for branch in leaf.path[1:] or leaf.path:
            if branch is tree.branches[branch.name] or not branch.name:
                parts[branch.name].append(usage)
    names = sorted(policy.accounts, key=lambda name: name.split("/"))
    rest = [_sum(_name_of_root(policy), tree.leaf("").budget, parts[""])] if parts[""] else []
    return [_sum(name, tree.branches[name].budget, parts[name]) for name in names] + rest


def _name_of_root(policy: Policy) -> str:
    return _UNLISTED if policy.accounts else DEFAULT_ACCOUNT


def _sum(name: str, budget: float, parts: list[AccountUsage]) -> AccountUsage:
    amounts = AccountUsage.__struct_fields__[2:]
    return AccountUsage(name, budget, *(math.fsum(getattr(one, field) for one in parts) for field in amounts))


def _waits(lives: list[_Life], end_s: float) -> Waits:
    waits = sorted(life.wait_s(end_s) for life in lives)
    return Waits(len(waits), waits[len(waits) // 2], waits[int(0.9 * len(waits))], waits[-1])


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
