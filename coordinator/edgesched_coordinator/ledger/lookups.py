"""Asks the disks for results that the coordinator does not have in memory.

One query is under way at a time, and what is wanted meanwhile goes in the next. Once `repair.py` has settled,
any one holder can answer. Until then, every node that has results must.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice

from edgesched._protocol.wire import ANY_SERVICE, ByKey, Found, Latest, Row
from edgesched._spec import limits
from edgesched_coordinator.ledger.recovery import RETURN_S
from edgesched_coordinator.ledger.repair import Ask, Repair
from edgesched_coordinator.ledger.replication import RETRY_S
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.ledger.table import Table

_HEDGE_S = 0.05  # before the other holders are asked too
_WHOLE_KEYS = 64

Then = Callable[[str | None, float], None]  # given why the disks could not say, if so, and the time
# Takes the results of one task, each with the nodes that have it. Returns False if it needs their payloads.
Take = Callable[[list[tuple[Row, set[str]]], float], bool]


@dataclass(slots=True, eq=False)
class _Lookup:
    keys: Collection[Key]
    left: int
    then: Then
    patient: bool
    problem: str | None = None


@dataclass(slots=True, eq=False)
class _Batch:
    question: ByKey | Latest
    version: int
    hedge_at: float
    numbers: dict[str, int] = field(default_factory=dict)
    answers: dict[str, Found] = field(default_factory=dict)


class Lookups:
    def __init__(
        self,
        name: str,
        repair: Repair,
        table: Table,
        ask: Ask,
        knows: Callable[[Key], bool],
        take: Take,
    ) -> None:
        """`name` is the coordinator's own node, which is the nearest. `knows` is of what is in memory."""
        self.is_busy = False
        self.wake_at = math.inf
        self._name, self._repair, self._table, self._cache = name, repair, table, table.cache
        self._ask, self.knows, self._take = ask, knows, take
        self._wanted: dict[bool, dict[Key, list[_Lookup]]] = {False: {}, True: {}}  # by whether whole
        self._listings: deque[tuple[Latest, Then]] = deque()
        self._batch: _Batch | None = None
        self._turn = 0
        self._asked: dict[str, int] = {}  # the query that each node has yet to answer
        self._failing_since: dict[str, float] = {}
        self._retry_at = -math.inf

    def lacks(self, keys: Iterable[Key]) -> list[Key]:
        """Those that only the disks can tell of."""
        return [key for key in keys if not self.knows(key)] if self._repair.is_needed else []

    def find(self, keys: Collection[Key], then: Then, now: float, *, patient: bool = True) -> None:
        """Calls back, perhaps at once, when memory has all that there is of these tasks, but for payloads.

        If `patient`, it asks until the disks answer.
        """
        self._want(self.lacks(keys), False, _Lookup(keys, 0, then, patient), now)

    def compare(
        self, keys: Collection[Key], then: Then, now: float, only: Collection[Key] | None = None
    ) -> None:
        """As `find`, but it asks even of the tasks that are in memory: of all, or `only` of these."""
        asked = keys if only is None else only
        self._want(asked if self._repair.is_needed else (), False, _Lookup(keys, 0, then, True), now)

    def load(self, key: Key, then: Then, now: float) -> None:
        """As `find`, with the payload."""
        is_here = (result := self._cache.results.get(key)) and result.row.payload is not None
        self._want(
            () if is_here or not self._repair.is_needed else [key], True, _Lookup([key], 0, then, False), now
        )

    def latest(self, question: Latest, then: Then, now: float) -> None:
        """As `find`, of the newest results."""
        if self._repair.is_needed:
            self._listings.append((question, then))
            self.is_busy = True
        else:
            then(None, now)

    def forget(self, name: str) -> None:
        self._asked.pop(name, None)
        self._failing_since.pop(name, None)

    def found(self, name: str, found: Found, now: float) -> None:
        if self._asked.get(name) != found.number:
            return
        del self._asked[name]
        if found.problem:
            self._failing_since.setdefault(name, now)
        else:
            self._failing_since.pop(name, None)
        if self._batch and self._batch.numbers.get(name) == found.number:
            self._batch.answers[name] = found

    def review(self, now: float) -> None:
        """Calls back those who have their answers. Call it after `found`, and at `wake_at`."""
        batch, repair = self._batch, self._repair
        if batch is None or batch.version != repair.version or not batch.answers:
            return
        sound = {name: found for name, found in batch.answers.items() if not found.problem}
        if not (sound and self._one_will_do()) and not batch.answers.keys() >= repair.sources():
            return
        self._batch, problem = None, None
        # What was acknowledged is on two disks. A disk that fails for long counts as a node that is away.
        failing = sorted(batch.answers.keys() - sound.keys())
        if repair.complete.isdisjoint(sound) and not len(failing) == 1 < len(sound):
            awaited = (name for name in failing if now < self._failing_since.get(name, now) + RETURN_S)
            problem = "; ".join(f"{name} {batch.answers[name].problem}" for name in awaited) or None
        if isinstance(batch.question, Latest):
            _, then = self._listings.popleft()
            keys = list(dict.fromkeys(key for found in sound.values() for key in reversed(found.keys)))
            self.find(keys, then, now, patient=False)
        else:
            self._conclude(batch.question, sound, problem, now)

    def send(self, now: float, may_load: bool) -> None:
        """Call after each event, while it `is_busy`."""
        if self._batch is None or self._batch.version != self._repair.version:
            question = self._next_question(may_load) if now >= self._retry_at else None
            self._batch = _Batch(question, self._repair.version, now + _HEDGE_S) if question else None
        self.is_busy = bool(self._listings or self._wanted[False] or self._wanted[True])
        self.wake_at = self._retry_at if self.is_busy and now < self._retry_at else math.inf
        if (batch := self._batch) is None:
            return
        names = sorted(
            self._repair.sources(), key=lambda name: (name in self._asked, name != self._name, name)
        )
        if self._one_will_do() and now < batch.hedge_at and not batch.answers:
            names, self.wake_at = [] if batch.numbers else names[:1], batch.hedge_at
        for name in names:
            if name not in batch.numbers and name not in self._asked:
                batch.numbers[name] = self._asked[name] = self._ask(name, batch.question)

    def _one_will_do(self) -> bool:
        return self._repair.is_settled and bool(self._repair.complete)

    def _want(self, keys: Collection[Key], whole: bool, lookup: _Lookup, now: float) -> None:
        if not keys:
            return lookup.then(None, now)
        self._cache.pin(lookup.keys)
        lookup.left, self.is_busy = len(keys), True
        for key in keys:
            self._wanted[whole].setdefault(key, []).append(lookup)
        return None

    def _next_question(self, may_load: bool) -> ByKey | Latest | None:
        """The three kinds take turns."""
        for _ in range(3):
            self._turn = (self._turn + 1) % 3
            if self._turn == 0 and self._wanted[False]:
                return ByKey(tuple(islice(self._wanted[False], limits.LOOKED_UP_KEYS)), False)
            if self._turn == 1 and self._wanted[True] and may_load:
                return ByKey(tuple(islice(self._wanted[True], _WHOLE_KEYS)), True)
            if self._turn == 2 and self._listings:
                return self._listings[0][0]
        return None

    def _conclude(self, question: ByKey, sound: dict[str, Found], problem: str | None, now: float) -> None:
        keys = question.keys[: min((found.answered for found in sound.values()), default=len(question.keys))]
        results: dict[Key, dict[int, tuple[Row, set[str]]]] = {}
        for name, found in sound.items():
            for row in found.rows:
                copies = results.setdefault((row.service, row.id), {}).setdefault(row.number, (row, set()))
                copies[1].update(self._repair.complete if self._one_will_do() else [name])
        by_id: dict[str, list[Key]] = {}
        for key in results:
            by_id.setdefault(key[1], []).append(key)
        ended, wanted = [], self._wanted[question.whole]
        for key in keys:
            named = [one for one in by_id.get(key[1], ()) if key[0] in (one[0], ANY_SERVICE)]
            taken = [self._take(list(results[one].values()), now) for one in named]
            if not (named or problem):
                self._forget_lost(key)
            lookups = wanted.pop(key)
            if not all(taken):
                self._wanted[True].setdefault(key, []).extend(lookups)
                continue
            for lookup in lookups:
                if problem and not named and lookup.patient:
                    self._retry_at = now + RETRY_S
                    wanted.setdefault(key, []).append(lookup)
                    continue
                lookup.problem = lookup.problem or (None if named else problem)
                lookup.left -= 1
                if not lookup.left:
                    ended.append(lookup)
        for lookup in ended:
            lookup.then(lookup.problem, now)
            self._cache.unpin(lookup.keys)

    def _forget_lost(self, key: Key) -> None:
        """A result whose only copy is damaged or unreadable must not make other nodes drop the task's row."""
        if (result := self._cache.results.get(key)) and result.copies == 1 and result.row.payload is None:
            self._table.forget_ended(key)
            self._cache.drop(key)
