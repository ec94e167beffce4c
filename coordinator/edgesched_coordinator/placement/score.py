"""The score of a task on a slot: the predicted milliseconds until its result reaches whoever wants it.

It is the sum of `TERMS`. To add a term, write a function like `_run`, and give it a row there.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from edgesched._protocol.commands import Checkpoint
from edgesched._protocol.data import Holding
from edgesched._protocol.kernels import Variant
from edgesched._protocol.wire import Source
from edgesched._spec import limits
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Node, Slot, preference_ms
from edgesched_coordinator.tasks.state import Score, TaskState

_HOT_C = 80.0
_HOLDERS_TRIED = 4
_MOST_INCOMING = 256
_LATE_S = 0.5  # a blob that is this overdue is no longer taken to be on its way


class Consumer(NamedTuple):
    """A task that will read the outputs of the one being scored."""

    size_bytes: int
    places: list[tuple[Slot, float]]  # each with how much longer it takes there than at its best

    def wait_ms(self, origin: Slot, cluster: ClusterState) -> float:
        """What it loses, at best, if the outputs are made there."""
        return min(ms + handover_ms(self.size_bytes, origin, place, cluster) for place, ms in self.places)


Blob = Holding | Variant | Checkpoint
Ranked = list[tuple[Score, Slot]]  # the best first


def source(digest: str, size_bytes: int, node: str, cluster: ClusterState) -> Source:
    """The nodes to fetch a blob from, the quickest first."""
    copies = cluster.catalog.copies(digest)
    names = sorted(copies, key=lambda name: (cluster.links.fetch_ms(name, node, size_bytes), name))
    return Source(digest, size_bytes, tuple(cluster.nodes[name].holder() for name in names[:_HOLDERS_TRIED]))


def send_for(blob: Blob, node: Node, cluster: ClusterState, now: float) -> Source:
    """Where the node is to fetch a blob from. From now on, the blob counts as on its way there."""
    if node.name not in cluster.catalog.copies(blob.digest):
        node.incoming[blob.digest] = now + _arrival_ms(blob, node, cluster, now) / 1000
        if len(node.incoming) > _MOST_INCOMING:
            del node.incoming[next(iter(node.incoming))]
    return source(blob.digest, blob.size_bytes, node.name, cluster)


def _arrival_ms(blob: Blob, node: Node, cluster: ClusterState, now: float) -> float:
    """Until a blob is on the node's disk."""
    links, total_ms, holder = cluster.links, 0.0, node.name
    if not (copies := cluster.catalog.copies(blob.digest)):
        return 0.0
    if node.name not in copies:
        if now < (due_at := node.incoming.get(blob.digest, -math.inf)) + _LATE_S:
            return max(0.0, due_at - now) * 1000
        total_ms, holder = min((links.fetch_ms(name, node.name, blob.size_bytes), name) for name in copies)
        links.want(holder, node.name, blob.size_bytes)
    for slot in cluster.nodes[holder].slots:
        if slot.resident.get(blob.digest) is False:  # it must be read back first
            return total_ms + cluster.costs.bus_ms(slot.device, blob.size_bytes)
    return total_ms


def input_ms(held: Holding, slot: Slot, cluster: ClusterState, now: float, *, resident: bool) -> float:
    """To bring a blob to the slot's node, and if `resident`, on into its device."""
    if resident and held.digest in slot.resident:
        return 0.0
    bus_ms = cluster.costs.bus_ms(slot.device, held.size_bytes) if resident else 0.0
    return bus_ms + _arrival_ms(held, slot.node, cluster, now)


def handover_ms(size_bytes: int, origin: Slot, slot: Slot, cluster: ClusterState) -> float:
    """To bring an output that is yet to be made from one device to another."""
    if origin is slot:
        return 0.0
    buses_ms = cluster.costs.bus_ms(origin.device, size_bytes) + cluster.costs.bus_ms(slot.device, size_bytes)
    return buses_ms + cluster.links.fetch_ms(origin.node.name, slot.node.name, size_bytes)


def busy_ms(task: TaskState, slot: Slot, predicted: Score, cluster: ClusterState) -> float:
    """How long the task keeps a warm slot from the next one."""
    size = task.bound.output_bytes
    report_ms = cluster.links.message_ms(slot.node.name, size if size <= limits.INLINE_BYTES else 0)
    return predicted.terms_ms["transfer"] + predicted.terms_ms["run"] + report_ms


def _queue(task: TaskState, slot: Slot, cluster: ClusterState, now: float) -> float:
    wait_ms = slot.wait_ms(task, now)
    if slot.board and slot.parked:
        load_ms = cluster.costs.warmup_ms(task, slot.device)
        wait_ms += slot.board.queue_ms(task, cluster.image(task, slot), load_ms, now)
    return wait_ms


