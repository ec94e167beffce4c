"""Copies results between disks, in the background, until every holder has them all.

A round surveys the holders and the other nodes that have results, and copies what a holder lacks, a page at
a time. No result changes under its number, so a round can be dropped and begun again at any point.
"""

import math
from collections.abc import Callable, Generator
from functools import reduce
from operator import or_

from edgesched._protocol.wire import SEGMENT_BITS, ByNumber, Found, Held, Question, Survey
from edgesched._spec import limits
from edgesched_coordinator.ledger.replication import RETRY_S, LedgerReplication

Ask = Callable[[str, Question], int]  # sends a node a query, and returns its number
_UNREADABLE_S = 5.0


class Repair:
    def __init__(self, replication: LedgerReplication, ask: Ask) -> None:
        self.is_needed = False  # whether any disk may have a result that the coordinator's memory has not
        self.complete: set[str] = set()  # holders that have every result, but for those of the `unmerged`
        self.unmerged: set[str] = set()  # members that came with results, which the holders may lack
        self.is_settled = False  # whether each of the `complete` has all that any member has
        self.version = 0  # rises whenever those change
        self.wake_at = math.inf
        self._replication = replication
        self._ask = ask
        self._keepers: set[str] = set()  # members that came with results, until they are released
        self._heard: set[str] = set()  # members that have begun their offers
        self._round: Generator[None, Found, None] | None = None
        self._taking_part: set[str] = set()
        self._on_course: set[str] = set()  # the round's holders that have missed nothing since it began
        self._awaited: tuple[str, int] | None = None
        self._rests_until = -math.inf
        self._unreadable: dict[str, float] = {}  # nodes that rounds leave out, and until when

    @property
    def is_running(self) -> bool:
        return self._round is not None

    def sources(self) -> set[str]:
        """The nodes that have, between them, every result of every member."""
        if self.complete:
            return self.complete | self.unmerged
        return self._keepers | (self._replication.holders.keys() & self._heard)

    def behind(self) -> list[str]:
        """The holders that may lack some results."""
        complete = self.complete if self.is_settled else set()
        return sorted(self._replication.holders.keys() - complete) if self.is_needed else []

    def offered(self, name: str, *, has_results: bool) -> None:
        self._heard.add(name)
        if has_results and name not in self._keepers:
            self._keepers.add(name)
            self.unmerged.add(name)
            self.is_needed, self.is_settled = True, False
            self.version += 1

    def may_release(self, name: str) -> bool:
        return name not in self._keepers or (
            name not in self.unmerged and len(self.complete) >= self._replication.enough
        )

    def left(self, name: str) -> None:
        self._heard.discard(name)
        self.forget(name)

    def forget(self, name: str) -> None:
        """The node has left, or is emptying its ledger."""
        if name in self._taking_part:
            self._drop_round()
        if name in self._keepers or name in self._replication.holders:
            for names in (self._keepers, self.unmerged, self.complete):
                names.discard(name)
            self._unreadable.pop(name, None)
            self.version += 1

    def missed(self, name: str) -> None:
        """A holder may lack a result that the coordinator can no longer send it."""
        self._on_course.discard(name)
        if name in self.complete:
            self.complete.remove(name)
            self.version += 1

    def failed(self, name: str) -> None:
        """A holder could not write."""
        self.missed(name)
        if self._replication.is_copying(name):
            self._drop_round()

    def found(self, name: str, found: Found, now: float) -> bool:
        """Returns whether it was the answer to a query of this round."""
        if (name, found.number) != self._awaited:
            return False
        self._awaited = None
        if found.problem:
            self._unreadable[name] = now + _UNREADABLE_S
            self._drop_round()
        else:
            self._go_on(found, now)
        return True

    def review(self, now: float) -> None:
        """Call when a holder has synced, when the members change, and at `wake_at`."""
        self.wake_at = math.inf
        if self._round and not self._awaited:
            self._go_on(Found(0), now)
        if self._round or not self.is_needed:
            return
        self._unreadable = {name: until for name, until in self._unreadable.items() if until > now}
        left_out = self._replication.offering | self._unreadable.keys()
        holders = self._replication.holders.keys() - self._replication.problems().keys() - left_out
        others = (self.sources() | self._keepers) - holders - left_out
        self.wake_at = min(self._unreadable.values(), default=math.inf)
        is_due = holders - self.complete or self.unmerged - left_out or not (self.is_settled or self.unmerged)
        if holders and is_due and now < self._rests_until:
            self.wake_at = self._rests_until
        elif holders and is_due:
            self._taking_part, self._on_course = holders | others, set(holders)
            if self.complete.isdisjoint(self._taking_part):  # so an unreadable node may have more than these
                self.unmerged |= self.sources() & self._unreadable.keys()
            self._round = self._run(sorted(holders), sorted(others))
            next(self._round)

    def _go_on(self, found: Found, now: float) -> None:
        assert self._round is not None
        try:
            self._round.send(found)
        except StopIteration:
            if self._on_course:
                self.complete = self._on_course
                self.unmerged -= self._taking_part
                self.is_settled = not self.unmerged
                self.version += 1
            if self._replication.holders.keys() & self._taking_part - self._on_course:
                self._rests_until = now + RETRY_S  # a slow holder may never catch up
            self._drop_round()

    def _drop_round(self) -> None:
        self._round = self._awaited = None
        self._taking_part, self._on_course = set(), set()
        self._replication.stop_copying()

    def _run(self, holders: list[str], others: list[str]) -> Generator[None, Found, None]:
        held: dict[str, dict[int, Held]] = {}
        for name in (*holders, *others):
            held[name] = (yield from self._query(name, Survey())).segments
        first = held[holders[0]].items()
        for segment in sorted({segment for one in held.values() for segment, _ in one.items() ^ first}):
            bits = {name: _bitmap(one.get(segment, 0)) for name, one in held.items()}
            for source in held:
                yield from self._copy(segment, source, {name: bits[source] & ~bits[name] for name in holders})
                for name in holders:
                    bits[name] |= bits[source]

    def _copy(self, segment: int, source: str, lacking: dict[str, int]) -> Generator[None, Found, None]:
        base, wanted = segment << SEGMENT_BITS, reduce(or_, lacking.values())
        numbers = tuple(base + index for index in range(wanted.bit_length()) if wanted >> index & 1)
        while numbers:
            found = yield from self._query(source, ByNumber(numbers))
            numbers = numbers[found.answered :]
            rows = [row for row in found.rows if row.age_s <= limits.RETENTION_S]
            for name, bitmap in lacking.items():
                self._replication.copy(name, tuple(row for row in rows if bitmap >> row.number - base & 1))
            while any(map(self._replication.is_copying, lacking)):
                yield

    def _query(self, name: str, question: Question) -> Generator[None, Found, Found]:
        self._awaited = name, self._ask(name, question)
        return (yield)


def _bitmap(held: Held) -> int:
    return (1 << held) - 1 if isinstance(held, int) else int.from_bytes(held, "little")
