"""Where tasks wait for any device: a lane for each service and set of hard limits."""

import heapq
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice

from edgesched import _limits
from edgesched_coordinator.entry import Entry
from edgesched_coordinator.fit import lane_key, mismatch, shortfall, slots_for
from edgesched_coordinator.nodes import Node, Slot
from edgesched_coordinator.score import Facts, preference_ms

CANDIDATES = 16
_IDLE_LANES = 256
_TIDY_EVERY = 1024


@dataclass(slots=True, eq=False)
class Lane:
    slots: dict[Slot, None]  # of nodes up or down
    models: list[Slot]  # one of each model of device, of nodes that are up
    on_cpu: bool  # none of them is an accelerator
    waiting: list[tuple[tuple[float, ...], int, Entry]] = field(default_factory=list)  # a heap

    def head(self) -> Entry | None:
        while self.waiting and self.waiting[0][1] != self.waiting[0][2].ticket:  # it has left
            heapq.heappop(self.waiting)
        return self.waiting[0][2] if self.waiting else None


class Lanes:
    def __init__(self, facts: Facts) -> None:
        self.busy: dict[Lane, None] = {}
        self.gate: Callable[[Entry, Slot], bool] | None = None  # whether fair share lets it start there now
        self._facts = facts
        self._lanes: dict[Hashable, Lane] = {}
        self._tickets = count(1)
        self._moves = count(1)

    def of(self, entry: Entry) -> Lane:
        key = entry.lane = entry.lane or lane_key(entry)
        lane = self._lanes.get(key)
        if lane is None:
            if len(self._lanes) > len(self.busy) + _IDLE_LANES:
                self._lanes = {key: lane for key, lane in self._lanes.items() if lane.waiting}
            slots = (slot for node in self._facts.nodes.values() for slot in slots_for(entry, node))
            suited = dict.fromkeys(s for s in slots if mismatch(entry, s, self._facts.programs) is None)
            models = {slot.device.name: slot for slot in reversed(suited) if slot.takes_work}
            on_cpu = not any(slot.is_accelerator for slot in suited)
            lane = self._lanes[key] = Lane(suited, list(models.values())[:CANDIDATES], on_cpu)
        return lane

    def push(self, entry: Entry) -> None:
        """Also moves a task whose order has changed."""
        lane = self.of(entry)
        entry.ticket = next(self._tickets)
        heapq.heappush(lane.waiting, (entry.order, entry.ticket, entry))
        self.busy[lane] = None

    def tidy(self) -> None:
        """Drops the places that tasks have left, so that one which keeps moving up cannot fill its lane."""
        if next(self._moves) % _TIDY_EVERY == 0:
            for lane in self.busy:
                lane.waiting = sorted(place for place in lane.waiting if place[1] == place[2].ticket)

    def empty(self) -> list[Entry]:
        """Forgets which slots suit whom, and returns the tasks that were waiting."""
        waiting = [e for lane in self.busy for _, ticket, e in lane.waiting if ticket == e.ticket]
        self._lanes, self.busy = {}, {}
        return waiting

    def has_room(self, lane: Lane, entry: Entry) -> bool:
        """With every node down it has, so that the task is found to be stranded."""
        if gate := self.gate:
            able = list(_able(entry, lane.slots))
            return not able or any(slot.is_open(entry) and gate(entry, slot) for slot in able)
        for slot in lane.slots:
            if slot.takes_work and slot.is_open(entry):
                return True
        return not lane.models

    def able(self, entry: Entry, now: float) -> list[Slot]:
        """Every slot that could run it, were that free."""
        slots = [s for s in _able(entry, self.of(entry).slots) if self._facts.has_file(entry, s.device)]
        return [slot for slot in slots if not self._is_doubtful(entry, slot, now)] or slots

    def _allowed(self, entry: Entry, slots: Iterable[Slot]) -> Iterator[Slot]:
        gate = self.gate
        return (slot for slot in _able(entry, slots) if gate(entry, slot)) if gate else _able(entry, slots)

    def candidates(self, entry: Entry, now: float) -> list[Slot]:
        """The few slots worth scoring."""
        lane, facts = self.of(entry), self._facts
        has_files = bool(facts.kernels and facts.programs.added(entry.task))
        if len(lane.slots) <= CANDIDATES:
            slots = list(self._allowed(entry, lane.slots))
        else:
            slots = self._shortlist(entry, lane, with_file=has_files)
            slots = slots or self._shortlist(entry, lane, with_file=False)
        if len(slots) < 2:
            return slots
        if has_files:  # with no file for any of them, it goes on to be refused where it would start
            slots = [slot for slot in slots if facts.has_file(entry, slot.device)] or slots
        # A doubtful slot is better than none.
        return [slot for slot in slots if not self._is_doubtful(entry, slot, now)] or slots

    def _is_doubtful(self, entry: Entry, slot: Slot, now: float) -> bool:
        if slot in entry.failed_on or slot.suspicion.is_aside(now):
            return True
        if not entry.blobs and entry.output_bytes <= _limits.INLINE_BYTES:
            return False
        copies, node = self._facts.catalog.copies, slot.node
        to_disk = entry.output_bytes if entry.output_bytes > _limits.INLINE_BYTES else 0
        for held in entry.blobs.values():
            to_disk += 0 if node.name in copies(held.digest) else held.size_bytes
        return to_disk > 0 and to_disk + _limits.SPARE_DISK_BYTES > node.load.disk_free_bytes

    def _shortlist(self, entry: Entry, lane: Lane, *, with_file: bool) -> list[Slot]:
        """For a lane of many slots."""

        def able(slots: Iterable[Slot]) -> Iterator[Slot]:
            found = self._allowed(entry, slots)
            return (s for s in found if self._facts.has_file(entry, s.device)) if with_file else found

        half = CANDIDATES // 2
        drawn = (slot for node in self._drawn_to(entry) for slot in node.slots if slot in lane.slots)
        liked: Iterable[Slot] = lane.slots
        if entry.task.prefer or entry.task.avoid:
            liked = sorted(liked, key=lambda slot: preference_ms(entry.task, slot.node))
        chosen = dict.fromkeys([*islice(able(drawn), half), *islice(able(liked), 1)])
        if len(lane.models) > 1:  # one GPU among a hundred CPUs must still be seen
            quickest = sorted(able(lane.models), key=lambda s: self._facts.costs.run_ms(entry, s.device))
            for model in quickest[: half // 2]:
                alike = able(slot for slot in liked if slot.device.name == model.device.name)
                chosen[next((slot for slot in alike if slot.is_free(entry)), model)] = None
        free = (slot for slot in able(liked) if slot.is_free(entry))
        return list(chosen | dict.fromkeys(islice(free, min(half - 1, CANDIDATES - len(chosen)))))

    def _drawn_to(self, entry: Entry) -> Iterator[Node]:
        """The nodes that have an edge: the data, the reader, or the program built."""
        facts = self._facts
        names = [entry.task.near, entry.client_node]
        for held in sorted(entry.blobs.values(), key=lambda held: -held.size_bytes):
            names += sorted(facts.catalog.copies(held.digest))[:3]
        yield from (facts.nodes[name] for name in dict.fromkeys(names) if name in facts.nodes)
        program = facts.programs.program
        yield from (
            node
            for node in facts.nodes.values()
            if node.warm
            and any((d.id, entry.account, program(entry, d)) in node.warm for d in node.profile.devices)
        )


def _able(entry: Entry, slots: Iterable[Slot]) -> Iterator[Slot]:
    return (slot for slot in slots if slot.takes_work and shortfall(entry, slot) is None)