def _inputs_ms(task: TaskState, slot: Slot, cluster: ClusterState, now: float) -> float:
    """The next task's inputs move while the present one runs, but no faster while its own are moving."""
    blobs = {held.digest: held for held in task.bound.blobs.values()}.values()
    total_ms = sum(input_ms(held, slot, cluster, now, resident=task.traits.on_device) for held in blobs)
    if not total_ms or slot.fits(task.bound.demand) or not slot.is_next(task, now):
        return total_ms
    running = (one for one in slot.node.attempts.values() if one.slot is slot and not one.task.traits.batch)
    overlaps_ms = (min(one.remaining_ms(now), cluster.costs.run_ms(one.task, slot.device)) for one in running)
    return max(0.0, total_ms - min(overlaps_ms, default=0.0))


def _transfer(task: TaskState, slot: Slot, cluster: ClusterState, now: float) -> float:
    links, node, on_device = cluster.links, slot.node.name, task.traits.on_device
    total_ms = links.message_ms(node, task.bound.inline_bytes)
    if task.bound.blobs:
        total_ms += _inputs_ms(task, slot, cluster, now)
    if cluster.kernels and (pick := cluster.programs.pick(task, slot.device)):
        total_ms += _arrival_ms(pick.variant, slot.node, cluster, now)
    if not slot.device.shares_host_memory:
        # A kept output stays on the device. What a function moves is its own affair.
        copied_bytes = task.bound.inline_buffer_bytes + task.bound.output_bytes
        moved = copied_bytes if on_device else task.bound.demand.device_memory_bytes
        total_ms += cluster.costs.bus_ms(slot.device, moved) + on_device * cluster.costs.trip_ms(slot.device)
    return total_ms


def _warmup(task: TaskState, slot: Slot, cluster: ClusterState, now: float) -> float:
    if (slot.device.id, task.account, cluster.programs.program(task, slot.device)) in slot.node.warm:
        return 0.0
    return cluster.costs.warmup_ms(task, slot.device)


def _run(task: TaskState, slot: Slot, cluster: ClusterState, now: float) -> float:
    return cluster.costs.run_ms(task, slot.device)


def _reply(
    task: TaskState, slot: Slot, cluster: ClusterState, now: float, consumers: Sequence[Consumer] = ()
) -> float:
    links, node, size = cluster.links, slot.node.name, task.bound.output_bytes
    handed_ms = 0.0
    for consumer in consumers:
        handed_ms += consumer.wait_ms(slot, cluster) / len(consumers)
    if (near := task.spec.near) is not None:
        links.want(node, near, size)
        return handed_ms + links.rtt_ms(node, near) + links.carry_ms(node, near, size)
    # The report goes through the coordinator, with the outputs if they are small.
    if size <= limits.INLINE_BYTES:
        return handed_ms + links.message_ms(node, size)
    report_ms = links.message_ms(node, 0)
    if consumers:  # they want it, more likely than the client
        return handed_ms + report_ms
    reader = task.client_node or links.coordinator
    links.want(node, reader, size)
    return report_ms + links.fetch_ms(node, reader, size)


def _penalty(task: TaskState, slot: Slot, cluster: ClusterState, now: float) -> float:
    total_ms = preference_ms(task.spec, slot.node) if task.spec.prefer or task.spec.avoid else 0.0
    load = slot.node.load.devices.get(slot.device.id)
    if load and load.temperature_c is not None and load.temperature_c > _HOT_C:
        # A hot device throttles: at 100 C it counts as half as fast.
        total_ms += _run(task, slot, cluster, now) * (load.temperature_c - _HOT_C) / 20
    if slot.board and slot.board.is_in_demand(now) and task.traits.on_device:
        total_ms += _warmup(task, slot, cluster, now)  # the present image will have to be loaded again
    if (tariffs := cluster.tariffs).is_weighed:
        share = task.bound.demand.cpus / slot.node.profile.cpus if slot.host else task.bound.demand.count
        bill = tariffs.bill(tariffs.of(slot.node.name), now, now + _run(task, slot, cluster, now) / 1000)
        total_ms += share * max(0.0, tariffs.worth_ms(bill))  # or a negative price would reward a slow run
    return total_ms


TERMS: dict[str, Callable[[TaskState, Slot, ClusterState, float], float]] = {
    "queue": _queue,
    "transfer": _transfer,
    "warmup": _warmup,
    "run": _run,
    "reply": _reply,
    "penalty": _penalty,
}


def score(
    task: TaskState, slot: Slot, cluster: ClusterState, now: float, consumers: Sequence[Consumer] = ()
) -> Score:
    terms = TERMS
    if consumers:
        terms = {**TERMS, "reply": partial(_reply, consumers=consumers)}
    terms_ms = {}
    for name, term in terms.items():
        terms_ms[name] = term(task, slot, cluster, now)
    return Score(sum(terms_ms.values()), slot.device.id, terms_ms)
