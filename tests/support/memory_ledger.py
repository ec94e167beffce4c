"""A node's ledger in memory, for made-up nodes. A test holds it to the answers of the real file."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from edgesched._protocol import wire
from edgesched._protocol.wire import ANY_SERVICE, SEGMENT_BITS, Committed, Found
from edgesched._spec import limits
from edgesched_coordinator.ledger import room
from edgesched_coordinator.ledger.rows import has_failed


def key_of(row):
    return row.service, row.id


class MemoryLedger(Mapping):
    """As a mapping, it has the greatest row of each task."""

    def __init__(self, rows=(), now=0.0):
        self.tasks = {}  # by key: the row, and when its age was 0
        self.results = {}  # by number: the same
        self.read = {}  # the numbers of payloads that were read, in that order
        self.size_bytes = math.inf  # of its disk
        self.answer_keys = limits.LOOKED_UP_KEYS  # the most that one answer covers
        self.commit(wire.Commit(0, tuple(rows), ()), now)

    def __getitem__(self, key):
        rows = [row for row, _ in (*self.tasks.values(), *self.results.values()) if key_of(row) == key]
        if not rows:
            raise KeyError(key)
        return max(rows, key=lambda row: row.rank)

    def __iter__(self):
        return iter({key_of(row): None for row, _ in (*self.results.values(), *self.tasks.values())})

    def __len__(self):
        return len(list(iter(self)))

    def offer(self, now):
        return [replace(row, age_s=max(0.0, now - at)) for row, at in self.tasks.values()]

    def clear(self):
        self.tasks, self.results, self.read = {}, {}, {}

    def commit(self, commit, now):
        for key in commit.drops:
            self.tasks.pop(key, None)
        for row in commit.rows:
            if row.number:
                self.tasks.pop(key_of(row), None)
                self._insert(row, now)
            else:
                self.tasks[key_of(row)] = row, now - row.age_s
        for row in commit.copies:
            self._insert(row, now)
        for key in commit.read:
            self.read.update((row.number, None) for row, _ in self._of(key) if row.payload)
        copied = sorted(set(map(key_of, commit.copies)))
        clashes = [key for key in copied if len({row.rank for row, _ in self._of(key)}) > 1]
        return Committed(commit.number, None, self._make_room(), tuple(clashes))

    def tidy(self, now):
        oldest, results = now - limits.RETENTION_S, self.results.items()
        young = {number >> SEGMENT_BITS for number, (_, at) in results if at >= oldest}
        self.results = {number: one for number, one in results if number >> SEGMENT_BITS in young}
        self.read = {number: None for number in self.read if number in self.results}

    def answer(self, query, now):
        match query.question:
            case wire.Survey():
                bitmaps = {}
                for number in self.results:
                    segment, index = divmod(number, 1 << SEGMENT_BITS)
                    bitmaps[segment] = bitmaps.get(segment, 0) | 1 << index
                return Found(query.number, segments={one: _held(bits) for one, bits in bitmaps.items()})
            case wire.Latest(service, limit, failed):
                newest = sorted(self.results.values(), key=lambda one: (one[1], one[0].number), reverse=True)
                rows = [row for row, _ in newest if service in (row.service, ANY_SERVICE)]
                keys = [key_of(row) for row in rows if not failed or has_failed(row.rank)]
                return Found(query.number, keys=tuple(keys[:limit]))
            case wire.ByNumber(numbers):
                asked, whole = numbers[: self.answer_keys], True
                found = [self.results[number] for number in asked if number in self.results]
            case wire.ByKey(keys, whole):
                asked = keys[: self.answer_keys]
                found = [one for key in asked for one in self._of(key)]
        rows = [
            replace(
                row,
                age_s=max(0.0, now - at),
                payload=row.payload if whole or not row.payload else None,
                is_read=row.number in self.read,
            )
            for row, at in found
        ]
        return Found(query.number, rows=tuple(rows), answered=len(asked))

    def _of(self, key):
        service, task_id = key
        return [
            one
            for one in self.results.values()
            if one[0].id == task_id and service in (one[0].service, ANY_SERVICE)
        ]

    def _insert(self, row, now):
        assert row.payload is not None
        known, at = self.results.get(row.number, (row, now - row.age_s))
        self.results[row.number] = replace(known, payload=known.payload or row.payload), at
        if row.is_read and row.payload:
            self.read.setdefault(row.number)

    def _make_room(self):
        if self.size_bytes == math.inf:
            return ()
        rows, full = [row for row, _ in self.results.values()], []
        free_bytes = self.size_bytes - sum(row.size_bytes for row in rows)
        for service in sorted({row.service for row in rows}):
            read = [row for number in self.read if (row := self.results[number][0]).service == service]
            read_bytes = sum(row.size_bytes - len(row.body) for row in read)
            unread_bytes = sum(row.size_bytes for row in rows if row.service == service) - read_bytes
            if room.is_full(unread_bytes, free_bytes) and not read:
                full.append(service)
            while read_bytes > room.read_room_bytes(unread_bytes, free_bytes):
                row = read.pop(0)
                read_bytes -= row.size_bytes - len(row.body)
                self.results[row.number] = replace(row, payload=()), self.results[row.number][1]
                del self.read[row.number]
        return tuple(full)


def _held(bits):
    is_prefix = bits & (bits + 1) == 0
    return bits.bit_length() if is_prefix else bits.to_bytes((bits.bit_length() + 7) // 8, "little")
