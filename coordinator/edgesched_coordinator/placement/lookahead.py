"""Looks one step ahead in a graph: where the tasks that read a task's outputs could run, and how soon."""

import heapq
from itertools import islice

from edgesched._spec.dtypes import size_bytes
from edgesched._text import split_output_ref
from edgesched_coordinator.placement.queues import TaskQueues
from edgesched_coordinator.placement.score import Consumer, handover_ms, input_ms
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Slot
from edgesched_coordinator.tasks.state import TaskState

_CONSUMERS = 3
_LOOKED_AT = 16  # dependents, and inputs of each
_LEAST_BYTES = 64 << 10  # less costs about the same to move anywhere


def handed_bytes(task: TaskState, dependent: TaskState) -> int:
    """How much of a task's outputs another reads, as far as their shapes are known."""
    outputs = [arg for arg in task.spec.args if arg.mode in ("out", "inout")]
    total = 0
    for arg in dependent.spec.args:
        named = split_output_ref(arg.ref) if arg.ref else None
        if named and named[0] == task.spec.id and named[1] < len(outputs):
            output = outputs[named[1]]
            if output.dtype and output.shape is not None:
                total += size_bytes(output.dtype, output.shape)
    return total


def consumers_of(
    task: TaskState, queues: TaskQueues, cluster: ClusterState, now: float
) -> tuple[Consumer, ...]:
    """Those of its dependents that have the longest way to go."""
    readers = [
        (dependent, size)
        for dependent in islice(task.graph.dependents, _LOOKED_AT)
        if not dependent.report and (size := handed_bytes(task, dependent)) >= _LEAST_BYTES
    ]
    consumers = []
    for dependent, size in heapq.nlargest(_CONSUMERS, readers, key=lambda reader: reader[0].queue.path_ms):
        places = places_of(dependent, task, queues, cluster, now)
        if places:
            consumers.append(Consumer(size, places))
    return tuple(consumers)


def places_of(
    dependent: TaskState, task: TaskState | None, queues: TaskQueues, cluster: ClusterState, now: float
) -> list[tuple[Slot, float]]:
    """How much longer it would take on each slot than on the best, leaving out the outputs of `task`."""
    named = islice((arg.ref for arg in dependent.spec.args if arg.ref), _LOOKED_AT)
    stored = [held for ref in named if (held := cluster.catalog.holding(ref))]
    coming = [
        (origin, size)
        for other in dependent.graph.earlier[:_LOOKED_AT]
        if other is not task
        and (origin := cluster.slot_of(other))
        and (size := handed_bytes(other, dependent))
    ]
    places = []
    for slot in queues.candidates(dependent, now):
        others_ms = sum(input_ms(held, slot, cluster, now, resident=True) for held in stored)
        others_ms += sum(handover_ms(size, origin, slot, cluster) for origin, size in coming)
        places.append((slot, others_ms + cluster.costs.run_ms(dependent, slot.device)))
    least_ms = min((ms for _, ms in places), default=0.0)
    return [(slot, ms - least_ms) for slot, ms in places]
