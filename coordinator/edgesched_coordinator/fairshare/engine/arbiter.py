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


def _splits(shape: Shape, seats: tuple[Allocation, ...]) -> bool:
    """Whether it would take a part of a host that is wholly free."""
    host, devices = seats[0]
    return not host.runs and 0 < len(devices) * shape.share < len(host.whole.shares) * WHOLE


class Arbiter:
    def __init__(self, hosts: Iterable[Host], pools: Pools, tariffs: Tariffs, now: float) -> None:
        self.wake_at = math.inf
        self.hosts = list(hosts)
        self._pools = pools
        self._policy = tariffs.policy
        self._packer = Packer(tariffs)
        self.clearing = HostReservations(self._policy)
        self.deferral = Deferral(tariffs, self.hosts)
        self.seating = JobStarter(self.hosts, self._packer, self.clearing)
        self._contenders = self.seating.contenders
        self._widest = max((len(host.whole.shares) for host in self.hosts), default=0)
        self._queues, self._debug = self.seating.queues, self.seating.debug
        self._review_at = self._changed_at = now
        self._stirred = False

    def add_host(self, host: Host) -> None:
        self._widest = max(self._widest, len(host.whole.shares))
        self.seating.add_host(host)
        self._stirred = True

    def remove_host(self, host: Host) -> None:
        """Its runs must have ended, and its claims been taken back."""
        self.seating.remove_host(host)
        self._stirred = True

    def take_back_claims(self, host: Host | None, victims: Collection[Run], now: float) -> None:
        """Jobs that were promised a seat on the host, or the place of one of these runs, queue again."""
        for job, claim in list(self.seating.claims.items()):
            if (host and claim in host.runs) or not claim.awaited.isdisjoint(victims):
                self.seating.vacate(self.seating.claims.pop(job), now)
                self._wait(job)
                self._stirred = True

    def could_run(self, shape: Shape) -> bool:
        return len(self._contenders.suiting(shape)) >= shape.members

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
        self._stirred = True
        if claim := self.seating.claims.pop(job, None):
            self.seating.vacate(claim, now)
        elif not self.deferral.drop(job):
            self.seating.unqueue(job, self.branch_of(job))

    def adopt(self, run: Run, now: float) -> None:
        """Counts a run that began without this arbiter's word."""
        self.seating.occupy(run, now)
        self._stirred = self._stirred or bool(run.branch.capped)

    def stir(self) -> None:
        """The standings have changed, through no event that this arbiter has seen."""
        self._stirred = True

    def ended(self, run: Run, now: float, *, requeue: bool) -> None:
        self.seating.vacate(run, now)
        self._stirred = True
        self._note_change(now)
        if requeue:
            run.job.arrived_at = now
            self._wait(run.job)

    def decide(self, now: float) -> list[Start | Stop]:
        """Call after the events of a moment, and at `wake_at`."""
        if not self._stirred and now < self.wake_at:
            return []
        for job in self.deferral.release(now, crowded=bool(self._queues)):
            self._wait(job)
        self.seating.begin_moment(now)
        if now >= self._review_at:
            self._review_at = now + max(_REVIEW * self._policy.window_s, _QUIET * (now - self._changed_at))
            self.seating.reconsider()
        while (
            self._demote_debug(now)
            or self._serve(self._debug, now)
            or self._serve(self._queues, now)
            or self._serve_capped(now)
        ):
            pass
        self._stirred = False
        review_at = max(self._review_at, now + 0.001) if self._queues or self._debug else math.inf
        self.wake_at = min(
            review_at, self._enforce_caps(now), self.clearing.wake_at(now), self.deferral.wake_at
        )
        orders, self.seating.orders = self.seating.orders, []
        return orders

    def _demote_debug(self, now: float) -> bool:
        """Debug work past its account's allowance queues like any other."""
        for branch in self._debug:
            for job in self._debug.heads(branch):
                if not branch.may_jump(job.shape.size, self._policy.debug_runtime_s, now):
                    self.seating.unqueue(job, branch)
                    self._queues.add(job, branch)
                    return True
        return False

    def _serve(self, queues: Queues, now: float) -> bool:
        """Makes one change, or returns False.

        Backfill, and a job that would split an empty host, let the next jobs of level accounts go first.
        """
        jumps, earlier = queues is self._debug, deque[Branch]()
        for branch in in_turn(queues, now):
            while earlier and self.seating.idle and is_owed_more(earlier[0], branch, now):
                if self._backfill(queues, earlier.popleft(), now):
                    return True
            takers, passed = self._contenders.among(queues.startable(branch, now), branch, now, jumps=jumps)
            for job in passed:
                self.seating.release(job)
            if passed or any(self._serve_next(taker, now) for taker in takers):
                return True
            earlier.append(branch)
        return any(self._backfill(queues, branch, now) for branch in earlier)

    def _serve_next(self, taker: Claimant, now: float) -> bool:
        job, seating = taker.job, self.seating
        if job.shape.devices <= seating.widest and (seats := seating.free_seats(taker, now)):
            if _splits(job.shape, seats):
                return self._keep_whole(taker, seats[0].host, now)
            if self._is_kept_from(taker, now):
                return False
            seating.seat(taker, seats, now)
            return True
        held = self.clearing.reservations.get(job)
        if taker.has_pressed and not (taker.jumps or (held and held.due_at <= now)):
            return False
        taker.has_pressed = True
        return seating.evict_for(taker, now) or seating.reserve(taker, now)

    def _keep_whole(self, small: Claimant, host: Host, now: float) -> bool:
        """Small jobs pass large ones as backfill. In return, a large one may pass them to an empty host."""
        job, branch = small.job, small.branch
        if small.jumps or host.reservation or now > small.since + PATIENCE * self._policy.window_s:
            return False
        for other in self._queues.startable(branch, now):
            is_peer = other.priority == job.priority and bool(other.min_runtime_s) == bool(job.min_runtime_s)
            if is_peer and other.shape.devices >= len(host.whole.shares):
                shared = (one for one in self._contenders.suiting(job.shape) if len(one.runs) > 1)
                if len(list(islice(shared, _MANY_SHARED))) < _MANY_SHARED:
                    return False
                large = Claimant(other, branch, False, now)
                if seats := self.seating.free_seats(large, now):
                    self.seating.seat(large, seats, now)
                    return True
        return False

    def _backfill(self, queues: Queues, branch: Branch, now: float) -> bool:
        for job in filter(self.seating.may_backfill, queues.startable(branch, now)):
            taker = Claimant(job, branch, queues is self._debug, now)
            if not self._is_kept_from(taker, now) and self.seating.backfill(taker, now):
                return True
        return False

    def _is_kept_from(self, taker: Claimant, now: float) -> bool:
        """Whether it would take devices that are kept for debug work, while the window has seen any."""
        root, shape, branch = self._pools.devices.root, taker.job.shape, taker.branch
        kept = int(_KEPT_FOR_DEBUG * root.budget) - root.debug.devices
        if kept <= 0 or shape.devices <= self.seating.idle - kept or not root.debug.used_s(now):
            return False
        is_small = 0 < shape.devices < self._widest and shape.members == 1
        is_short = branch.is_behind(now) and branch.standing(now).received < _SHORT
        return is_small and not (taker.jumps or is_short)

    def _serve_capped(self, now: float) -> bool:
        for queues in (self._debug, self._queues) if self._pools.devices.capped else ():
            for branch in in_turn((branch for branch in queues if branch.capped), now):
                heads = (job for job in queues.heads(branch) if not branch.is_barred(job.shape.size))
                job = next((job for job in heads if job.min_runtime_s), None)
                taker = job and Claimant(job, branch, queues is self._debug, job.arrived_at)
                if taker and self.seating.displace_for(taker, now):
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
                self.seating.stop(run for run in runs if run.started_at is not None and run.job.shape.devices)
                due_at = min(due_at, now + _REVIEW * self._policy.window_s)
        return due_at

    def _note_change(self, now: float) -> None:
        self._changed_at = now
        self._review_at = min(self._review_at, now + _REVIEW * self._policy.window_s)

    def _wait(self, job: Job) -> None:
        queues, branch = self._debug if job.debug else self._queues, self.branch_of(job)
        queues.add(job, branch)
        self._stirred = self._stirred or job in queues.heads(branch)
