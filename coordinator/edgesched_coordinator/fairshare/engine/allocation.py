"""Starts queued jobs, on free devices or in place of victims."""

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


def _is_allocated(claimant: Claimant, now: float) -> bool:
    return claimant.jumps or claimant.branch.allocates(claimant.job.min_runtime_s, now)


class JobStarter:
    def __init__(self, hosts: list[Host], packer: Packer, reservations: HostReservations) -> None:
        self.queues = Queues()
        self.debug = Queues()
        self.queue_heads = QueueHeads(hosts)
        self.claims: dict[Job, Run] = {}  # whose victims are stopping
        self.runs: dict[Run, None] = {}
        self.with_room: dict[Host, int] = {}  # those with devices that are not full, and how many
        self.orders: list[Start | Stop] = []
        self._hosts = hosts
        self._named = {host.name: host for host in hosts}
        self._packer = packer
        self._reservations = reservations
        self._unfit: set[Shape] = set()  # that found no free room, with none freed since
        self._unplaced: set[Job] = set()  # likewise, as backfill, since the last review
        self._stopping: dict[Run, None] = {}
        self._exposed: list[Run] | None = None
        self._widths: Counter[int] = Counter()  # of the hosts with room
        self.idle = self.widest = 0  # the devices with room: in all, and the most on one host
        self._alike, self._alike_with_room = HostGroups(), HostGroups()
        for host in hosts:
            self._count_room(host)

    def add_host(self, host: Host) -> None:
        """To the list that it was given, which the arbiter's other parts share."""
        self._hosts.append(host)
        self._named[host.name] = host
        self._count_room(host)
        self._note_room()
        self.queue_heads.hosts_changed()

    def remove_host(self, host: Host) -> None:
        if host.reservation:
            self.release(host.reservation.holder.job)
        self._hosts.remove(host)
        del self._named[host.name]
        self._set_free_devices(host, 0)
        self._alike.drop(host)
        self._alike_with_room.drop(host)
        self.queue_heads.hosts_changed()

    def with_room_for(self, job: Job) -> list[Host]:
        """Those that may have."""
        devices = job.shape.devices
        if job.shape.host is not None:
            named = self._named.get(job.shape.host)
            return [named] if named and self.with_room.get(named, 0) >= devices else []
        return [host for host, free in self.with_room.items() if free >= devices] if devices else self._hosts

    def find_room(self, claimant: Claimant, now: float) -> tuple[Allocation, ...] | None:
        """On room that no reservation wants, or else that only a worse claim has reserved."""
        shape = claimant.job.shape
        if shape not in self._unfit:
            if allocations := self._pack(shape, self._open_hosts(claimant.job), now):
                return allocations
            self._unfit.add(shape)
        reserved = [host for host in self._reserved_with_room(shape) if may_use(host, claimant, now)]
        return self._pack(shape, self._with_open(claimant.job, reserved), now)

    def may_backfill(self, job: Job) -> bool:
        return job.shape.devices <= self.widest and job not in self._unplaced

    def backfill(self, claimant: Claimant, now: float) -> bool:
        """On free room, or else on a host that is reserved for a job which it will not delay."""
        job = claimant.job
        if allocations := self.find_room(claimant, now):
            self.start(claimant, allocations, now)
            return True
        if with_room := self._reserved_with_room(job.shape):
            for allocated in (True, False)[not claimant.branch.allocates(job.min_runtime_s, now) :]:
                hosts = [
                    one
                    for one in with_room
                    if self._reservations.admits(one, claimant, now, allocated=allocated)
                ]
                if allocations := self._pack(job.shape, self._with_open(job, hosts), now):
                    self._grant(claimant, allocations, set(), now, allocated=allocated)
                    return True
        self._unplaced.add(job)
        return False

    def reconsider(self) -> None:
        """The accounts may stand otherwise than when their jobs last sought room."""
        self._unplaced.clear()
        self.queue_heads.reconsider()

    def start(self, claimant: Claimant, allocations: tuple[Allocation, ...], now: float) -> None:
        self._grant(claimant, allocations, set(), now, allocated=_is_allocated(claimant, now))

    def evict_for(self, claimant: Claimant, now: float) -> bool:
        """In place of runs with a worse claim, or of any that are stopping."""
        if claimant.job.passive or not ((runs := self._yielding(claimant, now)) or self._stopping):
            return False
        if eviction := self._eviction(claimant, runs, now):
            self._grant(claimant, *eviction, now, allocated=_is_allocated(claimant, now))
        return eviction is not None

    def displace_for(self, claimant: Claimant, now: float) -> bool:
        """At a cap on devices, allocated work takes the place of unallocated work under the same cap."""
        job, branch, size = claimant.job, claimant.branch, claimant.job.shape.size
        if job.passive or not (capped := branch.cap_reached(size, now)):
            return False
        if not branch.allocates(job.min_runtime_s, now) or any(
            one.is_out_of_hours(size, now) for one in branch.capped
        ):
            return False
        free = [run for run in self._yielding(claimant, now) if not (run.allocated or run.stopping)]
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
            eviction = self._eviction(claimant, runs, now)
            if eviction and (victims := under_caps(size, branch, eviction.victims, free, now)):
                self._grant(claimant, eviction.allocations, victims, now, allocated=True)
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
        for host, devices in run.allocations:
            host.runs[run] = devices
            host.room.add(shape, devices, -1)
            self._count_room(host)
        self.runs[run], self._exposed = None, None
        if run.stopping:
            self._stopping[run] = None
        run.branch.count(shape.size, now, allocated=run.allocated, jumped=run.jumped)

    def vacate(self, run: Run, now: float) -> None:
        shape = run.job.shape
        for host, devices in run.allocations:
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
        self.queue_heads.drop(job)
        self._unplaced.discard(job)
        self.release(job)

    def reserve(self, claimant: Claimant, now: float) -> bool:
        job = claimant.job
        if job.passive or (job.placeholder and not self._has_smaller_rivals(job.shape)):
            return False  # a reservation slows the start of every kernel and function
        hosts = self.queue_heads.suiting(job.shape)
        if len(hosts) > _MANY_HOSTS and job.shape.size <= 1 and claimant.since == now and not claimant.jumps:
            return False  # it will likely start before the next review, and choosing looks at every host
        if is_news := self._reservations.reserve(claimant, hosts, now):
            self._note_room()  # it may have let others go
        return is_news

    def release(self, job: Job) -> None:
        if self._reservations.release(job):
            self._note_room()
            self.queue_heads.reconsider()  # another may have waited to reserve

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
            and run.allocations[0].host.usable(shape.where) is not None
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
            return list(filter(is_open, self.with_room if shape.devices else self._hosts))
        return (self._alike_with_room if shape.devices else self._alike).shortlist(shape, is_open)

    def _reserved_with_room(self, shape: Shape) -> list[Host]:
        with_room = (
            host for host in self._reservations.hosts if self.with_room.get(host, 0) >= shape.devices
        )
        return [host for host in with_room if not is_open_to(host, shape)]

    def _with_open(self, job: Job, reserved: list[Host]) -> list[Host]:
        """A gang may need both kinds of host."""
        return self._open_hosts(job) + reserved if reserved and job.shape.members > 1 else reserved

    def _pack(self, shape: Shape, hosts: list[Host], now: float) -> tuple[Allocation, ...] | None:
        return self._packer.place(shape, hosts, now) if len(hosts) >= shape.members else None

    def _yielding(self, claimant: Claimant, now: float) -> list[Run]:
        """The runs that may be stopped for it at this moment."""
        if self._exposed is None:
            self._exposed = [run for run in self.runs if run.protected_until <= now]
        return [run for run in self._exposed if may_stop(claimant, run, self._reservations.policy, now)]

    def _eviction(self, claimant: Claimant, runs: Iterable[Run], now: float) -> Eviction | None:
        job, shape = claimant.job, claimant.job.shape
        candidates: dict[Host, list[Run]] = {host: [] for host in self.with_room_for(job)}
        gains = dict(self.with_room)
        for run in dict.fromkeys(runs) | self._stopping:
            for host, devices in run.allocations:
                if shape.devices or not devices:  # work on CPUs never takes a device from another
                    candidates.setdefault(host, []).append(run)
                    gains[host] = gains.get(host, 0) + len(devices)
        candidates = {
            host: theirs
            for host, theirs in candidates.items()
            if shape.host in (None, host.name)
            and gains.get(host, 0) >= shape.devices
            and may_use(host, claimant, now)
        }
        return cheapest_eviction(shape, candidates, self._packer, now)

    def _count_room(self, host: Host) -> None:
        self._alike.file(host)
        self._set_free_devices(host, len([share for share in host.room.shares if share > 0]))
        if host in self.with_room:
            self._alike_with_room.file(host)
        else:
            self._alike_with_room.drop(host)

    def _set_free_devices(self, host: Host, free: int) -> None:
        before = self.with_room.get(host, 0)
        if free:
            self.with_room[host] = free
        elif before:
            del self.with_room[host]
        self._widths[before] -= 1
        self._widths[free] += 1
        self.idle += free - before
        self.widest = max([width for width, hosts in self._widths.items() if hosts > 0], default=0)

    def _grant(
        self,
        claimant: Claimant,
        allocations: tuple[Allocation, ...],
        victims: set[Run],
        now: float,
        *,
        allocated: bool,
    ) -> None:
        job, branch = claimant.job, claimant.branch
        run = Run(job, branch, allocations, allocated, claimant.jumps, now, victims)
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
        run.protected_until = now + run.allocated * protected_s(
            run.job.min_runtime_s, self._reservations.policy
        )
        self._exposed = None
        self._review_around(run, now)
        self.orders.append(Start(run))

    def _review_around(self, run: Run, now: float) -> None:
        for host, _ in run.allocations:
            if host.reservation:
                self._reservations.review(host.reservation, now)
