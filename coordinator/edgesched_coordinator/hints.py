"""Tells nodes what waiting tasks will want: data to move early, and outputs that must not be evicted."""

from collections import Counter
from collections.abc import Callable, Iterable

from edgesched._data import Holding
from edgesched._task import Report
from edgesched._wire import Needed, Prefetch
from edgesched_coordinator.effects import Effect, Send
from edgesched_coordinator.entry import Entry
from edgesched_coordinator.nodes import Slot
from edgesched_coordinator.onward import places_of
from edgesched_coordinator.placement import Placement
from edgesched_coordinator.score import Facts, send_for

_EARLY_AWAITED = 4  # with more tasks yet to end, where their reader will run is too unsure
_AT_ONCE = 64  # while no more refs than this are named, a new one does not wait for the next tick


class Hints:
    def __init__(self, facts: Facts, placement: Placement, emit: Callable[[Effect], None]) -> None:
        self._facts = facts
        self._placement = placement
        self._emit = emit
        self._named: dict[Entry, list[str]] = {}  # the refs of unfinished tasks that may be evictable
        self._refs: Counter[str] = Counter()
        self._changed = False
        self._urgent = False
        self._movers: set[Entry] = set()  # waiting tasks with blobs or a file, and no hint yet
        self._moved = False  # whether the next in line may have changed

    def note_refs(self, entry: Entry) -> None:
        """Call whenever a task comes to name other data."""
        holding = self._facts.catalog.holding
        refs = [
            arg.ref
            for arg in entry.task.args
            if arg.ref
            and arg.ref.startswith("data-")
            and ((held := holding(arg.ref)) is None or held.is_evictable)
        ]
        if refs and refs != self._named.get(entry):
            self._release(entry)
            self._named[entry] = refs
            self._refs.update(refs)
            self._changed = self._urgent = True

    def made(self, report: Report, reader: Entry, now: float) -> None:
        """Starts a task's outputs on their way to a reader that still waits for others."""
        refs = {output.ref for output in report.outputs if output.ref} & {arg.ref for arg in reader.task.args}
        blobs = [held for ref in sorted(refs) if (held := self._facts.catalog.holding(ref))]
        if blobs and len(reader.awaited) <= _EARLY_AWAITED:
            places = places_of(reader, None, self._placement.lanes, self._facts, now)
            if places:
                self._prefetch(reader, min(places, key=lambda place: place[1])[0], blobs, now)

    def queued(self, entry: Entry) -> None:
        if entry.blobs or self._facts.programs.added(entry.task):
            self._movers.add(entry)
            self._moved = True

    def started(self, entry: Entry) -> None:
        self._movers.discard(entry)
        self._moved = True

    def ended(self, entry: Entry) -> None:
        self._movers.discard(entry)
        if entry in self._named:
            self._release(entry)

    def node_joined(self) -> None:
        self._changed = True

    def send(self, now: float) -> None:
        if self._urgent:
            self._urgent = False
            if len(self._refs) <= _AT_ONCE:
                self.send_needed()
        if self._moved and self._movers:
            self._moved = False
            for entry in self._placement.next_in_line():
                if entry in self._movers and (slot := entry.slot or self._likely(entry, now)):
                    self._movers.remove(entry)
                    self._prefetch(entry, slot, entry.blobs.values(), now)

    def send_needed(self) -> None:
        if not self._changed:
            return
        self._changed = False
        catalog = self._facts.catalog
        needed: dict[str, set[str]] = {}
        for ref in self._refs:
            if (held := catalog.holding(ref)) and held.is_evictable:
                for name in catalog.holders(ref):
                    needed.setdefault(name, set()).add(held.digest)
        for node in self._facts.nodes.values():
            digests = tuple(sorted(needed.get(node.name, ())))
            if node.up and digests != node.needed:
                node.needed = digests
                self._emit(Send(node.name, Needed(digests)))

    def _release(self, entry: Entry) -> None:
        for ref in self._named.pop(entry, ()):
            self._changed = True
            self._refs[ref] -= 1
            if not self._refs[ref]:
                del self._refs[ref]

    def _likely(self, entry: Entry, now: float) -> Slot | None:
        return next((slot for _, slot in self._placement.rank(entry, now)), None)

    def _prefetch(self, entry: Entry, slot: Slot, blobs: Iterable[Holding], now: float) -> None:
        facts, node, device = self._facts, slot.node, slot.device
        copies = facts.catalog.copies
        on_device = entry.task.kind == "opencl" and not device.shares_host_memory
        inputs, files = {}, []
        for held in (held for held in blobs if copies(held.digest)):
            if on_device and held.digest not in slot.resident:
                inputs[held.ref] = send_for(held.digest, held.size_bytes, node, facts, now)
            elif node.name not in copies(held.digest):
                files.append(send_for(held.digest, held.size_bytes, node, facts, now))
        if (pick := facts.programs.pick(entry, device)) and facts.has_file(entry, device):
            variant = pick.variant
            if node.name not in copies(variant.digest):
                files.append(send_for(variant.digest, variant.size_bytes, node, facts, now))
        if inputs or files:
            self._emit(Send(node.name, Prefetch(device.id, entry.account, inputs, tuple(files))))
