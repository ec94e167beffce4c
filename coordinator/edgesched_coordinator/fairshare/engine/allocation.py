"""Moves jobs from their queues into seats, on free devices or in place of victims."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from edgesched_coordinator.fairshare.engine.accounts import Branch
from edgesched_coordinator.fairshare.engine.host_groups import HostGroups
from edgesched_coordinator.fairshare.engine.jobs import Allocation, Claimant, Host, Job, Run, Shape
from edgesched_coordinator.fairshare.engine.packing import Packer
from edgesched_coordinator.fairshare.engine.precedence import may_stop, protected_s
from edgesched_coordinator.fairshare.engine.preemption import Eviction, cheapest_eviction, under_caps
from edgesched_coordinator.fairshare.engine.queue_heads import QueueHeads
from edgesched_coordinator.fairshare.engine.queues import Queues
from edgesched_coordinator.fairshare.engine.reservations import HostReservations, is_open_to, may_use

_MANY_HOSTS = 32


class Start(NamedTuple):
    run: Run


class Stop(NamedTuple):
    """It has the policy's grace time. Its job is not to be charged a retry."""

    run: Run


def _is_allocated(taker: Claimant, now: float) -> bool:
    return taker.jumps or taker.branch.allocates(taker.job.min_runtime_s, now)


