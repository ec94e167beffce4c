"""Decides which jobs start and which runs stop. The caller carries that out, and says when a run has ended.

In order: debug work; jobs whose reserved hosts are ready; each account's next job, on free devices or else by
preemption; and backfill.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from edgesched._policy import Policy
from edgesched_coordinator.sharing.accounts import Accounts, Branch, in_turn
from edgesched_coordinator.sharing.clearing import Clearing, can_spare
from edgesched_coordinator.sharing.deferral import Deferral
from edgesched_coordinator.sharing.jobs import WHOLE, Host, Job, Run, Seat, Shape
from edgesched_coordinator.sharing.packing import Packer
from edgesched_coordinator.sharing.queues import Queues
from edgesched_coordinator.sharing.sizes import Sizes
from edgesched_coordinator.sharing.tariffs import Tariffs
from edgesched_coordinator.sharing.victims import cheapest_eviction

# Standings, as shares of a budget.
_NEEDY = 0.92  # an account that has received less may stop others' work
_STARVED = 0.8  # then any of its jobs may, even an unallocated one, that of accounts past their budgets
_AHEAD = 0.12  # of an account that is this much further on

# Shares of the window.
_REVIEW = 1 / 1000  # between searches for victims, for one job
_PATIENCE = 1 / 7  # that an account's next job waits before hosts are cleared for it

_QUIET = 1 / 50  # of the time since a job came or went: the least between searches, for short windows
_KEPT_FOR_DEBUG = 0.017  # of the devices: backfill leaves these, as debug work would only stop it again


class Start(NamedTuple):
    run: Run


class Stop(NamedTuple):
    """It has the policy's grace time. Its job is not to be charged a retry."""

    run: Run


