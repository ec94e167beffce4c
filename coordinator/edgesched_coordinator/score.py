"""The score of a task on a slot: the predicted milliseconds until its result reaches whoever wants it."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from edgesched import _limits
from edgesched._advert import Device
from edgesched._data import Holding
from edgesched._library import Kernel
from edgesched._models import Model, Outcome
from edgesched._policy import NO_POLICY
from edgesched._task import Task
from edgesched._wire import Source
from edgesched_coordinator.boards import Image
from edgesched_coordinator.catalog import Catalog
from edgesched_coordinator.costs import Costs
from edgesched_coordinator.election import stagger_s
from edgesched_coordinator.entry import Entry
from edgesched_coordinator.links import Links
from edgesched_coordinator.nodes import Node, Slot
from edgesched_coordinator.programs import Programs
from edgesched_coordinator.sharing.tariffs import Tariffs

PREFERENCE_MS = 2000.0  # more than most builds take, so a preferred node wins even when it is cold
_HOT_C = 80.0
_HOLDERS_TRIED = 4
_MOST_INCOMING = 256
_LATE_S = 0.5  # a blob that is this overdue is no longer taken to be on its way
_RETURN_MARGIN = 2  # times the stagger of a node, since it may then have to queue


@dataclass
class Facts:
    """What the coordinator knows of the mesh."""

    links: Links
    nodes: dict[str, Node] = field(default_factory=dict)
    catalog: Catalog = field(default_factory=Catalog)
    kernels: dict[str, Kernel] = field(default_factory=dict)  # added, or added and removed
    models: dict[str, Model] = field(default_factory=dict)  # deployed, or deployed and removed
    expected: dict[str, float] = field(default_factory=dict)  # nodes that may be back soon, and until when
    late_s: dict[str, float] = field(default_factory=dict)  # of those: how much of that is for holding back
    tariffs: Tariffs = field(default_factory=lambda: Tariffs(NO_POLICY))  # and with them, the policy
    drains: set[str] = field(default_factory=set)  # the nodes that an operator has drained
    # By model: how its requests have ended.
    outcomes: defaultdict[str, Counter[Outcome]] = field(default_factory=lambda: defaultdict(Counter))
    era: int = 0  # rises whenever a node joins or leaves

    def __post_init__(self) -> None:
        self.programs = Programs(self.kernels)
        self.costs = Costs(self.programs)

    def image(self, entry: Entry, slot: Slot) -> Image:
        return entry.account, self.programs.program(entry, slot.device)

    def has_file(self, entry: Entry, device: Device) -> bool:
        """False if the task would run a variant there whose file is on no node that is up."""
        pick = self.programs.pick(entry, device)
        return pick is None or bool(self.catalog.copies(pick.variant.digest))

    def expect(self, names: Iterable[str], until: float) -> None:
        """Junior nodes of a large mesh hold back before they return, and so are given longer."""
        starts = sorted(node.profile.started_at for node in self.nodes.values())
        for name in names:
            seniors = bisect_left(starts, self.nodes[name].profile.started_at)
            self.late_s[name] = _RETURN_MARGIN * stagger_s(seniors)
            self.expected[name] = until + self.late_s[name]

    def stop_expecting(self, name: str) -> None:
        self.expected.pop(name, None)
        self.late_s.pop(name, None)

    def expects_nodes_until(self) -> float:
        """Until then, an answer of "not here" could be wrong."""
        return max(self.expected.values(), default=0.0)


class Score(NamedTuple):
    total_ms: float
    device: str
    terms_ms: tuple[float, ...]  # in the order of TERMS

    def term(self, name: str) -> float:
        return self.terms_ms[_INDEX[name]]


Ranked = list[tuple[Score, Slot]]  # the best first


def sources(digest: str, size_bytes: int, node: str, facts: Facts) -> list[str]:
    """The nodes to fetch a blob from, the quickest first."""
    copies = facts.catalog.copies(digest)
    ranked = sorted(copies, key=lambda holder: (facts.links.fetch_ms(holder, node, size_bytes), holder))
    return ranked[:_HOLDERS_TRIED]


def source(digest: str, size_bytes: int, node: str, facts: Facts) -> Source:
    names = sources(digest, size_bytes, node, facts)
    return Source(digest, size_bytes, tuple(facts.nodes[name].holder() for name in names))


def send_for(digest: str, size_bytes: int, node: Node, facts: Facts, now: float) -> Source:
    """Where the node is to fetch a blob from. From now on, the blob counts as on its way there."""
    if node.name not in facts.catalog.copies(digest):
        node.incoming[digest] = now + _arrival_ms(digest, size_bytes, node, facts, now) / 1000
        if len(node.incoming) > _MOST_INCOMING:
            del node.incoming[next(iter(node.incoming))]
    return source(digest, size_bytes, node.name, facts)


def _fetch_ms(digest: str, size_bytes: int, holder: str, node: Node, facts: Facts, now: float) -> float:
    if holder != node.name and now < (due_at := node.incoming.get(digest, -math.inf)) + _LATE_S:
        return max(0.0, due_at - now) * 1000
    facts.links.want(holder, node.name, size_bytes)
    total_ms = facts.links.fetch_ms(holder, node.name, size_bytes)
    for slot in facts.nodes[holder].slots:
        if slot.resident.get(digest) is False:  # it must be read back first
            return total_ms + facts.costs.bus_ms(slot.device, size_bytes)
    return total_ms


def _arrival_ms(digest: str, size_bytes: int, node: Node, facts: Facts, now: float) -> float:
    """Until a blob is on the node's disk."""
    is_here = node.name in facts.catalog.copies(digest)
    holders = [node.name] if is_here else sources(digest, size_bytes, node.name, facts)
    return _fetch_ms(digest, size_bytes, holders[0], node, facts, now) if holders else 0.0


