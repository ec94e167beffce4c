"""The score of a task on a slot: the predicted milliseconds until its result reaches whoever wants it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from edgesched import _limits
from edgesched._advert import Device
from edgesched._library import Kernel
from edgesched._wire import Source
from edgesched_coordinator.catalog import Catalog
from edgesched_coordinator.costs import Costs
from edgesched_coordinator.entry import Entry
from edgesched_coordinator.links import Links
from edgesched_coordinator.nodes import Node, Slot
from edgesched_coordinator.programs import Programs

PREFERENCE_MS = 2000.0  # more than most builds take, so a preferred node wins even when it is cold
_BUS_BYTES_PER_MS = 8e6
_HOT_C = 80.0
_HOLDERS_TRIED = 4


@dataclass
class Facts:
    """What the coordinator knows of the mesh."""

    links: Links
    nodes: dict[str, Node] = field(default_factory=dict)
    catalog: Catalog = field(default_factory=Catalog)
    kernels: dict[str, Kernel] = field(default_factory=dict)  # added, or added and removed
    expected: dict[str, float] = field(default_factory=dict)  # nodes that may be back soon, and until when

    def __post_init__(self) -> None:
        self.programs = Programs(self.kernels)
        self.costs = Costs(self.programs)

    def has_file(self, entry: Entry, device: Device) -> bool:
        """False if the task would run a variant there whose file is on no node that is up."""
        pick = self.programs.pick(entry.task, device)
        return pick is None or bool(self.catalog.copies(pick.variant.digest))

    def expects_nodes_until(self) -> float:
        """Until then, an answer of "not here" could be wrong."""
        return max(self.expected.values(), default=0.0)


class Score(NamedTuple):
    total_ms: float
    device: str
    terms_ms: tuple[float, ...]  # in the order of TERMS

    def term(self, name: str) -> float:
        return self.terms_ms[_INDEX[name]]


def sources(digest: str, size_bytes: int, node: str, facts: Facts) -> list[str]:
    """The nodes to fetch a blob from, the quickest first."""
    copies = facts.catalog.copies(digest)
    ranked = sorted(copies, key=lambda holder: (facts.links.fetch_ms(holder, node, size_bytes), holder))
    return ranked[:_HOLDERS_TRIED]


def source(digest: str, size_bytes: int, node: str, facts: Facts) -> Source:
    names = sources(digest, size_bytes, node, facts)
    return Source(digest, size_bytes, tuple(facts.nodes[name].holder() for name in names))


def _queue(entry: Entry, slot: Slot, facts: Facts, now: float) -> float:
    return slot.wait_ms(entry, now)


def _fetch_ms(digest: str, size_bytes: int, node: str, facts: Facts) -> float:
    if node not in facts.catalog.copies(digest):
        for holder in sources(digest, size_bytes, node, facts)[:1]:
            facts.links.want(holder, node, size_bytes)
            return facts.links.fetch_ms(holder, node, size_bytes)
    return 0.0


def _transfer(entry: Entry, slot: Slot, facts: Facts, now: float) -> float:
    links, node = facts.links, slot.node.name
    total_ms = links.rtt_ms(links.coordinator, node) / 2
    total_ms += links.carry_ms(links.coordinator, node, entry.inline_bytes)
    for held in entry.blobs.values():
        total_ms += _fetch_ms(held.digest, held.size_bytes, node, facts)
    if pick := facts.programs.pick(entry.task, slot.device):
        total_ms += _fetch_ms(pick.variant.digest, pick.variant.size_bytes, node, facts)
    if not slot.device.shares_host_memory:
        total_ms += entry.demand.device_memory_bytes / _BUS_BYTES_PER_MS
    return total_ms


def _warmup(entry: Entry, slot: Slot, facts: Facts, now: float) -> float:
    if (slot.device.id, entry.account, facts.programs.program(entry, slot.device)) in slot.node.warm:
        return 0.0
    return facts.costs.warmup_ms(entry, slot.device)


def _run(entry: Entry, slot: Slot, facts: Facts, now: float) -> float:
    return facts.costs.run_ms(entry, slot.device)


def _reply(entry: Entry, slot: Slot, facts: Facts, now: float) -> float:
    links, node, size = facts.links, slot.node.name, entry.output_bytes
    if (near := entry.task.near) is not None:
        links.want(node, near, size)
        return links.rtt_ms(node, near) + links.carry_ms(node, near, size)
    # The report goes through the coordinator, with the outputs if they are small.
    report_ms = links.rtt_ms(node, links.coordinator) / 2
    if size <= _limits.INLINE_BYTES:
        return report_ms + links.carry_ms(node, links.coordinator, size)
    reader = entry.client_node or links.coordinator
    links.want(node, reader, size)
    return report_ms + links.fetch_ms(node, reader, size)


def preference_ms(entry: Entry, node: Node) -> float:
    task, labels = entry.task, node.profile.labels
    if not (task.prefer or task.avoid):
        return 0.0
    unmet = sum(labels.get(key) != value for key, value in task.prefer.items())
    unmet += sum(labels.get(key) == value for key, value in task.avoid.items())
    return unmet * PREFERENCE_MS


def _penalty(entry: Entry, slot: Slot, facts: Facts, now: float) -> float:
    total_ms = preference_ms(entry, slot.node)
    load = slot.node.load.devices.get(slot.device.id)
    if load and load.temperature_c is not None and load.temperature_c > _HOT_C:
        # A hot device throttles: at 100 C it counts as half as fast.
        total_ms += _run(entry, slot, facts, now) * (load.temperature_c - _HOT_C) / 20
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