class JobStarter:
    def __init__(self, hosts: list[Host], packer: Packer, clearing: HostReservations) -> None:
        self.queues = Queues()
        self.debug = Queues()
        self.contenders = QueueHeads(hosts)
        self.claims: dict[Job, Run] = {}  # whose victims are stopping
        self.runs: dict[Run, None] = {}
        self.roomy: dict[Host, int] = {}  # those with devices that are not full, and how many
        self.orders: list[Start | Stop] = []
        self._hosts = hosts
        self._named = {host.name: host for host in hosts}
        self._packer = packer
        self._clearing = clearing
        self._unfit: set[Shape] = set()  # that found no free room, with none freed since
        self._unplaced: set[Job] = set()  # likewise, as backfill, since the last review
        self._stopping: dict[Run, None] = {}
        self._exposed: list[Run] | None = None
        self._widths: Counter[int] = Counter()  # of the roomy hosts
        self.idle = self.widest = 0  # the devices with room: in all, and the most on one host
        self._all_alike, self._roomy_alike = HostGroups(), HostGroups()
        for host in hosts:
            self._count_room(host)

    def add_host(self, host: Host) -> None:
        """To the list that it was given, which the arbiter's other parts share."""
        self._hosts.append(host)
        self._named[host.name] = host
        self._count_room(host)
        self._note_room()
        self.contenders.hosts_changed()

    def remove_host(self, host: Host) -> None:
        if host.reservation:
            self.release(host.reservation.holder.job)
        self._hosts.remove(host)
        del self._named[host.name]
        self._set_roomy(host, 0)
        self._all_alike.drop(host)
        self._roomy_alike.drop(host)
        self.contenders.hosts_changed()

    def with_room_for(self, job: Job) -> list[Host]:
        """Those that may have."""
        devices = job.shape.devices
        if job.shape.host is not None:
            named = self._named.get(job.shape.host)
            return [named] if named and self.roomy.get(named, 0) >= devices else []
        return [host for host, free in self.roomy.items() if free >= devices] if devices else self._hosts

    def free_seats(self, taker: Claimant, now: float) -> tuple[Allocation, ...] | None:
        """On room that no reservation wants, or else that only a worse claim has reserved."""
        shape = taker.job.shape
        if shape not in self._unfit:
            if seats := self._seats(shape, self._open_hosts(taker.job), now):
                return seats
            self._unfit.add(shape)
        reserved = [host for host in self._reserved_with_room(shape) if may_use(host, taker, now)]
        return self._seats(shape, self._with_open(taker.job, reserved), now)

    def may_backfill(self, job: Job) -> bool:
        return job.shape.devices <= self.widest and job not in self._unplaced

    def backfill(self, taker: Claimant, now: float) -> bool:
        """On free room, or else on a host that is reserved for a job which it will not delay."""
        job = taker.job
        if seats := self.free_seats(taker, now):
            self.seat(taker, seats, now)
            return True
        if roomy := self._reserved_with_room(job.shape):
            for allocated in (True, False)[not taker.branch.allocates(job.min_runtime_s, now) :]:
                hosts = [one for one in roomy if self._clearing.admits(one, taker, now, allocated=allocated)]
                if seats := self._seats(job.shape, self._with_open(job, hosts), now):
                    self._grant(taker, seats, set(), now, allocated=allocated)
                    return True
        self._unplaced.add(job)
        return False

    def reconsider(self) -> None:
        """The accounts may stand otherwise than when their jobs last sought room."""
        self._unplaced.clear()
        self.contenders.reconsider()

    def seat(self, taker: Claimant, seats: tuple[Allocation, ...], now: float) -> None:
        self._grant(taker, seats, set(), now, allocated=_is_allocated(taker, now))

    def evict_for(self, taker: Claimant, now: float) -> bool:
        """In place of runs with a worse claim, or of any that are stopping."""
        if taker.job.meek or not ((runs := self._yielding(taker, now)) or self._stopping):
            return False
        if eviction := self._eviction(taker, runs, now):
            self._grant(taker, *eviction, now, allocated=_is_allocated(taker, now))
        return eviction is not None

    def displace_for(self, taker: Claimant, now: float) -> bool:
        """At a cap on devices, allocated work takes the place of unallocated work under the same cap."""
        job, branch, size = taker.job, taker.branch, taker.job.shape.size
        if job.meek or not (capped := branch.cap_reached(size, now)):
            return False
        if not branch.allocates(job.min_runtime_s, now) or any(
            one.is_out_of_hours(size, now) for one in branch.capped
        ):
            return False
        free = [run for run in self._yielding(taker, now) if not (run.allocated or run.stopping)]
        free += [
            run
            for run in self.runs
            if not (run.job.min_runtime_s or run.stopping or run in free)
            and run.protected_until <= now
            and capped in run.branch.path
        ]
        free += self._stopping
        own = [run for run in free if capped in run.branch.path]
        for runs in (own, free) if own else ():
            eviction = self._eviction(taker, runs, now)
            if eviction and (victims := under_caps(size, branch, eviction.victims, free, now)):
                self._grant(taker, eviction.seats, victims, now, allocated=True)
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
        self._note_room()
        run.branch.count(-shape.size, now, allocated=run.allocated, jumped=run.jumped)
        for claim in self.claims.values():
            claim.awaited.discard(run)
        self._review_around(run, now)  # work often ends well within its protection

    def unqueue(self, job: Job, branch: Branch) -> None:
        (self.debug if self.debug.has(job) else self.queues).remove(job, branch)
        self.contenders.drop(job)
        self._unplaced.discard(job)
        self.release(job)

    def reserve(self, taker: Claimant, now: float) -> bool:
        job = taker.job
        if job.meek or (job.guest and not self._has_smaller_rivals(job.shape)):
            return False  # a reservation slows the start of every kernel and function
        hosts = self.contenders.suiting(job.shape)
        if len(hosts) > _MANY_HOSTS and job.shape.size <= 1 and taker.since == now and not taker.jumps:
            return False  # it will likely start before the next review, and choosing looks at every host
        if is_news := self._clearing.reserve(taker, hosts, now):
            self._note_room()  # it may have let others go
        return is_news

    def release(self, job: Job) -> None:
        if self._clearing.release(job):
            self._note_room()
            self.contenders.reconsider()  # another may have waited to reserve

    def stop(self, runs: Iterable[Run]) -> None:
        for run in runs:
            if not run.stopping:
                run.stopping, self._stopping[run] = True, None
                self.orders.append(Stop(run))

    def _has_smaller_rivals(self, shape: Shape) -> bool:
        """Whether room that suits it may come free in pieces too small for it."""
        return any(
            bool(run.job.shape.devices) == bool(shape.devices)
            and run.job.shape.size < shape.size
            and run.seats[0].host.usable(shape.where) is not None
            for run in self.runs
        )

    def _note_room(self) -> None:
        self._unfit.clear()
        self._unplaced.clear()

    def _open_hosts(self, job: Job) -> list[Host]:
        """Enough of those that may have room that no reservation wants."""
        shape = job.shape
        is_open = partial(is_open_to, shape=shape)
        if shape.host is not None:
            return list(filter(is_open, self.with_room_for(job)))
        if self._packer.weighs_power:  # then no two hosts need be alike
            return list(filter(is_open, self.roomy if shape.devices else self._hosts))
        return (self._roomy_alike if shape.devices else self._all_alike).shortlist(shape, is_open)

    def _reserved_with_room(self, shape: Shape) -> list[Host]:
        roomy = (host for host in self._clearing.hosts if self.roomy.get(host, 0) >= shape.devices)
        return [host for host in roomy if not is_open_to(host, shape)]

    def _with_open(self, job: Job, reserved: list[Host]) -> list[Host]:
        """A gang may need both kinds of host."""
        return self._open_hosts(job) + reserved if reserved and job.shape.members > 1 else reserved

    def _seats(self, shape: Shape, hosts: list[Host], now: float) -> tuple[Allocation, ...] | None:
        return self._packer.seats(shape, hosts, now) if len(hosts) >= shape.members else None

    def _yielding(self, taker: Claimant, now: float) -> list[Run]:
        """The runs that may be stopped for it at this moment."""
        if self._exposed is None:
            self._exposed = [run for run in self.runs if run.protected_until <= now]
        return [run for run in self._exposed if may_stop(taker, run, self._clearing.policy, now)]

    def _eviction(self, taker: Claimant, runs: Iterable[Run], now: float) -> Eviction | None:
        job, shape = taker.job, taker.job.shape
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
            if shape.host in (None, host.name)
            and gains.get(host, 0) >= shape.devices
            and may_use(host, taker, now)
        }
        return cheapest_eviction(shape, candidates, self._packer, now)

    def _count_room(self, host: Host) -> None:
        self._all_alike.file(host)
        self._set_roomy(host, len([share for share in host.room.shares if share > 0]))
        if host in self.roomy:
            self._roomy_alike.file(host)
        else:
            self._roomy_alike.drop(host)

    def _set_roomy(self, host: Host, free: int) -> None:
        before = self.roomy.get(host, 0)
        if free:
            self.roomy[host] = free
        elif before:
            del self.roomy[host]
        self._widths[before] -= 1
        self._widths[free] += 1
        self.idle += free - before
        self.widest = max([width for width, hosts in self._widths.items() if hosts > 0], default=0)

    def _grant(
        self,
        taker: Claimant,
        seats: tuple[Allocation, ...],
        victims: set[Run],
        now: float,
        *,
        allocated: bool,
    ) -> None:
        job, branch = taker.job, taker.branch
        run = Run(job, branch, seats, allocated, taker.jumps, now, victims)
        run.displaced_larger = any(victim.job.shape.size > job.shape.size for victim in victims)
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
        self._review_around(run, now)
        self.orders.append(Start(run))

    def _review_around(self, run: Run, now: float) -> None:
        for host, _ in run.seats:
            if host.reservation:
                self._clearing.review(host.reservation, now)
