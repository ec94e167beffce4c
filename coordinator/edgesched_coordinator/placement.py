"""Decides which waiting task goes next, and where.

Tasks wait in lanes, by service and hard limits, and are scored only when a slot that suits them has
room. If the best slot is a busy one, the task parks there, and counts as its queue for the tasks behind.
Nothing is sent to a node before it can start, so a parked task can still move when a forecast proves wrong.
"""

import heapq
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count, islice

from edgesched import _limits
from edgesched_coordinator.entry import Entry, Share
from edgesched_coordinator.fit import lane_key, mismatch, shortfall, slots_for
from edgesched_coordinator.nodes import Node, Slot, turn
from edgesched_coordinator.score import Facts, Score, preference_ms, score

CANDIDATES = 16
_REVIEWED = 8  # parked tasks, from each end of a slot's queue
_REVIEW_S = (0.005, 0.25)  # the least and the most between reviews
_IDLE_LANES = 256
_MOST_REGRETS = 4096


@dataclass(slots=True, eq=False)
class _Lane:
    slots: dict[Slot, None]  # of nodes up or down
    waiting: list[tuple[tuple[int, int], int, Entry]] = field(default_factory=list)  # a heap

    def head(self) -> Entry | None:
        while self.waiting and self.waiting[0][1] != self.waiting[0][2].ticket:  # it has left
            heapq.heappop(self.waiting)
        return self.waiting[0][2] if self.waiting else None


