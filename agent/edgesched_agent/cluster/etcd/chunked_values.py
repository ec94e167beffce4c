"""Values of any size under one prefix, within etcd's default limits of 1.5 MiB and 128 operations a request.

A large value's parts are written first, under a name that no earlier write used. The value's own key then
switches to them, and drops the old ones, in one transaction.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from functools import lru_cache
from itertools import count
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from edgesched._spec import limits
from edgesched_agent.cluster.etcd.client import Operation
from edgesched_agent.cluster.etcd.lease import Lease, delete, put
from edgesched_agent.config.settings import AgentError

PART_BYTES = 256 * limits.KIB
_REQUEST_BYTES = limits.MIB
REQUEST_OPERATIONS = 120
_PAGE_KEYS = 256
T = TypeVar("T")
Step = list[Operation]  # operations that must share a transaction


class _Stored(msgspec.Struct, array_like=True):
    start: bytes
    edition: bytes = b""  # of the parts that follow it, if any do
    parts: int = 0


_decode = msgspec.msgpack.Decoder(_Stored).decode


def beyond(prefix: bytes) -> bytes:
    """The first key after all that start with the prefix, which ends in a slash."""
    return prefix[:-1] + b"0"


def key_name(*words: str) -> bytes:
    return b"/".join(map(_quoted, words))


@lru_cache(1024)  # a task's id is in several keys, one soon after another
def _quoted(word: str) -> bytes:
    return quote(word, safe="").encode()


def decoded(decode: Callable[[bytes], T], found: Any) -> T:
    try:
        return decode(found.value)
    except msgspec.DecodeError as error:
        raise _damaged(found.key, str(error)) from None


async def pages(lease: Lease, prefix: bytes, *, keys_only: bool = False) -> AsyncIterator[Any]:
    start = prefix
    while True:
        page = await lease.keys.client.range(start, beyond(prefix), limit=_PAGE_KEYS, keys_only=keys_only)
        yield page.kvs
        if not page.more:
            return
        start = page.kvs[-1].key + b"\0"


def put_parts(prefix: bytes, value: bytes, start: int = 0) -> list[Step]:
    starts = range(start, len(value), PART_BYTES)
    return [[put(prefix + b"%010d" % at, value[at : at + PART_BYTES])] for at in starts]


async def read_parts(lease: Lease, prefix: bytes, expected: int, owner: bytes) -> list[bytes]:
    parts = [found.value async for page in pages(lease, prefix) for found in page]
    if len(parts) != expected:
        await lease.confirm()  # a successor may have replaced them
        raise _damaged(owner, f"{len(parts)} of its {expected} parts are there")
    return parts


async def write_steps(lease: Lease, steps: Iterable[Step]) -> None:
    """In order, in as few transactions as will do."""
    request: dict[bytes, Operation] = {}  # by key: etcd refuses to put one twice in a transaction
    size_bytes = 0
    for step in steps:
        step_bytes = sum([operation.size_bytes for operation in step])
        if size_bytes + step_bytes > _REQUEST_BYTES or len(request) + len(step) > REQUEST_OPERATIONS:
            await lease.write(list(request.values()))
            request, size_bytes = {}, 0
        for operation in step:
            request[operation.key] = operation
        size_bytes += step_bytes
    if request:
        await lease.write(list(request.values()))


class ChunkedValues:
    """Values that change. It remembers their names, so they must be few."""

    def __init__(self, lease: Lease, name: str) -> None:
        self._lease = lease
        self._values = lease.keys.prefix + f"{name}/".encode()
        self._parts = lease.keys.prefix + f"{name}-parts/".encode()
        self._held: set[bytes] = set()  # the names that etcd may have
        self._large: set[bytes] = set()  # those that it may have parts of
        self._editions = count()

    async def read(self, decode: Callable[[bytes], T]) -> AsyncIterator[list[T]]:
        """Every value, a page at a time. Read them all before writing."""
        in_use = set()
        async for page in pages(self._lease, self._values):
            values = []
            for found in page:
                name = found.key.removeprefix(self._values)
                try:
                    stored = _decode(found.value)
                    values.append(decode(await self._whole(name, stored)))
                except msgspec.DecodeError as error:
                    raise _damaged(found.key, str(error)) from None
                self._held.add(name)
                if stored.parts:
                    self._large.add(name)
                    in_use.add(self._parts_of(name, stored.edition))
            yield values
        async for page in pages(self._lease, self._parts, keys_only=True):
            # A coordinator died between the parts and their value.
            for stray in {found.key.rpartition(b"/")[0] + b"/" for found in page} - in_use:
                await self._lease.write([delete(stray, beyond(stray))])

    async def write(self, changes: Mapping[bytes, bytes | None], first: Iterable[Step] = ()) -> bool:
        """None drops a value. Each change is atomic, but not all together. Returns whether any was needed."""
        steps = [*first, *(step for name, value in changes.items() for step in self._steps(name, value))]
        await write_steps(self._lease, steps)
        for name, value in changes.items():
            if value is None:
                self._held.discard(name)
            if value is None or len(value) <= PART_BYTES:
                self._large.discard(name)
        return bool(steps)

    async def clear(self) -> None:
        await self._lease.write([delete(prefix, beyond(prefix)) for prefix in (self._values, self._parts)])

    def _steps(self, name: bytes, value: bytes | None) -> list[Step]:
        key, edition = self._values + name, b"%016x%016x" % (self._lease.epoch, next(self._editions))
        old_parts = []
        if name in self._large:
            old_parts = [delete(self._parts + name + b"/", self._parts_of(name, edition))]
        if value is None:
            return [[delete(key), *old_parts]] if name in self._held else []
        steps = put_parts(self._parts_of(name, edition), value, PART_BYTES) if len(value) > PART_BYTES else []
        self._held.add(name)
        if steps:
            self._large.add(name)
        stored = _Stored(value[:PART_BYTES], edition if steps else b"", len(steps))
        return [*steps, [put(key, msgspec.msgpack.encode(stored)), *old_parts]]

    def _parts_of(self, name: bytes, edition: bytes) -> bytes:
        return self._parts + name + b"/" + edition + b"/"

    async def _whole(self, name: bytes, stored: _Stored) -> bytes:
        if not stored.parts:
            return stored.start
        prefix, key = self._parts_of(name, stored.edition), self._values + name
        return b"".join([stored.start, *await read_parts(self._lease, prefix, stored.parts, key)])


def _damaged(key: bytes, cause: str) -> AgentError:
    name = key.decode(errors="replace")
    return AgentError(f"the key {name} in etcd is damaged ({cause}); delete it with `etcdctl del`")
