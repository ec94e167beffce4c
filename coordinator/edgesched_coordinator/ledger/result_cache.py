"""The results that the coordinator has in memory: the latest, and those that something waits for.

The others are on the holders' disks. A result that is not durable is nowhere else.
"""

import math
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from edgesched._protocol.wire import ANY_SERVICE, SEGMENT_BITS, Row
from edgesched._spec import limits
from edgesched_coordinator.ledger.rows import Key, has_failed

_SEGMENT_BYTES = 16 * limits.MIB
_SEGMENT_S = 600.0
_SWEEP_S = 60.0
_by_age = attrgetter("ended_at", "row.id")


class Result(Struct, eq=False, gc=False):
    """Out of the garbage collector's sight, since there are many."""

    row: Row
    ended_at: float
    durable: bool
    copies: int = 0  # once it is safe. Until then a durable one is whole, and is being written

    @property
    def is_unsaved(self) -> bool:
        return self.durable and not self.copies

    def row_at(self, now: float) -> Row:
        return replace(self.row, age_s=now - self.ended_at)


class _Pool:
    """Results that make room for each other, the oldest first."""

    def __init__(self, most: int, most_bytes: int) -> None:
        self.sizes: OrderedDict[Key, int] = OrderedDict()
        self.size_bytes = 0
        self._most, self._most_bytes = most, most_bytes

    @property
    def is_over(self) -> bool:
        return len(self.sizes) > self._most or self.size_bytes > self._most_bytes


class ResultCache:
    def __init__(self, first_number: int = 1) -> None:
        """`first_number` must be far from any other coordinator's."""
        self.results: dict[Key, Result] = {}
        self.services: set[str] = set()  # that have had any
        self.pins: Counter[Key] = Counter()
        self.unsaved_bytes = 0
        self.is_over = False  # whether to `trim`
        self._durable = _Pool(limits.CACHED_RESULTS, limits.CACHED_RESULT_BYTES)
        self._pools: dict[tuple[str, bool], _Pool] = {}  # a service's failures, and what is not durable
        self._failures: dict[str, list[Result]] = {}  # by service and age
        self._segment = first_number % 2**52
        self._segment_rows = self._segment_bytes = 0
        self._segment_ends_at = self._sweep_at = -math.inf

    def keep(self, row: Row, now: float, *, durable: bool = True, copies: int = 0) -> Result:
        """In place of any other result with its id. A durable one that is new gets its number."""
        key = (row.service, row.id)
        if key in self.results:
            self.drop(key)
        if durable and not row.number:
            row = replace(row, number=self._next_number(row, now))
        result = self.results[key] = Result(row, now - row.age_s, durable, copies)
        self.services.add(row.service)
        if has_failed(row.rank):
            insort(self._failures.setdefault(row.service, []), result, key=_by_age)
        if result.is_unsaved:
            self.unsaved_bytes += row.size_bytes
        else:
            self._add_to_pool(key, result)
        return result

    def saved(self, key: Key, result: Result, copies: int) -> None:
        was_unsaved, result.copies = result.is_unsaved, copies
        if was_unsaved:
            self.unsaved_bytes -= result.row.size_bytes
            self._add_to_pool(key, result)

    def drop(self, key: Key) -> None:
        result = self.results.pop(key)
        self._remove_from_pool(key, result)
        if result.is_unsaved:
            self.unsaved_bytes -= result.row.size_bytes
        if has_failed(result.row.rank):
            failures = self._failures[key[0]]
            del failures[bisect_left(failures, _by_age(result), key=_by_age)]

    def pin(self, keys: Iterable[Key]) -> None:
        """Any result of these stays, though perhaps without its payload."""
        self.pins.update(keys)

    def unpin(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self.pins[key] -= 1
            if not self.pins[key]:
                del self.pins[key]
                for one in self.matching(key):
                    result = self.results[one]
                    if not result.is_unsaved and one not in self._pool_of(result).sizes:
                        self._add_to_pool(one, result)

    def matching(self, key: Key) -> list[Key]:
        """The keys of results here that a key stands for, if its service may be any."""
        if key[0] != ANY_SERVICE:
            return [key] if key in self.results else []
        return [(name, key[1]) for name in sorted(self.services) if (name, key[1]) in self.results]

    def trim(self, on_evict: Callable[[Key, Result], None]) -> None:
        """`on_evict` may keep the result anew, so that it is written."""
        self.is_over = False
        for pool in (self._durable, *self._pools.values()):
            while pool.is_over:
                key, size_bytes = pool.sizes.popitem(last=False)
                pool.size_bytes -= size_bytes
                on_evict(key, result := self.results[key])
                if self.results[key] is not result:
                    continue
                if key not in self.pins and (ANY_SERVICE, key[1]) not in self.pins:
                    self.drop(key)
                elif result.durable and result.row.payload:
                    result.row = replace(result.row, payload=None)

    def expired(self, now: float) -> list[Key]:
        if now < self._sweep_at:
            return []
        self._sweep_at, oldest = now + _SWEEP_S, now - limits.RETENTION_S
        return [key for key, one in self.results.items() if one.ended_at < oldest and not one.is_unsaved]

    def failures(self, now: float) -> dict[str, Iterator[Row]]:
        """By service, the latest first. They may be read while the cache changes."""
        return {name: map(partial(Result.row_at, now=now), own[::-1]) for name, own in self._failures.items()}

    def _next_number(self, row: Row, now: float) -> int:
        """A segment is small and its results are of one age, since they expire together."""
        is_full = self._segment_rows >> SEGMENT_BITS or self._segment_bytes >= _SEGMENT_BYTES
        if is_full or now >= self._segment_ends_at:
            self._segment, self._segment_ends_at = self._segment + 1, now + _SEGMENT_S
            self._segment_rows = self._segment_bytes = 0
        self._segment_rows += 1
        self._segment_bytes += row.size_bytes
        return (self._segment << SEGMENT_BITS) + self._segment_rows - 1

    def _pool_of(self, result: Result) -> _Pool:
        if result.durable and not has_failed(result.row.rank):
            return self._durable
        name = (result.row.service, result.durable)
        if (pool := self._pools.get(name)) is None:
            failures = limits.CACHED_FAILURES, limits.CACHED_RESULT_BYTES // 4
            not_durable = limits.FINISHED_TASKS, limits.FINISHED_BYTES
            pool = self._pools[name] = _Pool(*(failures if result.durable else not_durable))
        return pool

    def _add_to_pool(self, key: Key, result: Result) -> None:
        pool = self._pool_of(result)
        pool.sizes[key] = size_bytes = result.row.size_bytes
        pool.size_bytes += size_bytes
        if pool.is_over:
            self.is_over = True

    def _remove_from_pool(self, key: Key, result: Result) -> None:
        pool = self._pool_of(result)
        pool.size_bytes -= pool.sizes.pop(key, 0)
