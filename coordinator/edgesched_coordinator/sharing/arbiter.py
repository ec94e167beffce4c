"""Decides which jobs start and which runs stop. The caller carries that out, and says when a run has ended.

In order: debug work; jobs whose reserved hosts are ready; each account's next job, on free devices or else by
preemption; backfill; and allocated work that waits only for a cap.
"""

import math
from collections.abc import Collection, Iterable
from functools import partial

from edgesched_coordinator.sharing.accounts import Branch, Pools, in_turn
from edgesched_coordinator.sharing.clearing import Clearing
from edgesched_coordinator.sharing.deferral import Deferral
from edgesched_coordinator.sharing.jobs import Host, Job, Run, Shape
from edgesched_coordinator.sharing.packing import Packer
from edgesched_coordinator.sharing.pressure import NEEDY, REVIEW, Pressure
from edgesched_coordinator.sharing.seating import Seating, Start, Stop
from edgesched_coordinator.sharing.sizes import Sizes
from edgesched_coordinator.sharing.tariffs import Tariffs

_QUIET = 1 / 50  # of the time since a job came or went: the least between searches, for short windows
# Of the devices. Small jobs leave these unless their account is short: debug work would only stop them.
_KEPT_FOR_DEBUG = 0.017
_SHORT = 0.94  # of its budget. Any lower, and small meshes deliver less than 99% of what is owed


def _may_take_kept(branch: Branch, now: float) -> bool:
    return branch.is_behind(now) and branch.standing(now).received < _SHORT