def input_ms(held: Holding, slot: Slot, facts: Facts, now: float, *, resident: bool) -> float:
    """To bring a blob to the slot's node, and if `resident`, on into its device."""
    if resident and held.digest in slot.resident:
        return 0.0
    bus_ms = facts.costs.bus_ms(slot.device, held.size_bytes) if resident else 0.0
    return bus_ms + _arrival_ms(held.digest, held.size_bytes, slot.node, facts, now)


def handover_ms(size_bytes: int, origin: Slot, slot: Slot, facts: Facts) -> float:
    """To bring an output that is yet to be made from one device to another."""
    if origin is slot:
        return 0.0
    buses_ms = facts.costs.bus_ms(origin.device, size_bytes) + facts.costs.bus_ms(slot.device, size_bytes)
    return buses_ms + facts.links.fetch_ms(origin.node.name, slot.node.name, size_bytes)


def busy_ms(entry: Entry, slot: Slot, predicted: Score, facts: Facts) -> float:
    """How long the task keeps a warm slot from the next one."""
    size = entry.output_bytes
    report_ms = facts.links.message_ms(slot.node.name, size if size <= _limits.INLINE_BYTES else 0)
    return predicted.term("transfer") + predicted.term("run") + report_ms


def _queue(entry: Entry, slot: Slot, facts: Facts, now: float) -> float:
    wait_ms = slot.wait_ms(entry, now)
    if slot.board and slot.parked:
        load_ms = facts.costs.warmup_ms(entry, slot.device)
        wait_ms += slot.board.queue_ms(entry, facts.image(entry, slot), load_ms, now)
    return wait_ms


def _overlap_ms(entry: Entry, slot: Slot, facts: Facts, now: float) -> float:
    """The next task's inputs move while the present one runs, but no faster while its own are moving."""
    if slot.fits(entry.demand) or not slot.is_next(entry):
        return 0.0
    running = (
        attempt for attempt in slot.node.attempts.values() if attempt.slot is slot and not attempt.is_command
    )
    return min(
        (min(a.remaining_ms(now), facts.costs.run_ms(a.entry, slot.device)) for a in running), default=0.0
    )


