"""What a replay comes to. Nothing here reads or prints."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct

from edgesched._protocol.records import DEFAULT_ACCOUNT
from edgesched._protocol.usage import AccountUsage
from edgesched._spec.policy import HOUR_S, Policy
from edgesched_agent.cli.simulation.load import Load
from edgesched_coordinator.fairshare.engine.accounts import Accounts, Branch
from edgesched_coordinator.fairshare.engine.replay import JobRow, Replay, Stretch, is_debug
from edgesched_coordinator.state.tariffs import Bill, Tariffs

_UNLISTED = "(unlisted)"
_PERIODS = 240  # of a timeline
_LATE_S = 0.001


class Waits(Struct, frozen=True):
    """That of a job that still waits at the end counts up to the end, so a figure may be a lower bound."""

    jobs: int
    p50_s: float
    p90_s: float
    max_s: float
    at_least: tuple[str, ...] = ()  # the figures that are


class Outcome(Struct, frozen=True, kw_only=True):
    """What became of some jobs. No rule of a policy enters into these, so they compare one with another."""

    jobs: int
    completed: int  # finished, and not cut short
    never_started: int
    work_done: float | None  # a share of the device time that they need
    wait: Waits  # to the first start
    queued: Waits  # with the waits after preemptions


class SimulatedUsage(AccountUsage, frozen=True):
    asked_hours: float  # by its unfinished jobs, whether they ran or waited


class Figures(Struct, frozen=True, kw_only=True):
    policy: str
    end_s: float
    ran_out: bool  # of jobs that could start, so those that wait would do so for ever
    devices: int
    jobs: int
    after_end: int  # were submitted later, and count in no other figure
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
    accounts: list[SimulatedUsage]  # those of the policy
    overall: Outcome | None
    by_account: dict[str, Outcome]  # those of the jobs, each with those within it


class Timeline(NamedTuple):
    """Means over equal periods."""

    devices: dict[str, list[float]]  # by account at the top of the tree
    carbon_g_per_kwh: list[float]  # over all the devices; empty if the policy gives none
    carbon_g_per_hour: list[float]


class _Wait(NamedTuple):
    seconds: float
    is_over: bool


class _JobHistory(NamedTuple):
    row: JobRow
    stretches: list[Stretch]
    end_s: float  # of the simulation, or its submission if that is later
    is_cut_short: bool

    @property
    def is_finished(self) -> bool:
        return bool(self.stretches) and self.stretches[-1].finished

    @property
    def ran_s(self) -> float:
        return sum(one.end_s - one.start_s for one in self.stretches)

    @property
    def left_at(self) -> float:
        return self.stretches[-1].end_s if self.is_finished else self.end_s

    @property
    def wait(self) -> _Wait:
        until_s = self.stretches[0].start_s if self.stretches else self.end_s
        return _Wait(until_s - self.row.submit_s, is_over=bool(self.stretches))

    @property
    def queued(self) -> _Wait:
        return _Wait(max(0.0, round(self.left_at - self.row.submit_s - self.ran_s, 6)), self.is_finished)


def figures_of(
    rows: Sequence[JobRow],
    devices: int,
    replayed: Replay,
    tariffs: Tariffs,
    name: str = "",
    ran_out: bool = False,
) -> Figures:
    policy, end_s = tariffs.policy, replayed.end_s
    histories = _histories(rows, replayed, policy, ran_out)
    tree = Accounts(policy, devices, 0.0)
    by_leaf, by_size, by_account = defaultdict(list), defaultdict(list), defaultdict(list)
    debug = [job for job in histories if is_debug(job.row, policy)]
    ordinary = [job for job in histories if not is_debug(job.row, policy)]
    deferrable = [job for job in histories if job.row.defer_s]
    for job in histories:
        by_leaf[tree.leaf(job.row.account)].append(job)
        for account in accumulate(job.row.account.split("/"), "{}/{}".format):
            by_account[account].append(job)
    for job in ordinary:
        by_size[1 << (max(1, math.ceil(job.row.devices)) - 1).bit_length()].append(job)
    own = {leaf: _usage(leaf, theirs, tariffs) for leaf, theirs in by_leaf.items()}
    total = _sum("", devices, list(own.values()))

    def waits(some: list[_JobHistory]) -> Waits:
        """These are always numbers: a wait that would never end counts as the longest."""
        own = [job.wait for job in some]
        return _waits(own, max(one.seconds for one in own) if ran_out else None)

    return Figures(
        policy=name,
        end_s=end_s,
        ran_out=ran_out,
        devices=devices,
        jobs=len(histories) + len(replayed.unplaceable),
        after_end=len(rows) - len(histories) - len(replayed.unplaceable),
        finished=sum(job.is_finished for job in histories),
        never_started=sum(not job.stretches for job in histories),
        unplaceable=len(replayed.unplaceable),
        cut_short=sum(job.is_cut_short for job in debug),
        preemptions=sum(not one.finished and one.end_s < end_s for one in replayed.stretches),
        deferrable=len(deferrable),
        started_late=sum(
            job.wait.seconds > job.row.defer_s + _LATE_S or (ran_out and not job.stretches)
            for job in deferrable
        ),
        occupancy=_ratio((total.allocated_hours + total.unallocated_hours) * HOUR_S, devices * end_s),
        owed_received=_ratio(total.owed_received_hours, total.owed_hours),
        worst_account=min(
            (one.owed_received_hours / one.owed_hours for one in own.values() if one.owed_hours), default=None
        ),
        wait=waits(ordinary) if ordinary else None,
        debug_wait=waits(debug) if debug else None,
        wait_by_devices={size: waits(by_size[size]) for size in sorted(by_size)},
        energy_kwh=total.energy_kwh,
        cost=total.cost,
        carbon_g=total.carbon_g,
        accounts=_rolled_up(tree, own, policy),
        overall=_outcome(histories, ran_out) if histories else None,
        by_account={one: _outcome(by_account[one], ran_out) for one in sorted(by_account, key=_path)},
    )


def timeline_of(
    devices_by_node: dict[str, int], replayed: Replay, tariffs: Tariffs, end_s: float
) -> Timeline:
    """Up to `end_s`, which is above 0."""
    period_s = end_s / _PERIODS
    by_account: dict[str, Load] = defaultdict(Load)
    by_tariff = {tariffs.of(node): Load() for node in devices_by_node}
    for one in replayed.stretches:
        load = by_account[one.row.account.partition("/")[0]]
        for node, devices in one.nodes:
            load.add(one.start_s, one.end_s, devices)
            by_tariff[tariffs.of(node)].add(one.start_s, one.end_s, devices)
    kwh, grams, emitted = 0.0, [0.0] * _PERIODS, [0.0] * _PERIODS
    for tariff, load in by_tariff.items():
        count = sum(devices for node, devices in devices_by_node.items() if tariffs.of(node) == tariff)
        for index, busy in enumerate(load.means(end_s, _PERIODS)):
            bill = tariffs.bill(tariff, index * period_s, (index + 1) * period_s)
            kwh += count * bill.energy_kwh / _PERIODS
            grams[index] += count * bill.carbon_g
            emitted[index] += busy * bill.carbon_g * HOUR_S / period_s
    return Timeline(
        {name: by_account[name].means(end_s, _PERIODS) for name in sorted(by_account)},
        [amount / kwh for amount in grams] if any(grams) else [],
        emitted,
    )


def _histories(rows: Iterable[JobRow], replayed: Replay, policy: Policy, ran_out: bool) -> list[_JobHistory]:
    """Of the jobs that were submitted by the end, and could have run."""
    stretches = defaultdict(list)
    for one in replayed.stretches:
        stretches[one.row.id].append(one)
    unplaceable = {row.id for row in replayed.unplaceable}
    histories = []
    for row in rows:
        if row.id not in unplaceable and (ran_out or row.submit_s < replayed.end_s or row.id in stretches):
            own = stretches[row.id]
            is_too_long = is_debug(row, policy) and row.duration_s > policy.debug_runtime_s
            is_cut_short = is_too_long and any(one.finished for one in own)
            histories.append(_JobHistory(row, own, max(replayed.end_s, row.submit_s), is_cut_short))
    return histories


def _outcome(histories: list[_JobHistory], ran_out: bool) -> Outcome:
    endless_s = math.inf if ran_out else None
    return Outcome(
        jobs=len(histories),
        completed=sum(job.is_finished and not job.is_cut_short for job in histories),
        never_started=sum(not job.stretches for job in histories),
        work_done=_ratio(
            math.fsum(job.row.devices * min(job.ran_s, job.row.duration_s) for job in histories),
            math.fsum(job.row.devices * job.row.duration_s for job in histories),
        ),
        wait=_waits([job.wait for job in histories], endless_s),
        queued=_waits([job.queued for job in histories], endless_s),
    )


def _usage(leaf: Branch, histories: list[_JobHistory], tariffs: Tariffs) -> SimulatedUsage:
    """It is owed, at each moment, the smaller of its budget and what its unfinished jobs ask for."""
    asked, hours, bill = Load(), [0.0, 0.0], Bill(0.0, 0.0, 0.0)
    for job in histories:
        asked.add(job.row.submit_s, job.left_at, job.row.devices)
        for one in job.stretches:
            for node, devices in one.nodes:
                hours[one.allocated] += devices * (one.end_s - one.start_s) / HOUR_S
                each = tariffs.bill(tariffs.of(node), one.start_s, one.end_s)
                bill = Bill(*(total + devices * part for total, part in zip(bill, each, strict=True)))
    owed, asked_hours = (asked.device_s(most) / HOUR_S for most in (leaf.budget, math.inf))
    got = min(owed, sum(hours))
    return SimulatedUsage(leaf.name, leaf.budget, hours[True], hours[False], owed, got, *bill, asked_hours)


def _rolled_up(tree: Accounts, own: dict[Branch, SimulatedUsage], policy: Policy) -> list[SimulatedUsage]:
    """Each account with all those within it; then the work that belongs to none."""
    parts = defaultdict(list)
    for leaf, usage in own.items():
        for branch in leaf.path[1:] or leaf.path:
            if branch is tree.branches[branch.name] or not branch.name:
                parts[branch.name].append(usage)
    names = sorted(policy.accounts, key=_path)
    root = _UNLISTED if policy.accounts else DEFAULT_ACCOUNT
    rest = [_sum(root, tree.leaf("").budget, parts[""])] if parts[""] else []
    return [_sum(name, tree.branches[name].budget, parts[name]) for name in names] + rest


def _path(account: str) -> list[str]:
    return account.split("/")


def _sum(name: str, budget: float, parts: list[SimulatedUsage]) -> SimulatedUsage:
    amounts = SimulatedUsage.__struct_fields__[2:]
    return SimulatedUsage(name, budget, *(math.fsum(getattr(one, key) for one in parts) for key in amounts))


def _waits(waits: list[_Wait], endless_s: float | None) -> Waits:
    """`endless_s` stands for those that are not over, if they never would be."""
    least = sorted(one.seconds if one.is_over or endless_s is None else endless_s for one in waits)
    most = sorted(one.seconds if one.is_over else math.inf for one in waits)
    ranks = {"p50_s": len(waits) // 2, "p90_s": int(0.9 * len(waits)), "max_s": -1}
    at_least = tuple(key for key, rank in ranks.items() if least[rank] < most[rank])
    return Waits(len(waits), **{key: least[rank] for key, rank in ranks.items()}, at_least=at_least)


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
