"""The tree of accounts: their budgets, what each has used, and whose turn it is."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from edgesched._spec.policy import HOUR_S, Account, Policy
from edgesched_coordinator.fairshare.engine.meter import Meter

# What an account holds counts as used for this much of a window more, so that a decision tells at once.
LOOK_AHEAD = 1 / 40
_MOST_ARREARS = 0.25  # of a window's budget, either way
DEBUG_SHARE = 0.1  # of an account's budget, that may jump the queue
_FRESH = 1 / 1000  # of a window: how long `usage` is cached, while nothing starts or ends
# Shares of a cap on hours, with the grace time counted. The gap keeps work from being stopped as it starts.
_CAP_STARTS, _CAP_STOPS = 0.98, 0.995
_CAP_RESUMES = 0.8  # once it has stopped work, which would otherwise go on in runs of minutes


class BudgetUsage(NamedTuple):
    """Shares of an account's budget."""

    charged: float
    received: float  # with the unallocated time


class Branch:
    """An account; or, as a leaf with its parent's name, the work of that account itself."""

    def __init__(self, name: str, rules: Account, parent: Branch | None, policy: Policy, now: float) -> None:
        window_s = policy.window_s
        self.name = name
        self.rules = rules
        self.path: tuple[Branch, ...] = (*parent.path, self) if parent else (self,)  # from the root
        self.children: list[Branch] = []
        self.budget = 0.0  # in devices
        self.window_budget = 0.0  # its mean over the window, which past use is set against
        self.charged = Meter(window_s, now)  # allocated work
        self.received = Meter(window_s, now)  # all work
        self.debug = Meter(window_s, now)
        self._window_s = window_s
        self._grace_s = min(policy.grace_s, window_s)
        self.capped = [
            one
            for one in self.path
            if one.rules.max_devices is not None or one.rules.max_device_hours is not None
        ]
        self.has_hit_cap = False  # on hours, and has not yet fallen back far enough to resume
        self._fresh_until = -math.inf
        self._usage = BudgetUsage(0.0, 0.0)
        self._behind, self._behind_at = 0.0, now
        self._turn_until = -math.inf
        self._turn: tuple[float, ...] = ()
        self._served = 0.0
        if parent:
            parent.children.append(self)

    def usage(self, now: float) -> BudgetUsage:
        if now >= self._fresh_until:
            self._fresh_until = self._step_at(now) + _FRESH * self._window_s
            self._usage = BudgetUsage(self._ratio(self.charged, now), self._ratio(self.received, now))
        return self._usage

    def is_within_budget(self, now: float) -> bool:
        return self.budget >= self.path[0].budget or self.usage(now).charged < 1

    def allocates(self, min_runtime_s: float, now: float) -> bool:
        """Whether work that starts now is charged and protected."""
        return min_runtime_s > 0 and self.is_within_budget(now)

    def turn(self, now: float) -> tuple[float, ...]:
        """The lowest is next: the furthest behind; if none is, at each level the one that has had least."""
        if now >= self._turn_until:
            own, levels = self.usage(now), [one.usage(now).received for one in self.path[1:]]
            self._served = own.received - self._arrears(self._step_at(now))
            self._turn = (min(1.0, self._served), own.received >= 1, own.charged >= 1, *levels)
            self._turn_until = min([one._fresh_until for one in self.path[1:] or self.path])
        return self._turn

    def served(self, now: float, more: float = 0.0) -> float:
        """The share of its budget that its turn goes by, if it held that many devices more."""
        self.turn(now)
        return self._served + (more * LOOK_AHEAD / (1 + LOOK_AHEAD) / self.budget if self.budget else 0.0)

    def is_behind(self, now: float) -> bool:
        return self.turn(now)[0] < 1

    def may_jump(self, devices: float, debug_runtime_s: float, now: float) -> bool:
        """Debug work has an allowance, so that a chain of it gains little."""
        ahead_s = min(debug_runtime_s, LOOK_AHEAD * self._window_s)
        wanted_s = self.debug.used_s(now) + (self.debug.devices + max(0.0, devices - 1)) * ahead_s
        return wanted_s < DEBUG_SHARE * self.budget * self._window_s

    def cap_reached(self, devices: float, now: float) -> Branch | None:
        """The account, this or one above, whose cap forbids that many devices more."""
        for branch in self.capped:
            if branch.excess(devices) > 0 or branch.is_out_of_hours(devices, now):
                return branch
        return None

    def excess(self, devices: float) -> float:
        """By how much that many devices more would pass its own cap on devices."""
        most = self.rules.max_devices
        return 0.0 if most is None else self.received.devices + devices - most - 1e-9

    def is_out_of_hours(self, devices: float, now: float) -> bool:
        hours, meter = self.rules.max_device_hours, self.received
        if hours is None or not devices:
            return False
        used_s, cap_s = meter.used_s(now), hours * HOUR_S
        self.has_hit_cap = self.has_hit_cap and used_s >= _CAP_RESUMES * cap_s
        return self.has_hit_cap or used_s + (meter.devices + devices) * self._grace_s >= _CAP_STARTS * cap_s

    def is_barred(self, devices: float) -> bool:
        """Whether a cap forbids that many devices, even if nothing else has run."""
        return devices > 0 and any(
            (most is not None and devices > most + 1e-9)
            or (hours is not None and devices * self._grace_s >= _CAP_STARTS * hours * HOUR_S)
            for most, hours in ((one.rules.max_devices, one.rules.max_device_hours) for one in self.capped)
        )

    def time_left_s(self, now: float) -> float:
        """Until its cap on hours may need its work to be told to stop."""
        hours, meter = self.rules.max_device_hours, self.received
        if hours is None or not meter.devices:
            return math.inf
        bound_s = meter.used_s(now) + meter.devices * self._grace_s
        return 0.0 if bound_s >= _CAP_STOPS * hours * HOUR_S else (hours * HOUR_S - bound_s) / meter.devices

    def count(self, devices: float, now: float, *, allocated: bool, jumped: bool) -> None:
        self._behind, self._behind_at = self._arrears(now), now
        for branch in self.path:
            branch.received.change(devices, now)
            if allocated:
                branch.charged.change(devices, now)
            if jumped:
                branch.debug.change(devices, now)
            branch._fresh_until = -math.inf
        self._forget_turns()

    def top_up(self, steps_s: Sequence[Sequence[float]], now: float) -> bool:
        """With what was received, charged and debug work. Returns whether any of it was news."""
        meters = (self.received, self.charged, self.debug)
        if news := [meter for meter, steps in zip(meters, steps_s, strict=True) if meter.top_up(steps, now)]:
            self._fresh_until = -math.inf
            self._forget_turns()
        return bool(news)

    def _forget_turns(self) -> None:
        """Of all that share a level with this one."""
        branches = [self.path[min(1, len(self.path) - 1)]]
        for branch in branches:
            branch._turn_until = -math.inf
            branches += branch.children

    def _step_at(self, now: float) -> float:
        """The same for every account, or the time between two readings could outweigh a little use."""
        return now - now % (_FRESH * self._window_s)

    def _arrears(self, now: float) -> float:
        """How far it has fallen behind its budget's pace, as a share of a window's budget.

        The window alone forgets, so each error would come back a window later, and never be made up for.
        """
        if self.budget <= 0:
            return 0.0
        gained = (1 - self.received.devices / self.budget) * (now - self._behind_at) / self._window_s
        return max(-_MOST_ARREARS, min(_MOST_ARREARS, self._behind + gained))

    def _ratio(self, meter: Meter, now: float) -> float:
        scale = self.budget / self.window_budget if self.budget and self.window_budget else 1.0
        used = (scale * meter.used_s(now) / self._window_s + meter.devices * LOOK_AHEAD) / (1 + LOOK_AHEAD)
        return used / self.budget if self.budget > 0 else 1e9 + used


