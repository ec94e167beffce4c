"""Moves jobs from their queues into seats, on free devices or in place of victims."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from edgesched_coordinator.sharing.accounts import Branch
from edgesched_coordinator.sharing.alike import Alike
from edgesched_coordinator.sharing.clearing import Clearing, is_open_to, protected_s
from edgesched_coordinator.sharing.jobs import Host, Job, Run, Seat, Shape
from edgesched_coordinator.sharing.packing import Packer
from edgesched_coordinator.sharing.queues import Queues
from edgesched_coordinator.sharing.victims import Eviction, cheapest_eviction, under_caps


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
        self.runs: dict[Run, None] = {}
        self.roomy: dict[Host, int] = {}  # those with devices that are not full, and how many
        self.leading: dict[Branch, tuple[Job, float]] = {}  # each account's next job, and since when
        self.orders: list[Start | Stop] = []
        self._hosts = hosts
        self._named = {host.name: host for host in hosts}
        self._packer = packer
        self._clearing = clearing
        self._unfit: set[Shape] = set()  # that found no free room, with none freed since
        self._stopping: dict[Run, None] = {}
        self._exposed: list[Run] | None = None
        self._widths: Counter[int] = Counter()  # of the roomy hosts
        self._all_alike, self._roomy_alike = Alike(), Alike()
        for host in hosts:
            self._count_room(host)

    def add_host(self, host: Host) -> None:
        """To the list that it was given, which the arbiter's other parts share."""
        self._hosts.append(host)
        self._named[host.name] = host
        self._count_room(host)
        self._unfit.clear()
        self.leading.clear()  # so that each account presses again

    def remove_host(self, host: Host) -> None:
        if host.reservation:
            self.release(host.reservation.job)
        self._hosts.remove(host)
        del self._named[host.name]
        if host in self.roomy:
            self._widths[self.roomy.pop(host)] -= 1
        self._all_alike.drop(host)
        self._roomy_alike.drop(host)
        self.leading.clear()

    @property
    def widest(self) -> int:
        """The most devices with room on one host."""
        return max((free for free, hosts in self._widths.items() if hosts), default=0)

    @property
    def idle(self) -> int:
        """The devices with room."""
        return sum([free * hosts for free, hosts in self._widths.items()])

    def with_room_for(self, job: Job) -> list[Host]:
        """Those that may have."""
        devices = job.shape.devices
        if job.shape.host is not None:
            named = self._named.get(job.shape.host)
            return [named] if named and self.roomy.get(named, 0) >= devices else []
        return [host for host, free in self.roomy.items() if free >= devices] if devices else self._hosts

    def exposed(self, now: float) -> list[Run]:
        """The runs that allocated work could stop."""
        if self._exposed is None:
            runs = [run for run in self.runs if run.protected_until <= now]
            if not self._clearing.policy.accounts:
                runs = [run for run in runs if self._clearing.free_at(run) <= now]
            self._exposed = runs
        return self._exposed

    def open_to(self, job: Job) -> list[Host]:
        return [host for host in self._hosts if is_open_to(host, job.shape)]

    def seat_freely(self, job: Job, branch: Branch, now: float) -> bool:
        """On room that is free, and that no reservation wants."""
        shape = job.shape
        if shape in self._unfit or branch.cap_reached(shape.size, now):
            return False
        anywhere = not shape.devices or self._clearing.is_for_cpus
        is_open = partial(is_open_to, shape=shape)
        if shape.host is not None:
            hosts = list(filter(is_open, self.with_room_for(job)))
        elif self._packer.weighs_power:  # then no two hosts need be alike
            hosts = list(filter(is_open, self._hosts if anywhere else self.roomy))
        else:
            hosts = (self._all_alike if anywhere else self._roomy_alike).shortlist(shape, is_open)
        if hosts and self.seat(job, branch, hosts, now, allocated=branch.allocates(job.min_runtime_s, now)):
            return True
        self._unfit.add(job.shape)
        return False

    def seat(self, job: Job, branch: Branch, hosts: list[Host], now: float, *, allocated: bool) -> bool:
        seats = self._packer.seats(job.shape, hosts, now) if len(hosts) >= job.shape.members else None
        if seats is None or branch.cap_reached(job.shape.size, now):
            return False
        self._grant(job, branch, seats, set(), now, allocated=allocated)
        return True

    def evict_for(
        self, job: Job, branch: Branch, runs: Iterable[Run], admits: Callable[[Host], bool], now: float
    ) -> bool:
        """In place of some of those runs, or of any that are stopping, on hosts that it is admitted to."""
        if job.meek or branch.cap_reached(job.shape.size, now):
            return False
        if eviction := self._eviction(job, runs, admits, now):
            self._grant(job, branch, *eviction, now, allocated=job.min_runtime_s > 0)
        return eviction is not None

    def displace_for(self, job: Job, branch: Branch, now: float) -> bool:
        """At a cap on devices, allocated work takes the place of unallocated work under the same cap."""
        size = job.shape.size
        if job.meek or not (capped := branch.cap_reached(size, now)):
            return False
        if not branch.allocates(job.min_runtime_s, now) or any(
            one.is_out_of_hours(size, now) for one in branch.capped
        ):
            return False
        free = [run for run in self.exposed(now) if not (run.allocated or run.stopping)]
        free += self._stopping
        own = [run for run in free if capped in run.branch.path]
        for runs in (own, free) if own else ():
            eviction = self._eviction(job, runs, lambda host: is_open_to(host, job.shape), now)
            if eviction and (victims := under_caps(size, branch, eviction.victims, free, now)):
                self._grant(job, branch, eviction.seats, victims, now, allocated=True)
                return True
        return False

    def begin_moment(self, now: float) -> None:
        """Starts the jobs whose victims have gone."""
        self._exposed = None
        for claim in [claim for claim in self.claims.values() if not claim.awaited]:
            del self.claims[claim.job]
            self._begin(claim, now)

    def occupy(self, run: Run, now: float) -> None:
        shape = run.job.shape
        for host, devices in run.seats:
            host.runs[run] = devices
            host.room.add(shape, devices, -1)
            self._count_room(host)
        self.runs[run], self._exposed = None, None
        if run.stopping:
            self._stopping[run] = None
        run.branch.count(shape.size, now, allocated=run.allocated, jumped=run.jumped)

    def vacate(self, run: Run, now: float) -> None:
        shape = run.job.shape
        for host, devices in run.seats:
            del host.runs[run]
            host.room.add(shape, devices)
            self._count_room(host)
        del self.runs[run]
        self._stopping.pop(run, None)
        self._exposed = None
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
        if self._clearing.is_for_cpus:  # it may displace one of those
            self._unfit.clear()
        return not job.guest and self._clearing.reserve(job, branch, now)

    def release(self, job: Job) -> None:
        if self._clearing.release(job):
            self._unfit.clear()

    def stop(self, runs: Iterable[Run]) -> None:
        for run in runs:
            if not run.stopping:
                run.stopping, self._stopping[run] = True, None
                self.orders.append(Stop(run))

    def _eviction(
        self, job: Job, runs: Iterable[Run], admits: Callable[[Host], bool], now: float
    ) -> Eviction | None:
        shape = job.shape
        candidates: dict[Host, list[Run]] = {host: [] for host in self.with_room_for(job)}
        gains = dict(self.roomy)
        for run in dict.fromkeys(runs) | self._stopping:
            for host, devices in run.seats:
                if shape.devices or not devices:  # work on CPUs never takes a device from another
                    candidates.setdefault(host, []).append(run)
                    gains[host] = gains.get(host, 0) + len(devices)
        candidates = {
            host: theirs
            for host, theirs in candidates.items()
            if shape.host in (None, host.name) and gains.get(host, 0) >= shape.devices and admits(host)
        }
        return cheapest_eviction(shape, candidates, self._packer, now)

    def _count_room(self, host: Host) -> None:
        self._all_alike.file(host)
        if host in self.roomy:
            self._widths[self.roomy[host]] -= 1
        if free := len([share for share in host.room.shares if share > 0]):
            self.roomy[host] = free
            self._widths[free] += 1
            self._roomy_alike.file(host)
        else:
            self.roomy.pop(host, None)
            self._roomy_alike.drop(host)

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
        self._exposed = None
        self.orders.append(Start(run))
