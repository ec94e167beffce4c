"""Decides which jobs start and which runs stop. The caller carries that out, and says when a run has ended.

Debug work is served first, and then the rest. Accounts go in turn. An account's next job takes free room, or
stops work with a worse claim, or else reserves hosts; its other jobs are backfill.
"""

import math
from collections import deque
from collections.abc import Collection, Iterable
from itertools import islice

from edgesched_coordinator.fairshare.engine.accounts import Branch, Pools, in_turn
from edgesched_coordinator.fairshare.engine.allocation import JobStarter, Start, Stop
from edgesched_coordinator.fairshare.engine.deferral import Deferral
from edgesched_coordinator.fairshare.engine.jobs import WHOLE, Allocation, Claimant, Host, Job, Run, Shape
from edgesched_coordinator.fairshare.engine.packing import Packer
from edgesched_coordinator.fairshare.engine.precedence import is_owed_more
from edgesched_coordinator.fairshare.engine.queues import Queues
from edgesched_coordinator.fairshare.engine.reservations import PATIENCE, HostReservations
from edgesched_coordinator.state.tariffs import Tariffs

_REVIEW = 1 / 1000  # of the window: between searches for victims, for one job
_QUIET = 1 / 50  # of the time since a job came or went: the least between searches, for short windows
_MANY_SHARED = 3  # hosts with several runs: among this many, a small job soon finds room
# Of the devices. Small jobs leave these unless their account is short: debug work would only stop them.
_KEPT_FOR_DEBUG = 0.017
_SHORT = 0.94  # of its budget. Any lower, and small meshes deliver less than 99% of what is owed


def _splits(shape: Shape, allocations: tuple[Allocation, ...]) -> bool:
    """Whether it would take a part of a host that is wholly free."""
    host, devices = allocations[0]
    return not host.runs and 0 < len(devices) * shape.share < len(host.whole.shares) * WHOLE