class Accounts:
    def __init__(self, policy: Policy, devices: float, now: float) -> None:
        self.root = Branch("", Account(), None, policy, now)
        self.branches = {"": self.root}
        self._policy = policy
        for name, rules in sorted(policy.accounts.items()):
            parent = self.branches[name.rpartition("/")[0]]
            self.branches[name] = Branch(name, rules, parent, policy, now)
        self.leaves = {
            name: Branch(name, Account(), branch, policy, now) if branch.children else branch
            for name, branch in self.branches.items()
        }
        self.metered = [one for one in self.branches.values() if one.rules.max_device_hours is not None]
        self.capped = any(branch.capped for branch in self.branches.values())
        self.resize(devices)

    def resize(self, capacity: float, per_hour: float = 1.0) -> None:
        """An hour of a budget stands for `per_hour` hours of this capacity."""
        for branch, budget in self._divide(self.root, capacity, per_hour):
            branch.budget = branch.window_budget = budget

    def average(self, capacity: float, per_hour: float = 1.0) -> None:
        """After `resize`, for a mesh that has had another capacity, on average, over the window."""
        for branch, budget in self._divide(self.root, capacity, per_hour):
            branch.window_budget = budget

    def leaf(self, account: str) -> Branch:
        """An account that the policy does not list counts as the nearest one above it that it does."""
        while account not in self.leaves:
            account = account.rpartition("/")[0]
        return self.leaves[account]

    def _divide(self, branch: Branch, budget: float, per_hour: float) -> Iterator[tuple[Branch, float]]:
        branch._fresh_until = branch._turn_until = -math.inf
        yield branch, budget
        stated = {}
        for child in branch.children:
            if child.rules.share is not None:
                stated[child] = child.rules.share * budget
            elif child.rules.hours is not None:
                stated[child] = child.rules.hours * per_hour * HOUR_S / self._policy.window_s
        # Hours may add up to more than the mesh has at the moment.
        total = sum(stated.values())
        scale = min(1.0, budget / total) if total else 1.0
        left = budget - total if budget - total > 1e-9 else 0.0
        for child in branch.children:
            yield from self._divide(
                child,
                stated[child] * scale if child in stated else left / (len(branch.children) - len(stated)),
                per_hour,
            )


class Pools:
    """Devices and CPU cores are shared apart, in the same proportions. Caps are on devices."""

    def __init__(self, policy: Policy, now: float) -> None:
        uncapped = {name: Account(share=one.share, hours=one.hours) for name, one in policy.accounts.items()}
        self.devices = Accounts(policy, 0, now)
        self.cores = Accounts(replace(policy, accounts=uncapped), 0, now)

    def resize(self, devices: float, cores: float) -> None:
        self.devices.resize(devices)
        self.cores.resize(cores, cores / devices if devices else 1.0)

    def average(self, devices: float, cores: float) -> None:
        self.devices.average(devices)
        self.cores.average(cores, cores / devices if devices else 1.0)

    def leaf(self, account: str, *, on_cpu: bool) -> Branch:
        return (self.cores if on_cpu else self.devices).leaf(account)


def in_turn(leaves: Iterable[Branch], now: float) -> list[Branch]:
    return sorted(leaves, key=lambda leaf: leaf.turn(now))
