"""When an account may stop others' work, or have hosts cleared, for a job that finds no room."""

from edgesched._policy import Policy
from edgesched_coordinator.sharing.accounts import Branch
from edgesched_coordinator.sharing.clearing import Clearing
from edgesched_coordinator.sharing.jobs import Run
from edgesched_coordinator.sharing.seating import Seating
from edgesched_coordinator.sharing.sizes import Sizes

# Standings, as shares of a budget.
NEEDY = 0.92  # an account that has received less may stop others' work
_STARVED = 0.8  # then any of its jobs may, even an unallocated one, that of accounts past their budgets
_AHEAD = 0.12  # of an account that is this much further on

# Shares of the window.
REVIEW = 1 / 1000  # between searches for victims, for one job
_PATIENCE = 1 / 7  # that an account's next job waits before hosts are cleared for it


class Pressure:
    def __init__(self, policy: Policy, seating: Seating, clearing: Clearing, sizes: Sizes) -> None:
        self._policy = policy
        self._seating = seating
        self._clearing = clearing
        self._sizes = sizes

    def press(self, branch: Branch, now: float, *, first: bool, again: bool) -> bool:
        """Makes room for an account's next job: at once by preemption, or else by a reservation."""
        heads = self._seating.queues.startable(branch, now)
        job = next((job for job in heads if job.min_runtime_s), heads[0])
        leader, since = self._seating.leading.get(branch, (None, now))
        if leader is job and not again:
            return False
        since = since if leader is job else now
        self._seating.leading[branch] = (job, since)
        if not branch.is_within_budget(now):
            return False
        sizes, standing = self._sizes, branch.standing(now).received
        needy = standing < NEEDY and bool(self._policy.accounts)
        lagging = sizes.is_large(job) and sizes.do_large_lag()

        def yields(run: Run) -> bool:
            if self._clearing.free_at(run) > now:
                return False
            # One that started while this job waited had its turn first, and would only get it again.
            if not run.allocated and run.chosen_at <= job.arrived_at:
                return True
            if sizes.is_large(run.job) and not (needy and (sizes.is_large(job) or now > since)):
                return False
            theirs = run.branch.standing(now).received
            return (lagging and theirs > min(standing, NEEDY)) or (needy and theirs > standing + _AHEAD)

        may_evict = job.min_runtime_s and (needy or lagging or leader is not job)
        if may_evict and self._seating.evict_for(job, branch, self._seating.open_to(job), yields, now):
            return True
        patient = now - since < _PATIENCE * self._policy.window_s and bool(self._policy.accounts)
        urgent = job.shape.size > 1 and (needy or lagging) if job.min_runtime_s else False
        return (urgent or (not patient and (first or job.min_runtime_s > 0))) and self._seating.reserve(
            job, branch, now
        )

    def catch_up(self, branch: Branch, now: float) -> bool:
        """An account that asks for less than its budget has no backlog with which to make up for a wait."""
        if not self._policy.accounts or branch.standing(now).received >= _STARVED:
            return False
        settled_at = now - REVIEW * self._policy.window_s  # or two accounts could take turns for ever

        def yields(run: Run) -> bool:
            is_free = self._clearing.free_at(run) <= now and run.chosen_at <= settled_at
            return is_free and run.branch.standing(now).received > 1

        for job in self._seating.queues.startable(branch, now):
            if self._seating.evict_for(job, branch, self._seating.open_to(job), yields, now):
                return True
            if job.shape.size > 1 and job not in self._clearing.reservations:
                job.overdue = True
                if self._seating.reserve(job, branch, now):
                    return True
                job.overdue = False
        return False