class Arbiter:
    def __init__(self, hosts: Iterable[Host], pools: Pools, tariffs: Tariffs, now: float) -> None:
        self.wake_at = math.inf
        self.hosts = list(hosts)
        self._pools = pools
        self._policy = tariffs.policy
        self._packer = Packer(tariffs)
        self._sizes = Sizes(self.hosts)
        self.clearing = Clearing(self._policy, self.hosts, self._sizes)
        self.deferral = Deferral(tariffs, self.hosts)
        self.seating = Seating(self.hosts, self._packer, self.clearing)
        self._pressure = Pressure(self._policy, self.seating, self.clearing, self._sizes)
        self._queues, self._debug = self.seating.queues, self.seating.debug
        self._review_at = self._changed_at = now
        self._stirred = False

    def add_host(self, host: Host) -> None:
        self._sizes.note(host)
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
        return sum(host.could_seat(shape) for host in self.hosts) >= shape.members

    def branch_of(self, job: Job) -> Branch:
        return self._pools.leaf(job.account, on_cpu=not job.shape.devices)

    def submit(self, job: Job, now: float) -> None:
        self._note_change(now)
        self._packer.note(job.shape)
        self._sizes.asked(job)
        if self.deferral.hold(job, self._pools.devices.root.received, now):
            self.wake_at = min(self.wake_at, self.deferral.wake_at)
        else:
            self._wait(job)

    def withdraw(self, job: Job, now: float) -> None:
        """Takes back a job that has not started. Its victims, if it has any, stop all the same."""
        self._stirred = True
        self._sizes.asked(job, -1)
        if claim := self.seating.claims.pop(job, None):
            self.seating.vacate(claim, now)
        elif not self.deferral.drop(job):
            self.seating.unqueue(job, self.branch_of(job))

    def adopt(self, run: Run, now: float) -> None:
        """Counts a run that began without this arbiter's word."""
        self._sizes.asked(run.job)
        self.seating.occupy(run, now)
        self._stirred = self._stirred or bool(run.branch.capped)

    def stir(self) -> None:
        """The standings have changed, through no event that this arbiter has seen."""
        self._stirred = True

    def ended(self, run: Run, now: float, *, requeue: bool) -> None:
        self.seating.vacate(run, now)
        self._stirred = True
        self._note_change(now)
        for host, _ in run.seats:
            if host.reservation:  # work often ends well within its protection
                self.clearing.review(host.reservation)
        if requeue:
            self._wait(run.job)
        else:
            self._sizes.served(run.job)

    def decide(self, now: float) -> list[Start | Stop]:
        """Call after the events of a moment, and at `wake_at`."""
        if not self._stirred and now < self.wake_at:
            return []
        for job in self.deferral.release(now, crowded=bool(self._queues)):
            self._wait(job)
        self.seating.begin_moment(now)
        while (
            self._serve_debug(now)
            or self._serve_reserved(now)
            or self._serve_queues(now)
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

    def _serve_debug(self, now: float) -> bool:
        for branch in in_turn(self._debug, now):
            for job in self._debug.heads(branch):
                if not branch.may_jump(job.shape.size, self._policy.debug_runtime_s, now):
                    self._debug.remove(job, branch)
                    self._queues.add(job, branch)
                    return True
                admits = partial(self.clearing.admits_debug, now=now)
                hosts = list(filter(admits, self.seating.with_room_for(job)))
                if self.seating.seat(job, branch, hosts, now, allocated=True) or self.seating.evict_for(
                    job, branch, self.seating.exposed(now), admits, now
                ):
                    return True
        return False

    def _serve_reserved(self, now: float) -> bool:
        widest = self.seating.widest
        for job, reservation in self.clearing.reservations.items():
            branch = reservation.branch
            allocated = branch.allocates(job.min_runtime_s, now)
            if branch.cap_reached(job.shape.size, now) or (job.min_runtime_s and not allocated):
                self.seating.release(job)
                return True
            if job.shape.devices <= widest:
                hosts = [
                    host
                    for host in self.seating.with_room_for(job)
                    if host.reservation in (None, reservation)
                ]
                if self.seating.seat(job, branch, hosts, now, allocated=allocated):
                    return True
            if not now < reservation.due_at < math.inf:
                runs = (run for host in reservation.hosts for run in host.runs)
                free = [run for run in runs if self.clearing.free_at(run, job) <= now]
                if self.seating.evict_for(job, branch, free, reservation.hosts.__contains__, now):
                    return True
                self.clearing.review(reservation)
        return False

    def _serve_queues(self, now: float) -> bool:
        if not self._queues and now < self._review_at:
            return False
        turn = in_turn(self._queues, now)
        if self._pools.devices.capped:
            turn = [branch for branch in turn if self._queues.startable(branch, now)]
        if self._serve_in_turn(turn, now):
            return True
        reviewing = now >= self._review_at
        for branch in turn:
            if self._pressure.press(branch, now, first=branch is turn[0], again=reviewing):
                return True
        if reviewing:
            if any(self._pressure.catch_up(branch, now) for branch in turn):
                return True
            self._review_at = now + max(REVIEW * self._policy.window_s, _QUIET * (now - self._changed_at))
        return self._backfill(turn, now)

    def _serve_capped(self, now: float) -> bool:
        for queues in (self._debug, self._queues) if self._pools.devices.capped else ():
            for branch in in_turn((branch for branch in queues if branch.capped), now):
                heads = (job for job in queues.heads(branch) if not branch.is_barred(job.shape.size))
                job = next((job for job in heads if job.min_runtime_s), None)
                if job and self.seating.displace_for(job, branch, now):
                    return True
        return False

    def _serve_in_turn(self, turn: list[Branch], now: float) -> bool:
        """While large jobs lag, a host that is wholly free goes to one of them."""
        empty = (not (host.runs or host.reservation) for host in self.seating.roomy)
        if self._sizes.large_service < 1 and any(empty):
            for branch in turn:
                heads = self._queues.startable(branch, now)
                small = heads[0] if branch.standing(now).received < NEEDY else None
                job = next(filter(self._sizes.is_large, heads), small)
                if job and self.seating.seat_freely(job, branch, now):
                    return True
        spare, widest = self._spare(now), self.seating.widest
        for branch in turn:
            job = self._queues.startable(branch, now)[0]
            devices = job.shape.devices
            if devices > widest:
                continue
            may_take = devices <= max(0, spare) or self._sizes.is_large(job) or _may_take_kept(branch, now)
            if may_take and self.seating.seat_freely(job, branch, now):
                return True
        return False

    def _spare(self, now: float) -> float:
        """The devices with room, less those kept for debug work while the window has seen any."""
        root = self._pools.devices.root
        kept = int(_KEPT_FOR_DEBUG * root.budget) - root.debug.devices if root.debug.used_s(now) else 0
        return self.seating.idle - max(0, kept)

    def _backfill(self, turn: list[Branch], now: float) -> bool:
        idle, widest, unkept = self.seating.idle, self.seating.widest, self._spare(now)
        for branch in turn:
            spare = idle if _may_take_kept(branch, now) else unkept
            for job in self._queues.startable(branch, now):
                devices = job.shape.devices
                if devices > widest or (devices and devices * job.shape.members > spare):
                    continue
                if self.seating.seat_freely(job, branch, now) or self._seat_on_reserved(job, branch, now):
                    return True
        return False

    def _seat_on_reserved(self, job: Job, branch: Branch, now: float) -> bool:
        if job in self.clearing.reservations or not self.clearing.reservations:
            return False
        roomy = self.seating.with_room_for(job)
        for allocated in (True, False)[not branch.allocates(job.min_runtime_s, now) :]:
            hosts = [host for host in roomy if self.clearing.admits(host, job, now, allocated=allocated)]
            if any(host.reservation for host in hosts) and self.seating.seat(
                job, branch, hosts, now, allocated=allocated
            ):
                return True
        return False

    def _enforce_caps(self, now: float) -> float:
        """Stops even protected work of accounts that have had their hours. Returns when to look again."""
        due_at = math.inf
        for branch in self._pools.devices.metered:
            if (left_s := branch.time_left_s(now)) > 0.001:
                due_at = min(due_at, now + left_s)
            else:
                runs = (run for host in self.hosts for run in host.runs if branch in run.branch.path)
                self.seating.stop(run for run in runs if run.started_at is not None and run.job.shape.devices)
                due_at = min(due_at, now + REVIEW * self._policy.window_s)
        return due_at

    def _note_change(self, now: float) -> None:
        self._changed_at = now
        self._review_at = min(self._review_at, now + REVIEW * self._policy.window_s)

    def _wait(self, job: Job) -> None:
        queues, branch = self._debug if job.debug else self._queues, self.branch_of(job)
        queues.add(job, branch)
        self._stirred = self._stirred or job in queues.heads(branch)
