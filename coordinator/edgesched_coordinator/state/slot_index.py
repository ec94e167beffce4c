"""Finds slots in a large mesh without looking at each.

A set of slots is an integer with a bit for each, so that two sets of thousands are intersected in one step.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from edgesched._spec.task import Task
from edgesched_coordinator.state.nodes import Node, Slot, preference_ms

_MOST_PREFERENCES = 256


class SlotIndex:
    """Of the nodes that it was given. They keep it up to date with their room and warm programs."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.vacant = 0  # those that have any room
        self.by_model: defaultdict[str, int] = defaultdict(int)
        self.warm: dict[tuple[str, str], int] = {}  # by account and program: all slots of nodes that have it
        self._bits: dict[Slot, int] = {}
        self._programs: dict[Node, set[tuple[str, str]]] = {}
        self._tiers: dict[Hashable, list[int]] = {}
        self._slots: list[Slot] = []
        for node in nodes:
            self._add(node, len(self._slots))

    def replace(self, old: Node | None, new: Node) -> int:
        """Returns the set that the old one's slots were. As many new ones get the same bits."""
        first, freed = len(self._slots), 0
        if old:
            freed = self.set_of(old.slots)
            if len(old.slots) == len(new.slots):
                first = self._bits[old.slots[0]].bit_length() - 1
            self.vacant &= ~freed
            for slot in old.slots:
                self.by_model[slot.device.name] &= ~self._bits.pop(slot)
            for key in self._programs.pop(old):
                if chosen := self.warm.pop(key) & ~freed:
                    self.warm[key] = chosen
            old.index = None
        self._add(new, first)
        self._tiers.clear()
        return freed

    def set_of(self, slots: Iterable[Slot]) -> int:
        return sum(map(self._bits.__getitem__, slots))

    def slots(self, chosen: int) -> Iterator[Slot]:
        """In the order of their nodes."""
        while chosen:
            lowest = chosen & -chosen
            yield self._slots[lowest.bit_length() - 1]
            chosen ^= lowest

    def by_preference(self, task: Task) -> list[int]:
        """All slots, in sets that the task likes equally, the best first."""
        wishes = (frozenset(task.prefer.items()), frozenset(task.avoid.items()))
        if wishes not in self._tiers:
            if len(self._tiers) >= _MOST_PREFERENCES:
                self._tiers.clear()
            tiers: defaultdict[float, int] = defaultdict(int)
            for node in self._programs:
                tiers[preference_ms(task, node)] |= self.set_of(node.slots)
            self._tiers[wishes] = [tiers[dislike_ms] for dislike_ms in sorted(tiers)]
        return self._tiers[wishes]

    def room_changed(self, node: Node) -> None:
        for slot in node.slots:
            if slot.has_room() != bool(self.vacant & (bit := self._bits[slot])):
                self.vacant ^= bit

    def warm_programs_changed(self, node: Node) -> None:
        programs, own = {(account, program) for _, account, program in node.warm}, self.set_of(node.slots)
        for key in programs ^ self._programs.get(node, set()):
            if chosen := self.warm.pop(key, 0) ^ own:
                self.warm[key] = chosen
        self._programs[node] = programs

    def _add(self, node: Node, first: int) -> None:
        self._slots[first : first + len(node.slots)] = node.slots
        for place, slot in enumerate(node.slots, first):
            self._bits[slot] = bit = 1 << place
            self.by_model[slot.device.name] |= bit
        node.index = self
        self.room_changed(node)
        self.warm_programs_changed(node)