class Arbiter:
    def __init__(self, hosts: Iterable[Host], pools: Pools, tariffs: Tariffs, now: float) -> None:
        self.wake_at = math.inf
        self.hosts = list(hosts)
        self._pools = pools
        self._policy = tariffs.policy
        self._packer = Packer(tariffs)
        self.reservations = HostReservations(self._policy)
        self.deferral = Deferral(tariffs, self.hosts)
        self.starter = JobStarter(self.hosts, self._packer, self.reservations)
        self._queue_heads = self.starter.queue_heads
        self._widest = max((len(host.whole.shares) for host in self.hosts), default=0)
        self._queues, self._debug = self.starter.queues, self.starter.debug
        self._review_at = self._changed_at = now
        self._is_stale = False

    def add_host(self, host: Host) -> None:
        self._widest = max(self._widest, len(host.whole.shares))
        self.starter.add_host(host)
        self._is_stale = True

    def remove_host(self, host: Host) -> None:
        """Its runs must have ended, and its claims been taken back."""
        self.starter.remove_host(host)
        self._is_stale = True

    def take_back_claims(self, host: Host | None, victims: Collection[Run], now: float) -> None:
        """Jobs that were promised room on the host, or the place of one of these runs, queue again."""
        for job, claim in list(self.starter.claims.items()):
            if (host and claim in host.runs) or not claim.awaited.isdisjoint(victims):
                self.starter.vacate(self.starter.claims.pop(job), now)
                self._wait(job)
                self._is_stale = True

    def could_run(self, shape: Shape) -> bool:
        return len(self._queue_heads.suiting(shape)) >= shape.members

    def branch_of(self, job: Job) -> Branch:
        return self._pools.leaf(job.account, on_cpu=not job.shape.devices)

    def submit(self, job: Job, now: float) -> None:
        self._note_change(now)
        self._packer.note(job.shape)
        if self.deferral.hold(job, self._pools.devices.root.received, now):
            self.wake_at = min(self.wake_at, self.deferral.wake_at)
        else:
            self._wait(job)

    def withdraw(self, job: Job, now: float) -> None:
        """Takes back a job that has not started. Its victims, if it has any, stop all the same."""
        self._is_stale = True
        if claim := self.starter.claims.pop(job, None):
            self.starter.vacate(claim, now)
        elif not self.deferral.drop(job):
            self.starter.unqueue(job, self.branch_of(job))

    def adopt(self, run: Run, now: float) -> None:
        """Counts a run that began without this arbiter's word."""
        self.starter.occupy(run, now)
        self._is_stale = self._is_stale or bool(run.branch.capped)

    def invalidate(self) -> None:
        """The accounts' usage has changed, through no event that this arbiter has seen."""
        self._is_stale = True

    def ended(self, run: Run, now: float, *, requeue: bool) -> None:
        self.starter.vacate(run, now)
        self._is_stale = True
        self._note_change(now)
        if requeue:
            run.job.arrived_at = now
            self._wait(run.job)

    def decide(self, now: float) -> list[Start | Stop]:
        """Call after the events of a moment, and at `wake_at`."""
        if not self._is_stale and now < self.wake_at:
            return []
        for job in self.deferral.release(now, crowded=bool(self._queues)):
            self._wait(job)
        self.starter.begin_moment(now)
        if now >= self._review_at:
            self._review_at = now + max(_REVIEW * self._policy.window_s, _QUIET * (now - self._changed_at))
            self.starter.reconsider()
        while (
            self._demote_debug(now)
            or self._serve(self._debug, now)
            or self._serve(self._queues, now)
            or self._serve_capped(now)
        ):
            pass
        self._is_stale = False
        review_at = max(self._review_at, now + 0.001) if self._queues or self._debug else math.inf
        self.wake_at = min(
            review_at, self._enforce_caps(now), self.reservations.wake_at(now), self.deferral.wake_at
        )
        orders, self.starter.orders = self.starter.orders, []
        return orders

    def _demote_debug(self, now: float) -> bool:
        """Debug work past its account's allowance queues like any other."""
        for branch in self._debug:
            for job in self._debug.heads(branch):
                if not branch.may_jump(job.shape.size, self._policy.debug_runtime_s, now):
                    self.starter.unqueue(job, branch)
                    self._queues.add(job, branch)
                    return True
        return False

    def _serve(self, queues: Queues, now: float) -> bool:
        """Makes one change, or returns False.

        Backfill, and a job that would split an empty host, let the next jobs of level accounts go first.
        """
        if not queues:
            return False
        jumps, earlier = queues is self._debug, deque[Branch]()
        for branch in in_turn(queues, now):
            while earlier and self.starter.idle and is_owed_more(earlier[0], branch, now):
                if self._backfill(queues, earlier.popleft(), now):
                    return True
            claimants, passed = self._queue_heads.among(
                queues.startable(branch, now), branch, now, jumps=jumps
            )
            for job in passed:
                self.starter.release(job)
            if passed or any(self._serve_next(claimant, now) for claimant in claimants):
                return True
            earlier.append(branch)
        return any(self._backfill(queues, branch, now) for branch in earlier)

    def _serve_next(self, claimant: Claimant, now: float) -> bool:
        job, starter = claimant.job, self.starter
        if job.shape.devices <= starter.widest and (allocations := starter.find_room(claimant, now)):
            if _splits(job.shape, allocations):
                return self._keep_whole(claimant, allocations[0].host, now)
            if self._is_kept_from(claimant, now):
                return False
            starter.start(claimant, allocations, now)
            return True
        held = self.reservations.by_job.get(job)
        if claimant.has_sought_room and not (claimant.jumps or (held and held.due_at <= now)):
            return False
        claimant.has_sought_room = True
        return starter.evict_for(claimant, now) or starter.reserve(claimant, now)

    def _keep_whole(self, small: Claimant, host: Host, now: float) -> bool:
        """Small jobs pass large ones as backfill. In return, a large one may pass them to an empty host."""
        job, branch = small.job, small.branch
        if small.jumps or host.reservation or now > small.since + PATIENCE * self._policy.window_s:
            return False
        for other in self._queues.startable(branch, now):
            is_peer = other.priority == job.priority and bool(other.min_runtime_s) == bool(job.min_runtime_s)
            if is_peer and other.shape.devices >= len(host.whole.shares):
                shared = (one for one in self._queue_heads.suiting(job.shape) if len(one.runs) > 1)
                if len(list(islice(shared, _MANY_SHARED))) < _MANY_SHARED:
                    return False
                large = Claimant(other, branch, False, now)
                if allocations := self.starter.find_room(large, now):
                    self.starter.start(large, allocations, now)
                    return True
        return False

    def _backfill(self, queues: Queues, branch: Branch, now: float) -> bool:
        for job in filter(self.starter.may_backfill, queues.startable(branch, now)):
            claimant = Claimant(job, branch, queues is self._debug, now)
            if not self._is_kept_from(claimant, now) and self.starter.backfill(claimant, now):
                return True
        return False

    def _is_kept_from(self, claimant: Claimant, now: float) -> bool:
        """Whether it would take devices that are kept for debug work, while the window has seen any."""
        root, shape, branch = self._pools.devices.root, claimant.job.shape, claimant.branch
        kept = int(_KEPT_FOR_DEBUG * root.budget) - root.debug.devices
        if kept <= 0 or shape.devices <= self.starter.idle - kept or not root.debug.used_s(now):
            return False
        is_small = 0 < shape.devices < self._widest and shape.members == 1
        is_short = branch.is_behind(now) and branch.usage(now).received < _SHORT
        return is_small and not (claimant.jumps or is_short)

    def _serve_capped(self, now: float) -> bool:
        for queues in (self._debug, self._queues) if self._pools.devices.capped else ():
            for branch in in_turn((branch for branch in queues if branch.capped), now):
                heads = (job for job in queues.heads(branch) if not branch.is_barred(job.shape.size))
                job = next((job for job in heads if job.min_runtime_s), None)
                claimant = job and Claimant(job, branch, queues is self._debug, job.arrived_at)
                if claimant and self.starter.displace_for(claimant, now):
                    return True
        return False

    def _enforce_caps(self, now: float) -> float:
        """Stops even protected work of accounts that have had their hours. Returns when to look again."""
        due_at = math.inf
        for branch in self._pools.devices.metered:
            if (left_s := branch.time_left_s(now)) > 0.001:
                due_at = min(due_at, now + left_s)
            else:
                branch.has_hit_cap = True
                runs = (run for host in self.hosts for run in host.runs if branch in run.branch.path)
                self.starter.stop(run for run in runs if run.started_at is not None and run.job.shape.devices)
                due_at = min(due_at, now + _REVIEW * self._policy.window_s)
        return due_at

    def _note_change(self, now: float) -> None:
        self._changed_at = now
        self._review_at = min(self._review_at, now + _REVIEW * self._policy.window_s)

    def _wait(self, job: Job) -> None:
        queues, branch = self._debug if job.debug else self._queues, self.branch_of(job)
        queues.add(job, branch)
        self._is_stale = self._is_stale or job in queues.heads(branch)