class Placement:
    def __init__(self, facts: Facts, start: Callable[[Entry, Slot, float], None]) -> None:
        """`start` takes over a queued task that can begin on the slot now."""
        self.review_at = math.inf
        self._facts = facts
        self._start = start
        self._lanes: dict[Hashable, _Lane] = {}
        self._busy_lanes: dict[_Lane, None] = {}
        self._queues: dict[Slot, None] = {}  # slots with parked tasks
        self._stranded: dict[Entry, None] = {}
        self._shares: dict[str, Share] = {}
        self._turns = 0  # that the service last served had before
        self._tickets = count(1)
        self._regret_ms: dict[tuple[str, str, str], float] = {}

    def could_run(self, entry: Entry) -> bool:
        """On any known node, up or down."""
        return any(shortfall(entry, slot) is None for slot in self._lane(entry).slots)

    def lacks_file(self, entry: Entry) -> bool:
        """Whether each device that is up and could run the task needs a file that no such node holds."""
        if self._facts.programs.added(entry.task) is None:
            return False
        able = [s for s in self._lane(entry).slots if s.node.up and shortfall(entry, s) is None]
        return bool(able) and not any(self._facts.has_file(entry, slot.device) for slot in able)

    def add(self, entry: Entry) -> None:
        entry.enter("queued")
        share = entry.share = self._shares.setdefault(entry.service.name, Share())
        share.turns = max(share.turns, self._turns)  # an idle service saves up no turns
        self._push(entry)

    def remove(self, entry: Entry) -> None:
        """Takes a task out of wherever it waits, and leaves it queued."""
        if entry.phase == "parked":
            self._unpark(entry)
        elif entry.phase == "stranded":
            del self._stranded[entry]
            entry.enter("queued")
        entry.ticket = 0

    def nodes_changed(self) -> None:
        """Every waiting task is decided afresh."""
        waiting = [e for lane in self._busy_lanes for _, ticket, e in lane.waiting if ticket == e.ticket]
        waiting += [entry for slot in self._queues for queue in slot.parked.values() for entry in queue]
        waiting += self._stranded
        for entry in reversed(waiting):
            self.remove(entry)
        self._lanes, self._busy_lanes, self._stranded = {}, {}, {}
        for entry in waiting:
            self._push(entry)

    def stranded(self) -> list[Entry]:
        return list(self._stranded)

    def place(self, now: float) -> None:
        """Starts or parks every task that a slot with room could take."""
        if self._busy_lanes:
            self._drain_lanes(now)
        for slot in list(self._queues):
            while slot.parked and slot.is_free(entry := slot.head()):
                # Through its lane, so that a more urgent task that came since goes first.
                self._unpark(entry)
                self._push(entry)
                self._drain_lanes(now)
        if self._queues:
            oldest = min(slot.head().submitted_at for slot in self._queues)
            pause_s = min(max((now - oldest) / 4, _REVIEW_S[0]), _REVIEW_S[1])
            self.review_at = min(self.review_at, now + pause_s)
        else:
            self.review_at = math.inf

    def review(self, now: float) -> None:
        """Lets parked tasks move, now that the waits they chose may have grown."""
        self.review_at = math.inf
        for slot in list(self._queues):
            ends = [queue[:_REVIEWED] + queue[-_REVIEWED:] for queue in slot.parked.values()]
            for entry in dict.fromkeys(chain.from_iterable(ends)):
                # Through its lane: if no slot has room now, it is first in line for the next that does.
                self._unpark(entry)
                self._push(entry)
        self.place(now)

    def rank(self, entry: Entry, now: float) -> list[tuple[Score, Slot]]:
        """The candidates, the best first."""
        lane = self._lane(entry)
        slots = list(
            self._candidates(entry, lane, with_file=self._facts.programs.added(entry.task) is not None)
        )
        # With no file for any of them, it goes on to be refused where it would start.
        slots = slots or list(self._candidates(entry, lane, with_file=False))
        # A doubtful slot is better than none.
        slots = [s for s in slots if not self._is_doubtful(entry, s, now)] or slots
        return sorted(((score(entry, slot, self._facts, now), slot) for slot in slots), key=_by_score)

    def _is_doubtful(self, entry: Entry, slot: Slot, now: float) -> bool:
        if slot in entry.failed_on or slot.suspicion.is_aside(now):
            return True
        copies, node = self._facts.catalog.copies, slot.node
        to_disk = sum(
            held.size_bytes for held in entry.blobs.values() if node.name not in copies(held.digest)
        )
        to_disk += entry.output_bytes if entry.output_bytes > _limits.INLINE_BYTES else 0
        return to_disk > 0 and to_disk + _limits.SPARE_DISK_BYTES > node.load.disk_free_bytes

    def _push(self, entry: Entry) -> None:
        lane = self._lane(entry)
        entry.ticket = next(self._tickets)
        heapq.heappush(lane.waiting, (entry.order, entry.ticket, entry))
        self._busy_lanes[lane] = None

    def _drain_lanes(self, now: float) -> None:
        lanes = list(self._busy_lanes)
        while True:
            heads = {}
            for lane in lanes:
                if (entry := lane.head()) is None:
                    del self._busy_lanes[lane]
                elif self._has_room(lane, entry):
                    heads[lane] = entry
            if not heads:
                return
            entry = min(heads.values(), key=turn)
            entry.ticket = 0
            self._decide(entry, now)
            lanes = list(heads)

    def _has_room(self, lane: _Lane, entry: Entry) -> bool:
        return any(slot.node.up and slot.is_open(entry) for slot in lane.slots) or not any(
            slot.node.up for slot in lane.slots
        )

    def _decide(self, entry: Entry, now: float) -> None:
        ranked = self.rank(entry, now)
        if not ranked:
            entry.scores = []
            entry.enter("stranded")
            self._stranded[entry] = None
            return
        chosen = ranked[0]
        if not entry.scores and not chosen[1].is_free(entry):  # each task counts once
            chosen = self._worth_warming(entry, ranked) or chosen
        best, slot = chosen
        entry.scores = [best, *(other for other, _ in ranked[:8] if other is not best)]
        if slot.is_free(entry):
            self._turns = max(self._turns, entry.share.turns)
            entry.share.turns += 1
            self._start(entry, slot, now)
        else:
            entry.enter("parked")
            entry.slot = slot
            slot.park(entry, best.term("transfer") + best.term("run") + best.term("reply"))
            self._queues[slot] = None

    def _worth_warming(self, entry: Entry, ranked: list[tuple[Score, Slot]]) -> tuple[Score, Slot] | None:
        """No single short task gains by a cold start, so steady load would never spread to idle devices.

        So add up what tasks lose by queueing instead, and pay for the warm-up once that sum exceeds it.
        """
        if entry.task.deadline_ms is not None:
            return None
        for other, slot in ranked[1:]:
            warmup_ms = other.term("warmup")
            lost_ms = ranked[0][0].total_ms - (other.total_ms - warmup_ms)
            if warmup_ms and lost_ms > 0 and slot.is_free(entry):
                key = (slot.device.id, entry.account, self._facts.programs.program(entry, slot.device))
                regret_ms = self._regret_ms.pop(key, 0.0) + lost_ms
                if regret_ms >= warmup_ms:
                    return other, slot
                if len(self._regret_ms) >= _MOST_REGRETS:
                    self._regret_ms.clear()
                self._regret_ms[key] = regret_ms
                break
        return None

    def _candidates(self, entry: Entry, lane: _Lane, *, with_file: bool) -> Iterable[Slot]:
        def able(slots: Iterable[Slot]) -> Iterator[Slot]:
            found = (slot for slot in slots if slot.node.up and shortfall(entry, slot) is None)
            return (s for s in found if self._facts.has_file(entry, s.device)) if with_file else found

        if len(lane.slots) <= CANDIDATES:
            return able(lane.slots)
        half = CANDIDATES // 2
        drawn = (slot for node in self._drawn_to(entry) for slot in node.slots if slot in lane.slots)
        liked: Iterable[Slot] = lane.slots
        if entry.task.prefer or entry.task.avoid:
            liked = sorted(liked, key=lambda slot: preference_ms(entry, slot.node))
        free = (slot for slot in able(liked) if slot.is_free(entry))
        chosen = dict.fromkeys([*islice(able(drawn), half), *islice(free, half - 1)])
        return chosen | dict.fromkeys(islice(able(liked), 1))

    def _drawn_to(self, entry: Entry) -> Iterator[Node]:
        """The nodes that have an edge: the data, the reader, or the program built."""
        facts = self._facts
        names = [entry.task.near, entry.client_node]
        for held in sorted(entry.blobs.values(), key=lambda held: -held.size_bytes):
            names += sorted(facts.catalog.copies(held.digest))[:3]
        yield from (facts.nodes[name] for name in dict.fromkeys(names) if name in facts.nodes)
        yield from (
            node
            for node in facts.nodes.values()
            if node.warm
            and any(
                (d.id, entry.account, facts.programs.program(entry, d)) in node.warm
                for d in node.profile.devices
            )
        )

    def _unpark(self, entry: Entry) -> None:
        slot = entry.slot
        assert slot is not None
        slot.unpark(entry)
        if not slot.parked:
            del self._queues[slot]
        entry.slot = None
        entry.enter("queued")

    def _lane(self, entry: Entry) -> _Lane:
        key = entry.lane = entry.lane or lane_key(entry)
        lane = self._lanes.get(key)
        if lane is None:
            if len(self._lanes) > len(self._busy_lanes) + _IDLE_LANES:
                self._lanes = {key: lane for key, lane in self._lanes.items() if lane.waiting}
            slots = (slot for node in self._facts.nodes.values() for slot in slots_for(entry, node))
            suited = (slot for slot in slots if mismatch(entry, slot, self._facts.programs) is None)
            lane = self._lanes[key] = _Lane(dict.fromkeys(suited))
        return lane


def _by_score(candidate: tuple[Score, Slot]) -> Score:
    return candidate[0]
