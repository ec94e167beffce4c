"""Tells nodes what waiting tasks will want: data to move early, and outputs that must not be evicted."""

from collections import Counter
from collections.abc import Collection, Iterable

from edgesched._protocol.data import Holding
from edgesched._protocol.wire import Needed, Prefetch
from edgesched._spec.task import Report
from edgesched_coordinator.effects import Emit, Send
from edgesched_coordinator.placement.lookahead import places_of
from edgesched_coordinator.placement.placement import Placement
from edgesched_coordinator.placement.score import send_for
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Slot
from edgesched_coordinator.tasks.state import TaskState

_EARLY_AWAITED = 4  # with more tasks yet to end, where their reader will run is too unsure
_NEXT = 2  # of a service's tasks that are parked on one slot, how many have their data moved early
_AT_ONCE = 64  # while no more refs than this are named, a new one does not wait for the next tick


class PrefetchHints:
    def __init__(self, cluster: ClusterState, placement: Placement, emit: Emit) -> None:
        self._cluster = cluster
        self._placement = placement
        self._emit = emit
        self._named: dict[TaskState, list[str]] = {}  # the refs of unfinished tasks that may be evictable
        self._refs: Counter[str] = Counter()
        self._changed = False
        self._urgent = False
        self._movers: set[TaskState] = set()  # waiting tasks with blobs or a file, and no hint yet
        self._hinted: dict[TaskState, set[str]] = {}  # the nodes that were told to fetch a task's data
        self._moved = False  # whether the next in line may have changed

    def note_refs(self, task: TaskState) -> None:
        """Call whenever a task comes to name other data."""
        holding = self._cluster.catalog.holding
        refs = [
            arg.ref
            for arg in task.spec.args
            if arg.ref
            and arg.ref.startswith("data-")
            and ((held := holding(arg.ref)) is None or held.is_evictable)
        ]
        if refs and refs != self._named.get(task):
            self._release(task)
            self._named[task] = refs
            self._refs.update(refs)
            self._changed = self._urgent = True

    def made(self, report: Report, reader: TaskState, now: float) -> None:
        """Starts a task's outputs on their way to a reader that still waits for others."""
        refs = {output.ref for output in report.outputs if output.ref} & {arg.ref for arg in reader.spec.args}
        blobs = [held for ref in sorted(refs) if (held := self._cluster.catalog.holding(ref))]
        if blobs and len(reader.graph.awaited) <= _EARLY_AWAITED:
            places = places_of(reader, None, self._placement.queues, self._cluster, now)
            if places:
                self._prefetch(reader, min(places, key=lambda place: place[1])[0], blobs, now)

    def queued(self, task: TaskState) -> None:
        if task.bound.blobs or self._cluster.programs.added(task.spec):
            self._movers.add(task)
            self._moved = True

    def started(self, task: TaskState) -> None:
        self._movers.discard(task)
        self._moved = True

    def hinted(self, task: TaskState) -> Collection[str]:
        return self._hinted.get(task, ())

    def ended(self, task: TaskState) -> None:
        self._hinted.pop(task, None)
        self._movers.discard(task)
        if task in self._named:
            self._release(task)

    def node_joined(self) -> None:
        self._changed = True

    def send(self, now: float) -> None:
        if self._urgent:
            self._urgent = False
            if len(self._refs) <= _AT_ONCE:
                self.send_needed()
        if self._moved and self._movers:
            self._moved = False
            for task in self._placement.next_in_line(_NEXT):
                if task in self._movers and (
                    slot := self._cluster.parked.get(task) or self._likely(task, now)
                ):
                    self._movers.remove(task)
                    self._prefetch(task, slot, task.bound.blobs.values(), now)

    def send_needed(self) -> None:
        if not self._changed:
            return
        self._changed = False
        catalog = self._cluster.catalog
        needed: dict[str, set[str]] = {}
        for ref in self._refs:
            if (held := catalog.holding(ref)) and held.is_evictable:
                for name in catalog.holders(ref):
                    needed.setdefault(name, set()).add(held.digest)
        for node in self._cluster.nodes.values():
            digests = tuple(sorted(needed.get(node.name, ())))
            if node.up and digests != node.needed:
                node.needed = digests
                self._emit(Send(node.name, Needed(digests)))

    def _release(self, task: TaskState) -> None:
        for ref in self._named.pop(task, ()):
            self._changed = True
            self._refs[ref] -= 1
            if not self._refs[ref]:
                del self._refs[ref]

    def _likely(self, task: TaskState, now: float) -> Slot | None:
        return next((slot for _, slot in self._placement.rank(task, now)), None)

    def _prefetch(self, task: TaskState, slot: Slot, blobs: Iterable[Holding], now: float) -> None:
        cluster, node, device = self._cluster, slot.node, slot.device
        copies = cluster.catalog.copies
        on_device = task.traits.on_device and not device.shares_host_memory
        inputs, files = {}, []
        for held in (held for held in blobs if copies(held.digest)):
            if on_device and held.digest not in slot.resident:
                inputs[held.ref] = send_for(held, node, cluster, now)
            elif node.name not in copies(held.digest):
                files.append(send_for(held, node, cluster, now))
        if (pick := cluster.programs.pick(task, device)) and cluster.has_file(task, device):
            variant = pick.variant
            if node.name not in copies(variant.digest):
                files.append(send_for(variant, node, cluster, now))
        if inputs or files:
            self._hinted.setdefault(task, set()).add(node.name)
            self._emit(Send(node.name, Prefetch(device.id, task.account, inputs, tuple(files))))
