"""Moves jobs from their queues into seats, on free devices or in place of victims."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from edgesched_coordinator.sharing.accounts import Branch
from edgesched_coordinator.sharing.clearing import Clearing, is_open_to, protected_s
from edgesched_coordinator.sharing.jobs import Host, Job, Run, Seat, Shape
from edgesched_coordinator.sharing.packing import Packer
from edgesched_coordinator.sharing.queues import Queues
from edgesched_coordinator.sharing.victims import cheapest_eviction


class Start(NamedTuple):
    run: Run


class Stop(NamedTuple):
    """It has the policy's grace time. Its job is not to be charged a retry."""

    run: Run


class Seating:
    def __init__(self, hosts: list[Host], packer: Packer, clearing: Clearing) -> None:
        self.queues = Queues()
        self.debug = Queues()
        self.claims: dict[Job, Run] = {}  # whose victims are stopping
        self.roomy = dict.fromkeys(hosts)  # that may have a device free
        self.leading: dict[Branch, tuple[Job, float]] = {}  # each account's next job, and since when
        self.orders: list[Start | Stop] = []
        self._hosts = hosts
        self._packer = packer
        self._clearing = clearing
        self._unfit: set[Shape] = set()  # that found no free room, with none freed since

    def with_room_for(self, job: Job) -> Iterable[Host]:
        return self.roomy if job.shape.devices else self._hosts

    def open_to(self, job: Job) -> list[Host]:
        return [host for host in self._hosts if host.reservation is None or is_open_to(host, job.shape)]

    def seat_freely(self, job: Job, branch: Branch, hosts: list[Host], now: float) -> bool:
        """`hosts` are all that are not reserved and have room."""
        if job.shape in self._unfit or branch.cap_reached(job.shape.size, now):
            return False
        if not job.shape.devices or self._clearing.is_for_cpus():
            hosts = self.open_to(job)
        if hosts and self.seat(job, branch, hosts, now, allocated=branch.allocates(job.min_runtime_s, now)):
            return True
        self._unfit.add(job.shape)
        return False

    def seat(self, job: Job, branch: Branch, hosts: list[Host], now: float, *, allocated: bool) -> bool:
        seats = self._packer.seats(job.shape, hosts, now)
        if seats is None or branch.cap_reached(job.shape.size, now):
            return False
        self._grant(job, branch, seats, set(), now, allocated=allocated)
        return True

    def evict_for(
        self, job: Job, branch: Branch, hosts: Iterable[Host], yields: Callable[[Run], bool], now: float
    ) -> bool:
        if job.meek or branch.cap_reached(job.shape.size, now):
            return False
        if eviction := cheapest_eviction(job.shape, hosts, yields, self._packer, now):
            self._grant(job, branch, *eviction, now, allocated=job.min_runtime_s > 0)
        return eviction is not None

    def begin_claims(self, now: float) -> None:
        for claim in [claim for claim in self.claims.values() if not claim.awaited]:
            del self.claims[claim.job]
            self._begin(claim, now)

    def occupy(self, run: Run, now: float) -> None:
        shape = run.job.shape
        for host, devices in run.seats:
            host.runs[run] = devices
            host.room.add(shape, devices, -1)
            if max(host.room.shares, default=0) <= 0:
                self.roomy.pop(host, None)
        run.branch.count(shape.size, now, allocated=run.allocated, jumped=run.jumped)

    def vacate(self, run: Run, now: float) -> None:
        shape = run.job.shape
        for host, devices in run.seats:
            del host.runs[run]
            host.room.add(shape, devices)
            self.roomy[host] = None
        self._unfit.clear()
        run.branch.count(-shape.size, now, allocated=run.allocated, jumped=run.jumped)
        for claim in self.claims.values():
            claim.awaited.discard(run)

    def unqueue(self, job: Job, branch: Branch) -> None:
        (self.debug if self.debug.has(job) else self.queues).remove(job, branch)
        self.release(job)
        job.overdue = False
        if self.leading.get(branch, (None,))[0] is job:
            del self.leading[branch]

    def reserve(self, job: Job, branch: Branch, now: float) -> bool:
        if self._clearing.is_for_cpus():  # it may displace one of those
            self._unfit.clear()
        return not job.guest and self._clearing.reserve(job, branch, now)

    def release(self, job: Job) -> None:
        if self._clearing.release(job):
            self._unfit.clear()

    def stop(self, runs: Iterable[Run]) -> None:
        for run in runs:
            if not run.stopping:
                run.stopping = True
                self.orders.append(Stop(run))

    def _grant(
        self,
        job: Job,
        branch: Branch,
        seats: tuple[Seat, ...],
        victims: set[Run],
        now: float,
        *,
        allocated: bool,
    ) -> None:
        run = Run(job, branch, seats, allocated, self.debug.has(job), now, victims)
        self.unqueue(job, branch)
        self.occupy(run, now)
        self.stop(sorted(victims, key=lambda victim: victim.job.order))
        if victims:
            self.claims[job] = run
        else:
            self._begin(run, now)

    def _begin(self, run: Run, now: float) -> None:
        run.started_at = now
        run.protected_until = now + run.allocated * protected_s(run.job.min_runtime_s, self._clearing.policy)
        self.orders.append(Start(run))
