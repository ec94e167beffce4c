"""Which results etcd has, in the order written, so that no job has to list their keys.

Each service has a queue of entries for each kind below. A queue's own key has its ends and its size, and
changes in the same transaction as its entries.
"""

from collections.abc import AsyncIterator, Iterator, Sequence

import msgspec

from edgesched._spec import limits
from edgesched_agent.cluster.etcd.chunked_values import Step, decoded, key_name, pages
from edgesched_agent.cluster.etcd.client import Operation
from edgesched_agent.cluster.etcd.lease import Lease, delete, get, put

FAILED, ENDED = "failed", "ended"  # every result is in one of these
READ, DROPPED = "read", "dropped"  # a payload that was read is in one of these too
_ENTRY_ITEMS = 32
_ENTRY_BYTES = limits.MIB
_PAGE_ENTRIES = 64
_encode = msgspec.msgpack.encode


class Item(msgspec.Struct, array_like=True, gc=False):
    id: str
    number: int
    at_s: float  # by the lease's clock
    size_bytes: int


class Queue(msgspec.Struct, array_like=True):
    service: str
    kind: str
    start: int = 0
    end: int = 0
    size_bytes: int = 0


Entry = list[Item]
_decode_entry = msgspec.msgpack.Decoder(Entry).decode
_decode_queue = msgspec.msgpack.Decoder(Queue).decode


class ResultLog:
    """`push` and `pop` take it that their steps get written. If that fails, `load` again."""

    def __init__(self, lease: Lease) -> None:
        self.queues: dict[tuple[str, str], Queue] = {}
        self.prefixes = self._ends, self._entries = (
            lease.keys.prefix + b"queues/",
            lease.keys.prefix + b"log/",
        )
        self._lease = lease

    async def load(self) -> None:
        found = [one async for page in pages(self._lease, self._ends) for one in page]
        self.queues = {(one.service, one.kind): one for one in (decoded(_decode_queue, kv) for kv in found)}

    def size_bytes(self, service: str, *kinds: str) -> int:
        return sum(queue.size_bytes for kind in kinds if (queue := self.queues.get((service, kind))))

    def push(self, service: str, kind: str, items: Sequence[Item]) -> Iterator[tuple[Entry, Step]]:
        for entry in _entries(items):
            queue = self.queues.setdefault((service, kind), Queue(service, kind))
            key = self._key(queue, queue.end)
            queue.end += 1
            queue.size_bytes += size_of(entry)
            yield entry, [put(key, _encode(entry)), self._save(queue)]

    def pop(self, queue: Queue, entries: Sequence[Entry]) -> Step:
        """They are the first of `oldest`."""
        start, queue.start = queue.start, queue.start + len(entries)
        queue.size_bytes -= sum(map(size_of, entries))
        if queue.start == queue.end:
            del self.queues[queue.service, queue.kind]
        return [delete(self._key(queue, start), self._key(queue, queue.start)), self._save(queue)]

    async def oldest(self, queue: Queue, limit: int) -> list[Entry]:
        return await self._page(queue, queue.start, min(queue.end, queue.start + limit))

    async def newest_first(self, queue: Queue) -> AsyncIterator[list[Item]]:
        for end in range(queue.end, queue.start, -_PAGE_ENTRIES):
            entries = await self._page(queue, max(queue.start, end - _PAGE_ENTRIES), end)
            yield [item for entry in entries for item in entry][::-1]

    async def _page(self, queue: Queue, start: int, end: int) -> list[Entry]:
        """An entry that is not there counts as empty."""
        (found,) = await self._lease.read([get(self._key(queue, start), self._key(queue, end))])
        entries = {one.key: decoded(_decode_entry, one) for one in found}
        return [entries.get(self._key(queue, place), []) for place in range(start, end)]

    def _key(self, queue: Queue, place: int) -> bytes:
        return self._entries + key_name(queue.service, queue.kind) + b"/%012x" % place

    def _save(self, queue: Queue) -> Operation:
        key = self._ends + key_name(queue.service, queue.kind)
        return put(key, _encode(queue)) if queue.start < queue.end else delete(key)


def size_of(entry: Entry) -> int:
    return sum(item.size_bytes for item in entry)


def _entries(items: Sequence[Item]) -> Iterator[Entry]:
    """They are small, since an entry's results are dropped together."""
    entry, size_bytes = [], 0
    for item in items:
        entry.append(item)
        size_bytes += item.size_bytes
        if len(entry) >= _ENTRY_ITEMS or size_bytes >= _ENTRY_BYTES:
            yield entry
            entry, size_bytes = [], 0
    if entry:
        yield entry
