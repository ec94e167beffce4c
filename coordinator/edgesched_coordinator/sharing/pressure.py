"""When an account may stop others' work, or have hosts cleared, for a job that finds no room."""

from bisect import bisect_right

from edgesched._policy import Policy
from edgesched_coordinator.sharing.accounts import Branch
from edgesched_coordinator.sharing.clearing import Clearing, is_open_to
from edgesched_coordinator.sharing.jobs import Job, Run
from edgesched_coordinator.sharing.seating import Seating
from edgesched_coordinator.sharing.sizes import Sizes

# Standings, as shares of a budget.
NEEDY = 0.92  # an account that has received less may stop others' work
_STARVED = 0.8  # then any of its jobs may, even an unallocated one, that of accounts past their budgets
_AHEAD = 0.12  # of an account that is this much further on
_LACK = 0.02  # of all devices: an account that lacks this much may stop long runs of those past their budgets

_BEGUN_S = 1.0  # starting a process takes a good part of this

# Shares of the window.
REVIEW = 1 / 1000  # between searches for victims, for one job
_LONG = 1 / 5  # a shorter run is left to end, unless it keeps an account starved
_PATIENCE = 1 / 7  # that an account's next job waits before hosts are cleared for it


class Pressure:
    def __init__(self, policy: Policy, seating: Seating, clearing: Clearing, sizes: Sizes) -> None:
        self._policy = policy
        self._seating = seating
        self._clearing = clearing
        self._sizes = sizes
        self._next: dict[Branch, tuple[tuple[list[Job], bool], Job]] = {}  # see `_next_of`
        self._ranked: tuple[list[Run], list[Run], list[float]] = ([], [], [])  # see `_ahead_of`

    def press(self, branch: Branch, now: float, *, first: bool, again: bool) -> bool:
        """Makes room for an account's next job: at once by preemption, or else by a reservation."""
        job = self._next_of(branch, now)
        leader, since = self._seating.leading.get(branch, (None, now))
        if leader is job and not again:
            return False
        since = since if leader is job else now
        self._seating.leading[branch] = (job, since)
        if not branch.is_within_budget(now):
            return False
        sizes, standing = self._sizes, branch.standing(now).received
        needy = standing < NEEDY and bool(self._policy.accounts)
        lagging = sizes.is_large(job) and sizes.do_large_lag

        if job.min_runtime_s and (needy or lagging or leader is not job):
            runs = self._seating.exposed(now)
            # One that started while this job waited had its turn first, and would only get it again.
            yielding = [run for run in runs if not run.allocated and run.chosen_at <= job.arrived_at]
            if needy or lagging:
                above = min(standing, NEEDY) if lagging else standing + _AHEAD
                may_stop_large = needy and (sizes.is_large(job) or now > since)
                yielding += [
                    run for run in self._ahead_of(above, now) if may_stop_large or not sizes.is_large(run.job)
                ]
            if yielding and self._evict_for(job, branch, yielding, now):
                return True
        patient = now - since < _PATIENCE * self._policy.window_s and bool(self._policy.accounts)
        urgent = job.shape.size > 1 and (needy or lagging) if job.min_runtime_s else False
        return (urgent or (not patient and (first or job.min_runtime_s > 0))) and self._seating.reserve(
            job, branch, now
        )

    def catch_up(self, branch: Branch, now: float) -> bool:
        """An account that asks for less than its budget has no backlog with which to make up for a wait."""
        if not self._policy.accounts:
            return False
        root, standing = branch.path[0], branch.standing(now).received
        even = max(1.0, root.standing(now).received)  # devices that change hands count twice for a moment
        if standing >= _STARVED and branch.budget * (1 - standing / even) <= _LACK * root.budget:
            return False
        # Never one that has just begun, or two accounts could take turns for ever.
        settled_at = now - max(_BEGUN_S, (REVIEW if standing < _STARVED else _LONG) * self._policy.window_s)
        yielding = [run for run in self._ahead_of(even, now) if run.chosen_at <= settled_at]
        for job in self._seating.queues.startable(branch, now):
            if self._evict_for(job, branch, yielding, now):
                return True
            if job.shape.size > 1 and job not in self._clearing.reservations:
                job.overdue = True
                if self._seating.reserve(job, branch, now):
                    return True
                job.overdue = False
        return False

    def _next_of(self, branch: Branch, now: float) -> Job:
        """Its first allocated job. While large jobs lag, its first large one."""
        heads = self._seating.queues.startable(branch, now)
        wants_large = self._sizes.do_large_lag and bool(self._policy.accounts)
        key = (heads, wants_large)
        if (known := self._next.get(branch)) is None or known[0] != key:
            allocated = [job for job in heads if job.min_runtime_s] or heads[:1]
            large = filter(self._sizes.is_large, allocated if wants_large else ())
            known = self._next[branch] = key, next(large, allocated[0])
        return known[1]

    def _ahead_of(self, standing: float, now: float) -> list[Run]:
        """The runs that could be stopped, of accounts that have received more."""
        runs = self._seating.exposed(now)
        if self._ranked[0] is not runs:
            ranked = sorted(runs, key=lambda run: run.branch.standing(now).received)
            self._ranked = runs, ranked, [run.branch.standing(now).received for run in ranked]
        return self._ranked[1][bisect_right(self._ranked[2], standing) :]

    def _evict_for(self, job: Job, branch: Branch, runs: list[Run], now: float) -> bool:
        return self._seating.evict_for(job, branch, runs, lambda host: is_open_to(host, job.shape), now)