class Arbiter:
    def __init__(self, policy: Policy, hosts: Iterable[Host], tariffs: Tariffs, now: float) -> None:
        self.wake_at = math.inf
        self.hosts = list(hosts)
        self.accounts = Accounts(policy, sum(len(host.whole.shares) for host in self.hosts), now)
        self._policy = policy
        self._packer = Packer(tariffs)
        self._sizes = Sizes(self.hosts)
        self._clearing = Clearing(policy, self.hosts)
        self._deferral = Deferral(tariffs, self.hosts)
        self._queues = Queues()
        self._debug = Queues()
        self._claims: list[Run] = []  # whose victims are stopping
        self._roomy = dict.fromkeys(self.hosts)  # that may have a device free
        self._unfit: set[Shape] = set()  # that found no free room, with none freed since
        self._leading: dict[Branch, tuple[Job, float]] = {}  # each account's next job, and since when
        self._review_at = self._changed_at = now
        self._stirred = False
        self._orders: list[Start | Stop] = []

    def could_run(self, shape: Shape) -> bool:
        return sum(host.could_seat(shape) for host in self.hosts) >= shape.members

    def submit(self, job: Job, now: float) -> None:
        job.arrived_at = now
        self._note_change(now)
        self._packer.note(job.shape)
        self._sizes.asked(job)
        if self._deferral.hold(job, self.accounts.root.received, now):
            self.wake_at = min(self.wake_at, self._deferral.wake_at)
        else:
            self._wait(job)

    def ended(self, run: Run, now: float, *, requeue: bool) -> None:
        job = run.job
        for host, devices in run.seats:
            del host.runs[run]
            host.room.add(job.shape, devices)
            self._roomy[host] = None
        self._unfit.clear()
        self._stirred = True
        self._note_change(now)
        run.branch.count(-job.shape.size, now, allocated=run.allocated, jumped=run.jumped)
        for claim in self._claims:
            claim.awaited.discard(run)
        if requeue:
            self._wait(job)
        else:
            self._sizes.served(job)

    def decide(self, now: float) -> list[Start | Stop]:
        """Call after the events of a moment, and at `wake_at`."""
        if not self._stirred and now < self.wake_at:
            return []
        for job in self._deferral.release(now, crowded=bool(self._queues)):
            self._wait(job)
        for claim in [claim for claim in self._claims if not claim.awaited]:
            self._claims.remove(claim)
            self._begin(claim, now)
        while self._serve_debug(now) or self._serve_reserved(now) or self._serve_queues(now):
            pass
        self._stirred = False
        review_at = max(self._review_at, now + 0.001) if self._queues or self._debug else math.inf
        self.wake_at = min(
            review_at, self._enforce_caps(now), self._clearing.wake_at(now), self._deferral.wake_at
        )
        orders, self._orders = self._orders, []
        return orders

    def _serve_debug(self, now: float) -> bool:
        for branch in in_turn(self._debug, now):
            for job in self._debug.heads(branch):
                if not branch.may_jump(job.shape.size, self._policy.debug_runtime_s, now):
                    self._debug.remove(job, branch)
                    self._queues.add(job, branch)
                    return True
                hosts = [host for host in self.hosts if self._clearing.admits_debug(host, now)]
                if self._seat(job, branch, hosts, now, allocated=True) or self._evict_for(
                    job, branch, hosts, lambda run: self._clearing.free_at(run) <= now, now
                ):
                    return True
        return False

    def _serve_reserved(self, now: float) -> bool:
        for job, reservation in self._clearing.reservations.items():
            branch = self.accounts.leaf(job.account)
            allocated = self._is_allocated(job, branch, now)
            if branch.cap_reached(job.shape.size, now) or (job.min_runtime_s and not allocated):
                self._release(job)
                return True
            hosts = [host for host in self._roomy if host.reservation in (None, reservation)]
            if self._seat(job, branch, hosts, now, allocated=allocated):
                return True
            if not now < reservation.due_at < math.inf:
                if self._evict_for(job, branch, reservation.hosts, self._clearing.yielding_to(job, now), now):
                    return True
                self._clearing.review(reservation)
        return False

    def _serve_queues(self, now: float) -> bool:
        turn = [branch for branch in in_turn(self._queues, now) if self._queues.startable(branch, now)]
        hosts = [host for host in self._roomy if host.reservation is None]
        if self._serve_in_turn(turn, hosts, now):
            return True
        reviewing = now >= self._review_at
        if any(self._press(branch, now, first=branch is turn[0], again=reviewing) for branch in turn):
            return True
        if reviewing:
            if any(self._catch_up(branch, now) for branch in turn):
                return True
            self._review_at = now + max(_REVIEW * self._policy.window_s, _QUIET * (now - self._changed_at))
        return self._backfill(turn, hosts, now)

    def _serve_in_turn(self, turn: list[Branch], hosts: list[Host], now: float) -> bool:
        """While large jobs lag, a host that is wholly free goes to one of them."""
        if self._sizes.large_service() < 1 and any(not host.runs for host in hosts):
            for branch in turn:
                heads = self._queues.startable(branch, now)
                small = heads[0] if branch.standing(now).received < _NEEDY else None
                job = next(filter(self._sizes.is_large, heads), small)
                if job and self._seat_freely(job, branch, hosts, now):
                    return True
        firsts = ((self._queues.startable(branch, now)[0], branch) for branch in turn)
        return any(self._seat_freely(job, branch, hosts, now) for job, branch in firsts)

    def _press(self, branch: Branch, now: float, *, first: bool, again: bool) -> bool:
        """Makes room for an account's next job: at once by preemption, or else by a reservation."""
        heads = self._queues.startable(branch, now)
        job = next((job for job in heads if job.min_runtime_s), heads[0])
        leader, since = self._leading.get(branch, (None, now))
        if leader is job and not again:
            return False
        since = since if leader is job else now
        self._leading[branch] = (job, since)
        if not branch.is_within_budget(now):
            return False
        sizes, standing = self._sizes, branch.standing(now).received
        needy = standing < _NEEDY and bool(self._policy.accounts)
        lagging = sizes.is_large(job) and sizes.do_large_lag()

        def yields(run: Run) -> bool:
            if self._clearing.free_at(run) > now:
                return False
            # One that started while this job waited had its turn first, and would only get it again.
            if not run.allocated and run.chosen_at <= job.arrived_at:
                return True
            if sizes.is_large(run.job) and not (needy and (sizes.is_large(job) or now > since)):
                return False
            theirs = run.branch.standing(now).received
            return (lagging and theirs > min(standing, _NEEDY)) or (needy and theirs > standing + _AHEAD)

        if job.min_runtime_s and (needy or lagging or leader is not job):
            hosts = [host for host in self.hosts if host.reservation is None]
            if self._evict_for(job, branch, hosts, yields, now):
                return True
        patient = now - since < _PATIENCE * self._policy.window_s and bool(self._policy.accounts)
        urgent = job.shape.size > 1 and (needy or lagging) if job.min_runtime_s else False
        return (urgent or (not patient and (first or job.min_runtime_s > 0))) and self._clearing.reserve(
            job, branch, now
        )

    def _catch_up(self, branch: Branch, now: float) -> bool:
        """An account that asks for less than its budget has no backlog with which to make up for a wait."""
        if not self._policy.accounts or branch.standing(now).received >= _STARVED:
            return False
        settled_at = now - _REVIEW * self._policy.window_s  # or two accounts could take turns for ever

        def yields(run: Run) -> bool:
            is_free = self._clearing.free_at(run) <= now and run.chosen_at <= settled_at
            return is_free and run.branch.standing(now).received > 1

        hosts = [host for host in self.hosts if host.reservation is None]
        for job in self._queues.startable(branch, now):
            if self._evict_for(job, branch, hosts, yields, now):
                return True
            if job.shape.size > 1 and job not in self._clearing.reservations:
                job.overdue = True
                if self._clearing.reserve(job, branch, now):
                    return True
                job.overdue = False
        return False

    def _backfill(self, turn: list[Branch], hosts: list[Host], now: float) -> bool:
        idle = sum([share for host in self._roomy for share in host.room.shares if share > 0]) / WHOLE
        root = self.accounts.root
        is_spare = idle > _KEPT_FOR_DEBUG * root.budget or not root.debug.used_s(now)
        for branch in turn:
            for job in self._queues.startable(branch, now):
                if not job.shape.devices:
                    if self._seat_freely(job, branch, hosts, now):
                        return True
                elif (
                    is_spare
                    and idle >= job.shape.size
                    and (
                        self._seat_freely(job, branch, hosts, now) or self._seat_on_reserved(job, branch, now)
                    )
                ):
                    return True
        return False

    def _seat_on_reserved(self, job: Job, branch: Branch, now: float) -> bool:
        if job in self._clearing.reservations or not self._clearing.has_room_for(job):
            return False
        for allocated in (True, False)[not self._is_allocated(job, branch, now) :]:
            hosts = [
                host for host in self._roomy if self._clearing.admits(host, job, now, allocated=allocated)
            ]
            if any(host.reservation for host in hosts) and self._seat(
                job, branch, hosts, now, allocated=allocated
            ):
                return True
        return False

    def _enforce_caps(self, now: float) -> float:
        """Stops even protected work of accounts that have had their hours. Returns when to look again."""
        due_at = math.inf
        for branch in self.accounts.metered:
            if (left_s := branch.time_left_s(now)) > 0.001:
                due_at = min(due_at, now + left_s)
            else:
                runs = (run for host in self.hosts for run in host.runs if branch in run.branch.path)
                self._stop(run for run in runs if run.started_at is not None and run.job.shape.devices)
                due_at = min(due_at, now + _REVIEW * self._policy.window_s)
        return due_at

    def _note_change(self, now: float) -> None:
        self._changed_at = now
        self._review_at = min(self._review_at, now + _REVIEW * self._policy.window_s)

    def _is_allocated(self, job: Job, branch: Branch, now: float) -> bool:
        return job.min_runtime_s > 0 and branch.is_within_budget(now)

    def _wait(self, job: Job) -> None:
        queues, branch = self._debug if job.debug else self._queues, self.accounts.leaf(job.account)
        queues.add(job, branch)
        self._stirred = self._stirred or job in queues.heads(branch)

    def _seat_freely(self, job: Job, branch: Branch, hosts: list[Host], now: float) -> bool:
        """`hosts` are all that are not reserved and have room."""
        if job.shape in self._unfit or branch.cap_reached(job.shape.size, now):
            return False
        if not job.shape.devices:
            hosts = [host for host in self.hosts if can_spare(host, job.shape)]
        if hosts and self._seat(job, branch, hosts, now, allocated=self._is_allocated(job, branch, now)):
            return True
        self._unfit.add(job.shape)
        return False

    def _seat(self, job: Job, branch: Branch, hosts: list[Host], now: float, *, allocated: bool) -> bool:
        seats = self._packer.seats(job.shape, hosts, now)
        if seats is None or branch.cap_reached(job.shape.size, now):
            return False
        self._grant(job, branch, seats, set(), now, allocated=allocated)
        return True

    def _evict_for(
        self, job: Job, branch: Branch, hosts: Iterable[Host], yields: Callable[[Run], bool], now: float
    ) -> bool:
        if branch.cap_reached(job.shape.size, now):
            return False
        if eviction := cheapest_eviction(job.shape, hosts, yields, self._packer, now):
            self._grant(job, branch, *eviction, now, allocated=job.min_runtime_s > 0)
        return eviction is not None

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
        jumped = self._debug.has(job)
        (self._debug if jumped else self._queues).remove(job, branch)
        self._release(job)
        job.overdue = False
        if self._leading.get(branch, (None,))[0] is job:
            del self._leading[branch]
        run = Run(job, branch, seats, allocated, jumped, now, victims)
        for host, devices in seats:
            host.runs[run] = devices
            host.room.add(job.shape, devices, -1)
            if max(host.room.shares, default=0) <= 0:
                self._roomy.pop(host, None)
        branch.count(job.shape.size, now, allocated=allocated, jumped=jumped)
        self._stop(sorted(victims, key=lambda victim: victim.job.order))
        if victims:
            self._claims.append(run)
        else:
            self._begin(run, now)

    def _release(self, job: Job) -> None:
        if self._clearing.release(job):
            self._unfit.clear()

    def _stop(self, runs: Iterable[Run]) -> None:
        for run in runs:
            if not run.stopping:
                run.stopping = True
                self._orders.append(Stop(run))

    def _begin(self, run: Run, now: float) -> None:
        run.started_at = now
        run.protected_until = now + run.allocated * self._clearing.protected_s(run.job)
        self._orders.append(Start(run))
