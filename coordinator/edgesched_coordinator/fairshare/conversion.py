"""Turns nodes into the arbiter's hosts, and tasks and attempts into its jobs and runs."""

import math
from collections.abc import Collection, Hashable, Sequence
from functools import lru_cache

from msgspec.structs import replace

from edgesched._protocol.wire import Demand
from edgesched._spec.policy import Policy
from edgesched._spec.task import Task
from edgesched_coordinator.fairshare.engine.jobs import WHOLE, Allocation, Host, Job, Room, Shape
from edgesched_coordinator.placement.feasibility import devices_for, full_model
from edgesched_coordinator.state.nodes import Attempt, Node, Slot, preference_ms
from edgesched_coordinator.tasks.permissions import is_confined
from edgesched_coordinator.tasks.state import TaskState

_MOST_CONSTRAINTS = 256  # that a host remembers its answer to


class _Constraints(tuple[Hashable, ...]):
    """A command's `where`: equal for those that ask for the same. Any other task's is a set of slots."""

    needs_card: bool
    is_confined: bool
    task: Task


def host_of(node: Node) -> Host:
    """Its devices are the node's accelerators, in their order. It has what the holds in the account leave."""
    slots, held = node.accelerators, dict(node.reservations.held_bytes)

    @lru_cache(_MOST_CONSTRAINTS)
    def usable(where: Hashable) -> tuple[int, ...] | None:
        if node.draining:
            return None
        if isinstance(where, _Constraints):
            devices = devices_for(where.task.needs, node.profile, cards_only=where.needs_card)
            if devices is None or (where.is_confined and node.profile.cannot_confine):
                return None
            return tuple(i for i, s in enumerate(slots) if s.device in devices and s.device.id not in held)
        assert isinstance(where, frozenset)
        return tuple(i for i, s in enumerate(slots) if s in where) if where & set(node.slots) else None

    def dislike_ms(where: Hashable) -> float:
        return preference_ms(where.task, node) if isinstance(where, _Constraints) else 0.0

    device_bytes = [slot.device.memory_bytes - held.get(slot.device.id, 0) for slot in slots]
    room = Room(
        [WHOLE] * len(slots), node.profile.cpus * 1000, node.reservations.task_memory_bytes, device_bytes
    )
    return Host(node.name, room, usable, dislike_ms, tuple(full_model(slot.device) for slot in slots))


def is_debug(spec: Task, policy: Policy) -> bool:
    return spec.debug and policy.debug_runtime_s > 0


def limit_s(spec: Task, policy: Policy) -> float:
    return min(spec.timeout_s, policy.debug_runtime_s) if is_debug(spec, policy) else spec.timeout_s


def is_preemptible(spec: Task) -> bool:
    """A batch job expects it. Anything else with no retry has asked never to run twice."""
    return spec.traits.preemptible and (spec.traits.batch or spec.retries > 0 or not spec.min_runtime_s)


def job_of(task: TaskState, shape: Shape, policy: Policy) -> Job:
    spec, debug = task.spec, is_debug(task.spec, policy)
    defer_s = min(spec.defer_s, spec.deadline_ms / 2000) if spec.deadline_ms else spec.defer_s
    return Job(
        spec.id,
        task.account,
        shape,
        (task.queue.order[0], task.submitted_at, task.queue.order[-1]),
        policy.debug_runtime_s if debug else spec.min_runtime_s,
        debug,
        limit_s(spec, policy),
        0.0 if task.attempts.dispatches else defer_s,
        task.attempts.queued_at or task.submitted_at,
        is_preemptible(spec),
    )


def command_shape(task: TaskState) -> Shape:
    spec, demand, needs = task.spec, task.bound.demand, task.spec.needs
    tables = (needs.labels, spec.prefer, spec.avoid)
    devices = math.ceil(needs.count or 1) if demand.count else 0
    kind = (needs.device_type, needs.device_model, needs.device_id, needs.device_memory_bytes)
    confined = is_confined(task.service.name, spec)
    key = (*kind, needs.node, min(devices, 2), task.bound.needs_card, confined)
    where = _Constraints((*key, *[frozenset(table.items()) for table in tables]))
    where.needs_card, where.is_confined, where.task = task.bound.needs_card, confined, spec
    share = round(demand.count * WHOLE) or WHOLE
    millicpus = round(demand.cpus * 1000)
    model = needs.device_model if devices else None
    return Shape(
        devices, share, spec.gang_size, millicpus, demand.memory_bytes, where, 0.0, needs.node, model
    )


def shape_on(slots: Collection[Slot], demand: Demand, members: int = 1) -> Shape:
    """What a demand takes on any of these slots, which are all accelerators or all not."""
    slot = next(iter(slots))
    held = slot.node.reservations
    share = math.ceil(held.share(slot.device.id, demand) * WHOLE - 1e-6)
    return Shape(
        1 + len(demand.others) if slot.is_accelerator else 0,
        share or WHOLE,
        members,
        math.ceil(demand.cpus * 1000 - 1e-6),
        max(one.node.reservations.on_host(one.device.id, demand) for one in slots),
        frozenset(slots),
        0.0 if slot.is_accelerator else demand.count * slot.node.profile.cpus,
        device_bytes=demand.device_memory_bytes if slot.is_accelerator else 0,
    )


def width(shape: Shape) -> int:
    """The number of slots that a `shape_on` was made for."""
    assert isinstance(shape.where, frozenset)
    return len(shape.where)


def amended(shape: Shape, removed: Collection[Slot], added: Collection[Slot], demand: Demand) -> Shape:
    """A `shape_on` without some of its slots, and with others of their kind."""
    assert isinstance(shape.where, frozenset)
    memory_bytes = max(shape.memory_bytes, shape_on(added, demand).memory_bytes if added else 0)
    return shape._replace(memory_bytes=memory_bytes, where=shape.where.difference(removed).union(added))


def allocation_of(attempt: Attempt, host: Host) -> Allocation:
    ids = (attempt.slot.device.id, *attempt.demand.others)
    slots = attempt.slot.node.accelerators
    return Allocation(host, tuple(index for index, slot in enumerate(slots) if slot.device.id in ids))


def place_of(task: TaskState, node: Node, devices: Sequence[int]) -> tuple[Slot, Demand]:
    """The inverse of `allocation_of`."""
    if not devices:
        return node.slots[0], task.bound.demand
    first, *others = (node.accelerators[index] for index in sorted(devices))
    return first, replace(task.bound.demand, others=tuple(slot.device.id for slot in others))
