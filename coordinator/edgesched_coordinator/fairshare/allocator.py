"""Gives devices to commands, and takes them back from whatever must yield.

Commands wait with the arbiter. Kernels and functions wait in queues, in their accounts' order, and the score
places them. Where the two compete, the task at the head of a queue has a placeholder with the arbiter.
With no accounts in the policy and no command, there is no arbiter, and a task pays almost nothing for this.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from edgesched._protocol.wire import Terms
from edgesched._spec.policy import Policy
from edgesched_coordinator.cluster.registry import MANY_NODES
from edgesched_coordinator.fairshare import conversion
from edgesched_coordinator.fairshare.engine.accounts import Branch
from edgesched_coordinator.fairshare.engine.allocation import Start
from edgesched_coordinator.fairshare.engine.jobs import Job, Run, Shape
from edgesched_coordinator.fairshare.live_arbiter import LiveArbiter, protected_until
from edgesched_coordinator.fairshare.priorities import Priorities
from edgesched_coordinator.placement.decisions import Decision, PreemptAttempt, StartJob
from edgesched_coordinator.placement.placement import Placement
from edgesched_coordinator.placement.queues import CANDIDATES
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Attempt, Change, Node, Slot
from edgesched_coordinator.tasks.state import TaskState

_PATIENT_S = 0.25  # a kernel or function waits this long before anything is stopped for it
_LONG_S = 1.0  # a run that has lasted this long may be worth stopping


class Allocator:
    def __init__(self, cluster: ClusterState, priorities: Priorities, placement: Placement) -> None:
        self.priorities = priorities
        self.live: LiveArbiter | None = None
        self.jobs: dict[TaskState, Job] = {}  # the commands that wait
        self.cluster = cluster
        self._placement = placement
        self._placeholders: dict[TaskState, Job] = {}
        self._tasks: dict[Job, TaskState] = {}
        self._wide_shapes: dict[Hashable, Shape] = {}  # of placeholders with many slots, for a tick
        self._granted: Run | None = None  # until its attempt has begun
        self._stale = True
        self._has_long_runs = False

    @property
    def policy(self) -> Policy:
        return self.cluster.tariffs.policy

    @property
    def wake_at(self) -> float:
        return self.live.arbiter.wake_at if self.live else math.inf

    def budgets(self) -> dict[str, float]:
        return {name: branch.budget for name, branch in self.priorities.pools.devices.branches.items()}

    def owed(self) -> dict[str, float]:
        """The devices that each account's own work is owed at this moment."""
        asked = self._placement.devices_asked()
        for job in self.jobs.values():
            asked[job.account] += job.shape.size if job.shape.devices else 0
        for node in self.cluster.nodes.values():
            for attempt in node.attempts.values():
                if attempt.slot.is_accelerator:
                    asked[attempt.task.account] += attempt.demand.count + len(attempt.demand.others)
        by_leaf: defaultdict[Branch, float] = defaultdict(float)
        for account, devices in asked.items():
            by_leaf[self.priorities.pools.devices.leaf(account)] += devices
        return {leaf.name: min(leaf.budget, devices) for leaf, devices in by_leaf.items()}

    def changed(self, now: float, *, policy: bool = False, only: Change | None = None) -> None:
        """The nodes, or the policy, are not as they were. With `only`, no other node is looked at."""
        self._stale, self._wide_shapes = True, {}
        if only:
            self._placement.nodes_changed(only=only)
            if self.live:
                self.live.renew(only.new, now)
                self._reshape_placeholders(self.live, only, now)
            return
        self._close(now)
        if policy:
            self.priorities.reset(now)
        self._placement.nodes_changed(policy=policy)

    def holds_changed(self, nodes: Sequence[Node], now: float) -> None:
        """Replicas leave more or less of these nodes to tasks."""
        if len(self.cluster.nodes) > MANY_NODES:
            for node in nodes:
                self.changed(now, only=Change(node, node))
        elif nodes:
            self.changed(now)

    def waiting_for_devices(self) -> dict[TaskState, bool]:
        """One waiting command of each shape, and whether it would wait even if no task ran."""
        tasks = {job.shape: task for task, job in self.jobs.items() if job.shape.devices}
        return {
            task: bool(self.live and not self.live.arbiter.could_run(shape)) for shape, task in tasks.items()
        }

    def adopted(self, node: Node, now: float) -> None:
        """A node that has just joined now has the attempts that it brought."""
        if self.live and node.attempts:
            self.live.renew(node, now)

    def add(self, task: TaskState, now: float) -> None:
        """A command."""
        live = self._live(now)
        self.jobs[task] = job = conversion.job_of(task, conversion.command_shape(task), self.policy)
        self._tasks[job] = task
        live.arbiter.submit(job, now)

    def remove(self, task: TaskState, now: float) -> None:
        if job := self.jobs.pop(task, None) or self._placeholders.pop(task, None):
            del self._tasks[job]
            if self.live:
                self.live.arbiter.withdraw(job, now)

    def held_until(self, task: TaskState, now: float) -> float:
        """When power will be best for a kernel or function that may wait."""
        slots = self.slots_of(task, now)
        if not (slots and self.policy.power):
            return now
        job = conversion.job_of(task, conversion.shape_on(slots, task.bound.demand), self.policy)
        return self._live(now).arbiter.deferral.plan(job, self.priorities.pools.devices.root.received, now)

    def terms(self, task: TaskState, slot: Slot, now: float) -> Terms:
        if run := self._granted:
            return Terms(run.allocated, run.jumped, run.protected_until - now)
        return self.priorities.terms(task, task.bound.demand.count, now, on_cpu=not slot.is_accelerator)

    def began(self, members: Sequence[Attempt], now: float) -> None:
        if self.live is None:
            return
        if self._granted:
            self.live.note(self._granted, members)
            self._granted = None
        else:
            self.remove(members[0].task, now)
            self.live.adopt(members, now)

    def ended(self, attempt: Attempt, now: float) -> None:
        if self.live:
            self.live.ended(attempt, now)

    def place(self, now: float) -> Iterator[Decision]:
        """Starts all that can start, and stops what must make room."""
        if self._stale:
            self._stale = False
            self.priorities.resize(now)
        if self.live is None and (self.jobs or (self.policy.accounts and not self._placement.is_empty)):
            self._live(now)  # no sooner, or a mesh that is forming would make one for each node
        return self._place_with(self.live, now) if self.live else self._placement.place(now)

    def _place_with(self, live: LiveArbiter, now: float) -> Iterator[Decision]:
        if self.jobs:  # what has come free goes by the accounts' order, whatever the kind
            self._update_placeholders(live, now)
            yield from self._decide(live, now)
        self._placement.queues.gate = live.allows if live.is_strict else None
        yield from self._placement.place(now)
        self._update_placeholders(live, now)
        yield from self._decide(live, now)

    def tick(self, now: float) -> Iterator[Decision]:
        self._wide_shapes.clear()
        attempts = [attempt for node in self.cluster.nodes.values() for attempt in node.attempts.values()]
        for attempt in attempts:
            if attempt.slot.node.draining and now >= protected_until(attempt):
                yield PreemptAttempt(attempt)
        stoppable = (a for a in attempts if self.policy.accounts or not a.terms.allocated)
        self._has_long_runs = any(a.task.traits.batch or now - a.started_at > _LONG_S for a in stoppable)
        if self._has_long_runs:
            self._live(now)
        elif self.live and not (self.policy.accounts or self.jobs or self._placeholders):
            self._close(now)
        if self.priorities.read_usage(now) and self.live:
            self.live.arbiter.invalidate()

    def _close(self, now: float) -> None:
        if self.live:
            self.live.close(now)
        self.live = self._placement.queues.gate = None

    def _live(self, now: float) -> LiveArbiter:
        if self.live is None:
            self.priorities.resize(now)
            self.priorities.read_usage(now)
            self.live, self._placeholders = LiveArbiter(self.cluster, self.priorities, now), {}
            self.jobs = {
                task: conversion.job_of(task, job.shape, self.policy) for task, job in self.jobs.items()
            }
            self._tasks = {job: task for task, job in self.jobs.items()}
            for job in self._tasks:
                self.live.arbiter.submit(job, now)
        return self.live

    def slots_of(self, task: TaskState, now: float) -> list[Slot]:
        """Those that a task in a queue waits for: its accelerators, if it can use any."""
        slots = [slot] if (slot := self.cluster.slot_of(task)) else self._placement.queues.able(task, now)
        return [slot for slot in slots if slot.is_accelerator] or slots

    def _update_placeholders(self, live: LiveArbiter, now: float) -> None:
        if not self._placeholders and self._placement.is_empty:
            return
        heads = dict.fromkeys(self._placement.next_in_line(1) if self.jobs or self._has_long_runs else ())
        claims, parked = live.arbiter.starter.claims, self.cluster.parked
        for task, job in list(self._placeholders.items()):
            if job in claims and task.phase in ("queued", "parked"):
                continue  # even if its victim has queued again, ahead of it
            has_moved = (slot := parked.get(task)) and job.shape.where != frozenset([slot])
            if task not in heads or has_moved or (job.passive and now - job.arrived_at >= _PATIENT_S):
                self.remove(task, now)
        for task in heads:
            if task in self._placeholders or task.traits.forwarded:
                continue
            if shape := self._placeholder_shape(task, now):
                job = self._placeholders[task] = conversion.job_of(task, shape, self.policy)
                job.placeholder, job.passive, job.defer_s = True, now - job.arrived_at < _PATIENT_S, 0.0
                self._tasks[job] = task
                live.arbiter.submit(job, now)

    def _placeholder_shape(self, task: TaskState, now: float) -> Shape | None:
        """Finding it takes a look at each slot, so like tasks of one queue share it."""
        key = _shape_key(task, self.cluster)
        if key and (known := self._wide_shapes.get(key)):
            return known
        if not ((slots := self.slots_of(task, now)) and (slots[0].is_accelerator or slots[0].host)):
            return None
        shape = conversion.shape_on(slots, task.bound.demand)
        if key and len(slots) > CANDIDATES:
            self._wide_shapes[key] = shape
        return shape

    def _reshape_placeholders(self, live: LiveArbiter, change: Change, now: float) -> None:
        """One that waits for few slots is removed, and `_update_placeholders` finds its shape anew."""
        made: dict[Hashable, Shape] = {}  # so that equal sets of thousands of slots are one object
        for task, job in list(self._placeholders.items()):
            if task.device:
                continue
            shape = job.shape
            able = self._placement.queues.able_on(change.new, task, now)
            if conversion.width(shape) <= CANDIDATES or (
                not shape.devices and any(slot.is_accelerator for slot in able)
            ):
                self.remove(task, now)
                continue
            added = tuple(slot for slot in able if slot.is_accelerator == bool(shape.devices))
            if (shape, added) not in made:
                made[shape, added] = conversion.amended(shape, change.old_slots, added, task.bound.demand)
            live.arbiter.withdraw(job, now)
            job.shape = made[shape, added]
            live.arbiter.submit(job, now)
            if key := _shape_key(task, self.cluster):
                self._wide_shapes[key] = job.shape

    def _decide(self, live: LiveArbiter, now: float) -> Iterator[Decision]:
        for order in live.arbiter.decide(now):
            if isinstance(order, Start):
                yield from self._start(live, order.run, now)
            else:
                for attempt in live.members.get(order.run, ()):
                    yield PreemptAttempt(attempt)

    def _start(self, live: LiveArbiter, run: Run, now: float) -> Iterator[Decision]:
        task = self._tasks.pop(run.job)
        places = [
            conversion.place_of(task, self.cluster.nodes[host.name], devices)
            for host, devices in run.allocations
        ]
        self._granted = run
        if self.jobs.pop(task, None):
            yield StartJob(task, places)
        else:
            del self._placeholders[task]
            slot, demand = places[0]
            if slot.fits(demand):  # the account has the last word
                yield self._placement.start_on(task, slot, now)
        if self._granted:  # it turned out to have to wait
            self._granted = None
            live.arbiter.ended(run, now, requeue=False)


def _shape_key(task: TaskState, cluster: ClusterState) -> Hashable:
    """Equal for placeholders that wait for the same slots. None if it has reasons of its own."""
    if task.device or task.bound.blobs or task in cluster.failed_on:
        return None
    return task.queue.key, task.bound.demand, task.bound.largest_bytes, task.bound.output_bytes
