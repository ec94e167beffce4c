"""The results in etcd. A small one is a single key, under its task's id.

A result is logged first, then its parts are written, and its own key last. So a write that is cut short
leaves no result that lacks a part, and nothing that does not expire.
"""

from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable, Sequence
from itertools import takewhile

import msgspec
from msgspec.structs import replace

from edgesched._protocol import wire
from edgesched._protocol.wire import ANY_SERVICE, Found, Row
from edgesched._spec import limits
from edgesched_agent.cluster.etcd.chunked_values import (
    PART_BYTES,
    REQUEST_OPERATIONS,
    Step,
    beyond,
    decoded,
    key_name,
    put_parts,
    read_parts,
    write_steps,
)
from edgesched_agent.cluster.etcd.lease import Lease, delete, get, put
from edgesched_agent.cluster.etcd.result_log import (
    DROPPED,
    ENDED,
    FAILED,
    READ,
    Item,
    Queue,
    ResultLog,
    size_of,
)
from edgesched_coordinator.ledger import room
from edgesched_coordinator.ledger.rows import Key, has_failed

_INLINE_BYTES = 16 * limits.KIB  # a larger body goes in parts, so that a lookup's answer is bounded
_KEY_BYTES = 256  # that etcd and the log take for a result, beside its id and its value
_ANSWER_BYTES = limits.MIB
_EXPIRED_AT_ONCE, _DROPPED_AT_ONCE = 16, 32  # entries of the log: commits wait meanwhile
_PAYLOAD = b"+"  # after a result's key: it is there while the payload is, and says whether that was read
_IS_READ = b"read"
_encode = msgspec.msgpack.encode


class _Stored(msgspec.Struct, array_like=True, gc=False):
    service: str
    id: str
    number: int
    rank: bytes
    at_s: float  # by the lease's clock
    body: bytes | int  # or its size, if it is in parts
    payload_bytes: int


_Held = tuple[_Stored, bytes | None]  # with the value of its payload's key
_decode = msgspec.msgpack.Decoder(_Stored).decode
_decode_payload = msgspec.msgpack.Decoder(tuple[bytes, ...]).decode


