"""Reservations: hosts that are being cleared for a job that would otherwise never find them free."""

import math
from collections.abc import Sequence
from functools import partial
from heapq import nsmallest

from edgesched._policy import Policy
from edgesched_coordinator.sharing.accounts import Branch
from edgesched_coordinator.sharing.jobs import Host, Job, Reservation, Run, Shape
from edgesched_coordinator.sharing.sizes import Sizes
from edgesched_coordinator.sharing.victims import clear_at

_MOST_RESERVED = 0.15  # of the hosts, past the first reservation
_OVERDUE = 2  # times as many, for accounts that are far behind
_RELUCTANCE = 1 / 20  # of the window
_LEAST_PROTECTED_S = 0.1
_PER_STOP = 1 / 168  # of the window: the wait that is worth one stop fewer


def is_open_to(host: Host, shape: Shape) -> bool:
    """Whether this takes nothing that is wanted by a job that the host is reserved for."""
    if host.reservation is None:
        return True
    wanted, room = host.reservation.job.shape, host.room
    if shape.devices and wanted.devices:
        return False
    return (not shape.millicpus or shape.millicpus + wanted.millicpus <= room.millicpus) and (
        not shape.memory_bytes or shape.memory_bytes + wanted.memory_bytes <= room.memory_bytes
    )


def protected_s(min_runtime_s: float, policy: Policy) -> float:
    """Never no time at all, or two jobs could stop each other for ever."""
    return max(_LEAST_PROTECTED_S, min(min_runtime_s, policy.max_min_runtime_s))


class Clearing:
    def __init__(self, policy: Policy, hosts: Sequence[Host], sizes: Sizes) -> None:
        self.reservations: dict[Job, Reservation] = {}
        self.is_for_cpus = False  # whether any host is reserved for a job with no device
        self.policy = policy
        self._hosts = hosts
        self._sizes = sizes

    def wake_at(self, now: float) -> float:
        return min((one.due_at for one in self.reservations.values() if one.due_at > now), default=math.inf)

    def free_at(self, run: Run, taker: Job | None = None) -> float:
        """When it may be stopped. With no budgets nothing is owed, so allocated work runs to its end."""
        if run.stopping:
            return -math.inf
        if taker and not (taker.min_runtime_s or taker.overdue):  # it may stop only what has overtaken it
            may = not run.allocated and run.job.arrived_at > taker.arrived_at
        else:
            may = not run.allocated or bool(self.policy.accounts)
        return run.protected_until if may else math.inf

    def reserve(self, job: Job, branch: Branch, now: float) -> bool:
        """An account has one reservation at a time, or a few if it is far behind. Devices come first."""
        if job in self.reservations:
            return False

        def gives_way(other: Reservation | None) -> bool:
            return other is None or (job.shape.devices > 0 and not other.job.shape.devices)

        others = list(self.reservations.values())
        if self.is_for_cpus:
            others = [other for other in others if not gives_way(other)]
        taken = sum([len(other.hosts) for other in others])
        most = _OVERDUE if job.overdue else 1
        is_full = taken >= most * max(1.0, _MOST_RESERVED * len(self._hosts))
        if is_full or sum(one.branch is branch for one in others) >= most:
            return False
        free_at, large = partial(self.free_at, taker=job), self._sizes.weight_of_large()
        options = [
            (max(now, outlook[0]) + self._reluctance_s(host, large, now), outlook[1], index, outlook[0])
            for index, host in enumerate(self._hosts)
            if job.shape.host in (None, host.name)
            and gives_way(host.reservation)
            and (outlook := clear_at(host, job.shape, free_at))
        ]
        if len(chosen := nsmallest(job.shape.members, options)) < job.shape.members:
            return False
        hosts = tuple(self._hosts[index] for _, _, index, _ in chosen)
        due_at = max(now, *(at for *_, at in chosen))
        self.reservations[job] = reservation = Reservation(job, branch, hosts, due_at, now)
        for host in hosts:
            if host.reservation:
                self.release(host.reservation.job)
            host.reservation = reservation
        self._recount()
        return True

    def review(self, reservation: Reservation) -> None:
        job = reservation.job
        outlooks = (clear_at(host, job.shape, partial(self.free_at, taker=job)) for host in reservation.hosts)
        reservation.due_at = max(outlook[0] for outlook in outlooks if outlook)

    def release(self, job: Job) -> bool:
        if reservation := self.reservations.pop(job, None):
            for host in reservation.hosts:
                host.reservation = None
            self._recount()
        return reservation is not None

    def admits(self, host: Host, job: Job, now: float, *, allocated: bool) -> bool:
        """Whether the job could start here, and be gone or stoppable by the time that the host is wanted."""
        if (reservation := host.reservation) is None:
            return True
        left_s, policy = self._time_left_s(reservation, now), self.policy
        if job.limit_s <= left_s:
            return True
        if not (policy.accounts and (reservation.job.min_runtime_s or reservation.job.overdue)):
            may_yield = not job.min_runtime_s and job.arrived_at > reservation.job.arrived_at
            return may_yield and left_s >= policy.debug_runtime_s
        return left_s >= (protected_s(job.min_runtime_s, policy) if allocated else policy.debug_runtime_s)

    def admits_debug(self, host: Host, now: float) -> bool:
        return host.reservation is None or self._time_left_s(host.reservation, now) > 0

    def _recount(self) -> None:
        self.is_for_cpus = any(not job.shape.devices for job in self.reservations)

    def _reluctance_s(self, host: Host, large_weight: float, now: float) -> float:
        """The wait that is worth it, to stop fewer runs, and none of an account that is behind."""
        behind = max((1 - run.branch.standing(now).received for run in host.runs), default=0.0)
        stops = sum([large_weight if self._sizes.is_large(run.job) else 1 for run in host.runs])
        return (max(0.0, behind) * _RELUCTANCE + stops * _PER_STOP) * self.policy.window_s

    def _time_left_s(self, reservation: Reservation, now: float) -> float:
        """Where the end of what is in the way is not known, short work may start while any of that runs."""
        if reservation.due_at < math.inf:
            return reservation.due_at - now
        runs = (
            run for host in reservation.hosts for run in host.runs if run.chosen_at <= reservation.made_at
        )
        waits = any(self.free_at(run, reservation.job) == math.inf for run in runs)
        return self.policy.debug_runtime_s if waits else 0.0