def _transfer(entry: Entry, slot: Slot, facts: Facts, now: float) -> float:
    links, node, is_kernel = facts.links, slot.node.name, entry.task.kind == "opencl"
    total_ms = links.message_ms(node, entry.inline_bytes)
    if entry.blobs:
        blobs = {held.digest: held for held in entry.blobs.values()}.values()
        if blobs_ms := sum(input_ms(held, slot, facts, now, resident=is_kernel) for held in blobs):
            total_ms += max(0.0, blobs_ms - _overlap_ms(entry, slot, facts, now))
    if facts.kernels and (pick := facts.programs.pick(entry, slot.device)):
        total_ms += _arrival_ms(pick.variant.digest, pick.variant.size_bytes, slot.node, facts, now)
    if not slot.device.shares_host_memory:
        # A kept output stays on the device. What a function moves is its own affair.
        moved = (
            entry.inline_buffer_bytes + entry.output_bytes if is_kernel else entry.demand.device_memory_bytes
        )
        total_ms += facts.costs.bus_ms(slot.device, moved) + is_kernel * facts.costs.trip_ms(slot.device)
    return total_ms


def _warmup(entry: Entry, slot: Slot, facts: Facts, now: float) -> float:
    if (slot.device.id, entry.account, facts.programs.program(entry, slot.device)) in slot.node.warm:
        return 0.0
    return facts.costs.warmup_ms(entry, slot.device)


def _run(entry: Entry, slot: Slot, facts: Facts, now: float) -> float:
    return facts.costs.run_ms(entry, slot.device)


def _reply(entry: Entry, slot: Slot, facts: Facts, now: float) -> float:
    links, node, size = facts.links, slot.node.name, entry.output_bytes
    onward_ms = 0.0
    for heir in entry.heirs:
        ways_ms = (
            later_ms + handover_ms(heir.size_bytes, slot, place, facts) for place, later_ms in heir.places
        )
        onward_ms += min(ways_ms) / len(entry.heirs)
    if (near := entry.task.near) is not None:
        links.want(node, near, size)
        return onward_ms + links.rtt_ms(node, near) + links.carry_ms(node, near, size)
    # The report goes through the coordinator, with the outputs if they are small.
    if size <= _limits.INLINE_BYTES:
        return onward_ms + links.message_ms(node, size)
    report_ms = links.message_ms(node, 0)
    if entry.heirs:  # they want it, more likely than the client
        return onward_ms + report_ms
    reader = entry.client_node or links.coordinator
    links.want(node, reader, size)
    return report_ms + links.fetch_ms(node, reader, size)


def preference_ms(task: Task, node: Node) -> float:
    labels = node.profile.labels
    unmet = sum(labels.get(key) != value for key, value in task.prefer.items())
    unmet += sum(labels.get(key) == value for key, value in task.avoid.items())
    return unmet * PREFERENCE_MS


def _penalty(entry: Entry, slot: Slot, facts: Facts, now: float) -> float:
    total_ms = preference_ms(entry.task, slot.node) if entry.task.prefer or entry.task.avoid else 0.0
    load = slot.node.load.devices.get(slot.device.id)
    if load and load.temperature_c is not None and load.temperature_c > _HOT_C:
        # A hot device throttles: at 100 C it counts as half as fast.
        total_ms += _run(entry, slot, facts, now) * (load.temperature_c - _HOT_C) / 20
    if slot.board and slot.board.is_in_demand(now) and entry.task.kind == "opencl":
        total_ms += _warmup(entry, slot, facts, now)  # the present image will have to be loaded again
    if (tariffs := facts.tariffs).is_weighed:
        share = entry.demand.cpus / slot.node.profile.cpus if slot.host else entry.demand.count
        bill = tariffs.bill(tariffs.of(slot.node.name), now, now + _run(entry, slot, facts, now) / 1000)
        total_ms += share * max(0.0, tariffs.worth_ms(bill))  # or a negative price would reward a slow run
    return total_ms


TERMS: dict[str, Callable[[Entry, Slot, Facts, float], float]] = {
    "queue": _queue,
    "transfer": _transfer,
    "warmup": _warmup,
    "run": _run,
    "reply": _reply,
    "penalty": _penalty,
}
_INDEX = {name: index for index, name in enumerate(TERMS)}


def score(entry: Entry, slot: Slot, facts: Facts, now: float) -> Score:
    terms = tuple([term(entry, slot, facts, now) for term in TERMS.values()])
    return Score(sum(terms), slot.device.id, terms)