class EtcdResults:
    def __init__(self, lease: Lease) -> None:
        self.log = ResultLog(lease)
        self._lease = lease
        self._rows, self._parts = lease.keys.prefix + b"results/", lease.keys.prefix + b"results-parts/"
        # The latest written, with their numbers and whether they have payloads. It saves lookups and writes.
        self._recent: OrderedDict[Key, tuple[int, bool]] = OrderedDict()

    async def load(self) -> None:
        """Call it first, and after a write has failed."""
        self._recent.clear()
        await self.log.load()

    async def clear(self) -> None:
        prefixes = (self._rows, self._parts, *self.log.prefixes)
        await self._lease.write([delete(prefix, beyond(prefix)) for prefix in prefixes])

    def steps(self, rows: Iterable[Row]) -> list[Step]:
        """That store these results. One that an earlier coordinator stored counts twice towards its room."""
        now_s, steps = self._lease.clock_s(), []
        logged: dict[tuple[str, str], list[Item]] = {}
        for row in filter(self._is_new, rows):
            key, at_s = self._key(row.service, row), now_s - row.age_s
            payload = _encode(row.payload) if row.payload else b""
            stored = _Stored(row.service, row.id, row.number, row.rank, at_s, row.body, len(payload))
            if len(row.body) > _INLINE_BYTES:
                stored.body = len(row.body)
                steps += put_parts(self._parts_of(row, b"body/"), row.body)
            last = [put(key, _encode(stored))]
            size_bytes = len(row.body) + len(payload) + 3 * len(row.id) + _KEY_BYTES
            kind = FAILED if has_failed(row.rank) else ENDED
            logged.setdefault((row.service, kind), []).append(Item(row.id, row.number, at_s, size_bytes))
            if payload:
                steps += put_parts(self._parts_of(row, b"payload/"), payload)
                last.append(put(key + _PAYLOAD, _IS_READ if row.is_read else b""))
                if row.is_read:
                    item = Item(row.id, row.number, at_s, len(payload))
                    logged.setdefault((row.service, READ), []).append(item)
            steps.append(last)
        return [step for name, items in logged.items() for _, step in self.log.push(*name, items)] + steps

    async def sift(self, copies: Sequence[Row]) -> tuple[list[Row], tuple[Key, ...]]:
        """Those that etcd lacks, and the tasks that have two different results once it has them."""
        ranks: dict[Key, set[bytes]] = {}
        for row in copies:
            ranks.setdefault((row.service, row.id), set()).add(row.rank)
        lacking = {row.number: row for row in copies}
        async for group in self._look_up(list(ranks)):
            for stored, mark in group:
                ranks[stored.service, stored.id].add(stored.rank)
                if (copy := lacking.get(stored.number)) and (mark is not None or not copy.payload):
                    del lacking[stored.number]
        return list(lacking.values()), tuple(key for key, own in ranks.items() if len(own) > 1)

    async def mark_read(self, keys: Iterable[Key]) -> None:
        read: dict[str, list[Item]] = {}
        large = [key for key in keys if key not in self._recent or self._recent[key][1]]
        async for group in self._look_up(large):
            for one in (stored for stored, mark in group if mark == b""):
                read.setdefault(one.service, []).append(Item(one.id, one.number, one.at_s, one.payload_bytes))
        steps = [
            [*step, *(put(self._key(service, item) + _PAYLOAD, _IS_READ) for item in entry)]
            for service, items in read.items()
            for entry, step in self.log.push(service, READ, items)
        ]
        await write_steps(self._lease, steps)

    async def make_room(self, free_bytes: int) -> tuple[str, ...]:
        """Drops payloads that were read longest ago, as far as needed. Returns the services that are full."""
        full = []
        for service in sorted({service for service, _ in self.log.queues}):
            size_bytes = self.log.size_bytes(service, ENDED, FAILED)
            unread_bytes = max(0, size_bytes - self.log.size_bytes(service, READ, DROPPED))
            room_bytes = room.read_room_bytes(unread_bytes, free_bytes)
            if (read := self.log.queues.get((service, READ))) and read.size_bytes > room_bytes:
                await self._drop_payloads(read, read.size_bytes - room_bytes)
            if room.is_full(unread_bytes, free_bytes) and not self.log.size_bytes(service, READ):
                full.append(service)
        return tuple(full)

    async def expire(self) -> bool:
        """Drops some results whose time is up. Returns whether there were any."""
        oldest_s = self._lease.clock_s() - limits.RETENTION_S
        for queue in self.log.queues.values():
            entries = await self.log.oldest(queue, _EXPIRED_AT_ONCE)
            if old := list(takewhile(lambda entry: all(item.at_s < oldest_s for item in entry), entries)):
                steps = []
                for item in (item for entry in old for item in entry if queue.kind in (ENDED, FAILED)):
                    key, parts = self._key(queue.service, item), self._parts_of(item)
                    steps.append([delete(key, key + _PAYLOAD + b"\0"), delete(parts, beyond(parts))])
                await write_steps(self._lease, [*steps, self.log.pop(queue, old)])
                return True
        return False

    async def answer(self, query: wire.Query) -> Found:
        match query.question:
            case wire.Survey():
                # No other holder is there to fill from etcd, and `sift` skips what nodes copy to it twice.
                return Found(query.number)
            case wire.Latest() as latest:
                return Found(query.number, keys=await self._latest(latest))
            case wire.ByKey(keys, whole):
                return await self._page(query.number, self._look_up(keys), whole)
            case wire.ByNumber(numbers):
                return await self._page(query.number, self._by_number(numbers), True)

    async def all(self) -> AsyncIterator[tuple[Row, ...]]:
        """Every result, whole, a page at a time. Some may come twice."""
        async for logged in self._logged():
            keys = tuple(dict.fromkeys(logged.values()))
            while keys:
                found = await self._page(0, self._look_up(keys), True)
                yield found.rows
                keys = keys[found.answered :]

    def _is_new(self, row: Row) -> bool:
        key, written = (row.service, row.id), (row.number, bool(row.payload))
        is_new = self._recent.pop(key, None) != written
        self._recent[key] = written
        if len(self._recent) > limits.CACHED_RESULTS:
            self._recent.popitem(last=False)
        return is_new

    async def _drop_payloads(self, read: Queue, excess_bytes: int) -> None:
        entries, steps = [], []
        for entry in await self.log.oldest(read, _DROPPED_AT_ONCE):
            if excess_bytes > 0:
                entries.append(entry)
                excess_bytes -= size_of(entry)
        items = [item for entry in entries for item in entry]
        for item in items:
            parts = self._parts_of(item, b"payload/")
            steps.append([delete(self._key(read.service, item) + _PAYLOAD), delete(parts, beyond(parts))])
        steps += [step for _, step in self.log.push(read.service, DROPPED, items)]
        await write_steps(self._lease, [*steps, self.log.pop(read, entries)])

    async def _latest(self, question: wire.Latest) -> tuple[Key, ...]:
        newest: list[tuple[float, int, Key]] = []
        for queue in self.log.queues.values():
            is_wanted = queue.kind == FAILED or (queue.kind == ENDED and not question.failed)
            if is_wanted and question.service in (queue.service, ANY_SERVICE):
                enough = len(newest) + question.limit
                async for items in self.log.newest_first(queue):
                    newest += [(item.at_s, item.number, (queue.service, item.id)) for item in items]
                    if len(newest) >= enough:
                        break
                newest = sorted(newest, reverse=True)[: question.limit]
        return tuple(dict.fromkeys(key for _, _, key in newest))

    async def _logged(self) -> AsyncIterator[dict[int, Key]]:
        for queue in self.log.queues.values():
            if queue.kind in (ENDED, FAILED):
                async for items in self.log.newest_first(queue):
                    yield {item.number: (queue.service, item.id) for item in items}

    async def _by_number(self, numbers: Sequence[int]) -> AsyncIterator[list[_Held]]:
        """Reads the whole log: only a second holder would need results by number, so they have no index."""
        keys: dict[int, Key] = {}
        async for logged in self._logged():
            keys |= {number: logged[number] for number in logged.keys() & numbers}
        for number in numbers:
            groups = self._look_up([keys[number]] if number in keys else [])
            yield [one async for group in groups for one in group if one[0].number == number]

    async def _look_up(self, keys: Sequence[Key]) -> AsyncIterator[list[_Held]]:
        """The results of each key in turn."""
        for start in range(0, len(keys), REQUEST_OPERATIONS):
            names = [
                key_name(task_id) if service == ANY_SERVICE else key_name(task_id, service)
                for service, task_id in keys[start : start + REQUEST_OPERATIONS]
            ]
            ranges = [get(self._rows + name + b"/", self._rows + name + b"0") for name in names]
            for found in await self._lease.read(ranges):
                marks = {one.key: one.value for one in found if one.key.endswith(_PAYLOAD)}
                yield [
                    (decoded(_decode, one), marks.get(one.key + _PAYLOAD))
                    for one in found
                    if one.key not in marks
                ]

    async def _page(self, number: int, groups: AsyncIterator[list[_Held]], whole: bool) -> Found:
        rows, answered, size_bytes = [], 0, 0
        async for group in groups:
            for stored, mark in group:
                rows.append(row := await self._to_row(stored, mark, whole))
                size_bytes += row.size_bytes
            answered += 1
            if size_bytes >= _ANSWER_BYTES:
                break
        return Found(number, rows=tuple(rows), answered=answered)

    async def _to_row(self, stored: _Stored, mark: bytes | None, whole: bool) -> Row:
        body = stored.body
        if isinstance(body, int):
            body = await self._read(stored, b"body/", body)
        age_s = max(0.0, self._lease.clock_s() - stored.at_s)
        row = Row(stored.service, stored.id, stored.rank, age_s, body, stored.number, (), mark == _IS_READ)
        if mark is None:
            return row
        if not whole:
            return replace(row, payload=None)
        return replace(
            row, payload=_decode_payload(await self._read(stored, b"payload/", stored.payload_bytes))
        )

    async def _read(self, stored: _Stored, kind: bytes, size_bytes: int) -> bytes:
        key, parts = self._key(stored.service, stored), -(-size_bytes // PART_BYTES)
        return b"".join(await read_parts(self._lease, self._parts_of(stored, kind), parts, key))

    def _key(self, service: str, result: Row | Item | _Stored) -> bytes:
        return self._rows + key_name(result.id, service) + b"/%016x" % result.number

    def _parts_of(self, result: Row | Item | _Stored, kind: bytes = b"") -> bytes:
        return self._parts + b"%016x/" % result.number + kind
