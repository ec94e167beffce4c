"""Reservations: hosts that are being cleared for a job that would otherwise never find them free."""

import math
from collections.abc import Sequence
from functools import partial
from heapq import nsmallest

from edgesched._spec.policy import Policy
from edgesched_coordinator.fairshare.engine.jobs import (
    Allocation,
    Claimant,
    Host,
    Job,
    Reservation,
    Run,
    Shape,
)
from edgesched_coordinator.fairshare.engine.precedence import free_at, goes_before, may_stop, protected_s
from edgesched_coordinator.fairshare.engine.preemption import clear_at

_MOST_RESERVED = 0.25  # of the hosts that suit a job, past the first reservation
# Shares of the window.
_PER_STOP = 1 / 168  # the wait that is worth one stop fewer
PATIENCE = 1 / 24  # after which hosts whose work has no known end are chosen anew, and no job is passed


def is_open_to(host: Host, shape: Shape) -> bool:
    """Whether this takes nothing that is wanted by a job that the host is reserved for."""
    if host.reservation is None:
        return True
    wanted, room = host.reservation.holder.job.shape, host.room
    if shape.devices and wanted.devices and _may_take_from(host, shape, wanted):
        return False
    return (not shape.millicpus or shape.millicpus + wanted.millicpus <= room.millicpus) and (
        not shape.memory_bytes or shape.memory_bytes + wanted.memory_bytes <= room.memory_bytes
    )


def may_use(host: Host, claimant: Claimant, now: float) -> bool:
    """As if it were not reserved: a reservation holds only against those with no better claim."""
    if (reservation := host.reservation) is None or reservation.holder.job is claimant.job:
        return True
    return is_open_to(host, claimant.job.shape) or goes_before(claimant, reservation.holder, now)


def _may_take_from(host: Host, shape: Shape, wanted: Shape) -> bool:
    """Whether the shape could end up on a device that suits the other, on a host of mixed devices."""
    theirs, shares = host.usable(wanted.where) or (), host.room.shares
    if len(theirs) == len(shares):
        return True
    usable = host.usable(shape.where) or ()
    free = [index for index in usable if shares[index] >= shape.share]
    return not set(theirs).isdisjoint(free if len(free) >= shape.devices else usable)


class HostReservations:
    def __init__(self, policy: Policy) -> None:
        self.by_job: dict[Job, Reservation] = {}
        self.hosts: list[Host] = []  # those that are reserved
        self.policy = policy

    def wake_at(self, now: float) -> float:
        return min((one.due_at for one in self.by_job.values() if one.due_at > now), default=math.inf)

    def reserve(self, claimant: Claimant, hosts: Sequence[Host], now: float) -> bool:
        """Of the hosts that suit it, those that are clear soonest. Returns whether that is news."""
        job = claimant.job
        if held := self.by_job.get(job):
            self.review(held, now)
            if held.due_at < math.inf or now < held.made_at + PATIENCE * self.policy.window_s:
                return False
        kept = {h for h in self.hosts if not self._gives_way(h, claimant, now) and h.could_fit(job.shape)}
        is_full = len(kept) >= max(1.0, _MOST_RESERVED * len(hosts))
        if len(hosts) - len(kept) < job.shape.members or (is_full and not held):
            return False
        options = (host for host in hosts if host not in kept)
        chosen = tuple(nsmallest(job.shape.members, options, key=partial(self._cost, claimant, now)))
        for other in [held, *(host.reservation for host in chosen)]:
            if other and self.release(other.holder.job) and other is not held:
                other.holder.has_sought_room = False
        self.by_job[job] = reservation = Reservation(claimant, chosen, math.inf, now)
        for host in chosen:
            host.reservation = reservation
        self.hosts += chosen
        self.review(reservation, now)
        return True

    def review(self, reservation: Reservation, now: float) -> None:
        reservation.due_at = max(
            self._outlook(host, reservation.holder, now)[0] for host in reservation.hosts
        )

    def release(self, job: Job) -> bool:
        if reservation := self.by_job.pop(job, None):
            for host in reservation.hosts:
                host.reservation = None
                self.hosts.remove(host)
        return reservation is not None

    def admits(self, host: Host, claimant: Claimant, now: float, *, allocated: bool) -> bool:
        """Whether its job could start here, and be gone or stoppable by the time that the host is wanted."""
        if (reservation := host.reservation) is None or may_use(host, claimant, now):
            return True
        job, policy = claimant.job, self.policy
        left_s = reservation.due_at - now if reservation.due_at < math.inf else policy.debug_runtime_s
        if job.limit_s <= left_s and now + job.limit_s <= self._older_work_gone_at(reservation, now):
            return True
        if not job.preemptible or (job.min_runtime_s and not policy.accounts):  # it would run to its end
            return False
        holder = reservation.holder
        if (
            allocated
            and (holder.jumps or holder.branch is not claimant.branch)
            and goes_before(holder, claimant, now)
        ):
            return False  # the hosts may be clear before they are due, and it is not this job's turn
        if left_s < (protected_s(job.min_runtime_s, policy) if allocated else policy.debug_runtime_s):
            return False
        run = Run(job, claimant.branch, (Allocation(host, ()),), allocated, claimant.jumps, now, set())
        return may_stop(holder, run, policy, now)

    def _older_work_gone_at(self, reservation: Reservation, now: float) -> float:
        """Newer work does not count, or each of a stream of short jobs would make time for the next."""

        def gone_at(run: Run) -> float:
            if run.chosen_at > reservation.made_at:
                return -math.inf
            return min(run.ends_by, free_at(run, reservation.holder, self.policy, now))

        return max(clear_at(host, reservation.holder.job.shape, gone_at)[0] for host in reservation.hosts)

    def _outlook(self, host: Host, claimant: Claimant, now: float) -> tuple[float, list[Run]]:
        return clear_at(host, claimant.job.shape, lambda run: free_at(run, claimant, self.policy, now))

    def _cost(self, claimant: Claimant, now: float, host: Host) -> tuple[float, float, bool]:
        """If work must be left to end: the device time that it may yet take, the more the older it is."""
        at, runs = self._outlook(host, claimant, now)
        if at < math.inf:
            return max(now, at) + len(runs) * _PER_STOP * self.policy.window_s, 0.0, bool(host.reservation)
        staying = [run for run in runs if not may_stop(claimant, run, self.policy, now)] or runs
        usual_s = PATIENCE * self.policy.window_s
        left_s = [
            (len(host.runs[run]) or run.job.shape.size)
            * min(usual_s + now - run.chosen_at, run.ends_by - now)
            for run in staying
        ]
        return at, sum(left_s), bool(host.reservation)

    def _gives_way(self, host: Host, claimant: Claimant, now: float) -> bool:
        """Whether a reserved host may be reserved for this job instead. For a while, devices come first."""
        assert host.reservation
        holder = host.reservation.holder
        if bool(claimant.job.shape.devices) != bool(holder.job.shape.devices):
            on_cpu = holder if claimant.job.shape.devices else claimant
            if not on_cpu.jumps and now < on_cpu.since + PATIENCE * self.policy.window_s:
                return on_cpu is holder
        return holder.job is claimant.job or goes_before(claimant, holder, now)
