"""Reservations: hosts that are being cleared for a job that would otherwise never find them free."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from heapq import nsmallest

from edgesched._policy import Policy
from edgesched_coordinator.sharing.accounts import Branch
from edgesched_coordinator.sharing.jobs import Host, Job, Reservation, Run, Shape
from edgesched_coordinator.sharing.victims import clear_at

_MOST_RESERVED = 0.15  # of the hosts, past the first reservation
_OVERDUE = 2  # times as many, for accounts that are far behind
_RELUCTANCE = 1 / 20  # of the window
_LEAST_PROTECTED_S = 0.1


def can_spare(host: Host, shape: Shape) -> bool:
    """Whether the CPUs and memory for this are not wanted by a job that the host is reserved for."""
    if host.reservation is None:
        return True
    wanted, room = host.reservation.job.shape, host.room
    return (not shape.millicpus or shape.millicpus + wanted.millicpus <= room.millicpus) and (
        not shape.memory_bytes or shape.memory_bytes + wanted.memory_bytes <= room.memory_bytes
    )


class Clearing:
    def __init__(self, policy: Policy, hosts: Sequence[Host]) -> None:
        self.reservations: dict[Job, Reservation] = {}
        self._policy = policy
        self._hosts = hosts

    def wake_at(self, now: float) -> float:
        return min((one.due_at for one in self.reservations.values() if one.due_at > now), default=math.inf)

    def free_at(self, run: Run, taker: Job | None = None) -> float:
        """When it may be stopped. With no budgets nothing is owed, so allocated work runs to its end."""
        if run.stopping:
            return -math.inf
        if taker and not (taker.min_runtime_s or taker.overdue):  # it may stop only what has overtaken it
            may = not run.allocated and run.job.arrived_at > taker.arrived_at
        else:
            may = not run.allocated or bool(self._policy.accounts)
        return run.protected_until if may else math.inf

    def protected_s(self, job: Job) -> float:
        """Never no time at all, or two jobs could stop each other for ever."""
        return max(_LEAST_PROTECTED_S, min(job.min_runtime_s, self._policy.max_min_runtime_s))

    def has_room_for(self, job: Job) -> bool:
        """Whether one of its members would fit on a reserved host now."""
        hosts = (host for one in self.reservations.values() for host in one.hosts)
        return any(
            (usable := host.usable(job.shape.where)) is not None and host.room.fits(job.shape, usable)
            for host in hosts
        )

    def yielding_to(self, taker: Job, now: float) -> Callable[[Run], bool]:
        return lambda run: self.free_at(run, taker) <= now

    def reserve(self, job: Job, branch: Branch, now: float) -> bool:
        """An account has one reservation at a time, or a few if it is far behind."""
        others = self.reservations.values()
        taken = sum(len(other.hosts) for other in others)
        most = _OVERDUE if job.overdue else 1
        is_full = taken >= most * max(1.0, _MOST_RESERVED * len(self._hosts))
        if is_full or job in self.reservations or sum(one.branch is branch for one in others) >= most:
            return False
        free_at = partial(self.free_at, taker=job)
        options = [
            (max(now, outlook[0]) + self._reluctance_s(host, now), outlook[1], index, outlook[0])
            for index, host in enumerate(self._hosts)
            if host.reservation is None and (outlook := clear_at(host, job.shape, free_at))
        ]
        if len(chosen := nsmallest(job.shape.members, options)) < job.shape.members:
            return False
        hosts = tuple(self._hosts[index] for _, _, index, _ in chosen)
        due_at = max(now, *(at for *_, at in chosen))
        self.reservations[job] = reservation = Reservation(job, branch, hosts, due_at, now)
        for host in hosts:
            host.reservation = reservation
        return True

    def review(self, reservation: Reservation) -> None:
        job = reservation.job
        outlooks = (clear_at(host, job.shape, partial(self.free_at, taker=job)) for host in reservation.hosts)
        reservation.due_at = max(outlook[0] for outlook in outlooks if outlook)

    def release(self, job: Job) -> bool:
        if reservation := self.reservations.pop(job, None):
            for host in reservation.hosts:
                host.reservation = None
        return reservation is not None

    def admits(self, host: Host, job: Job, now: float, *, allocated: bool) -> bool:
        """Whether the job could start here, and be gone or stoppable by the time that the host is wanted."""
        if (reservation := host.reservation) is None:
            return True
        left_s, policy = self._time_left_s(reservation, now), self._policy
        if job.limit_s <= left_s:
            return True
        if not (policy.accounts and (reservation.job.min_runtime_s or reservation.job.overdue)):
            may_yield = not job.min_runtime_s and job.arrived_at > reservation.job.arrived_at
            return may_yield and left_s >= policy.debug_runtime_s
        return left_s >= (self.protected_s(job) if allocated else policy.debug_runtime_s)

    def admits_debug(self, host: Host, now: float) -> bool:
        return host.reservation is None or self._time_left_s(host.reservation, now) > 0

    def _reluctance_s(self, host: Host, now: float) -> float:
        """The wait that is worth it, to leave the work of an account that is behind alone."""
        behind = max((1 - run.branch.standing(now).received for run in host.runs), default=0.0)
        return max(0.0, behind) * _RELUCTANCE * self._policy.window_s

    def _time_left_s(self, reservation: Reservation, now: float) -> float:
        """Where the end of what is in the way is not known, short work may start while any of that runs."""
        if reservation.due_at < math.inf:
            return reservation.due_at - now
        runs = (
            run for host in reservation.hosts for run in host.runs if run.chosen_at <= reservation.made_at
        )
        waits = any(self.free_at(run, reservation.job) == math.inf for run in runs)
        return self._policy.debug_runtime_s if waits else 0.0
