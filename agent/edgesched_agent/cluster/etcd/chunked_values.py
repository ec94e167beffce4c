"""Values of any size under one prefix, within etcd's default limits of 1.5 MiB and 128 operations a request.

A large value's parts are written first, under a name that no earlier write used. The value's own key then
switches to them, and drops the old ones, in one transaction.
"""

from collections.abc import AsyncIterator, Callable, Mapping
from itertools import count
from typing import Any, TypeVar

import msgspec

from edgesched._spec import limits
from edgesched_agent.cluster.etcd.lease import Lease, delete, put
from edgesched_agent.config.settings import AgentError

_PART_BYTES = 256 * limits.KIB
_REQUEST_BYTES = limits.MIB
_REQUEST_OPERATIONS = 120
_PAGE_KEYS = 256
T = TypeVar("T")


class _Stored(msgspec.Struct, array_like=True):
    start: bytes
    edition: bytes = b""  # of the parts that follow it, if any do
    parts: int = 0


_decode = msgspec.msgpack.Decoder(_Stored).decode


def beyond(prefix: bytes) -> bytes:
    """The first key after all that start with the prefix, which ends in a slash."""
    return prefix[:-1] + b"0"


class ChunkedValues:
    def __init__(self, lease: Lease, name: str) -> None:
        self._lease = lease
        self._client = lease.keys.client
        self._values = lease.keys.prefix + f"{name}/".encode()
        self._parts = lease.keys.prefix + f"{name}-parts/".encode()
        self._held: set[bytes] = set()  # the names that etcd may have
        self._large: set[bytes] = set()  # those that it may have parts of
        self._editions = count()

    async def read(self, decode: Callable[[bytes], T]) -> AsyncIterator[list[T]]:
        """Every value, a page at a time. Read them all before writing."""
        in_use = set()
        async for page in self._pages(self._values):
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
        async for page in self._pages(self._parts, keys_only=True):
            # A coordinator died between the parts and their value.
            for stray in {found.key.rpartition(b"/")[0] + b"/" for found in page} - in_use:
                await self._lease.write([delete(stray, beyond(stray))])

    async def write(self, changes: Mapping[bytes, bytes | None]) -> bool:
        """None drops a value. Each change is atomic, but not all together. Returns whether any was needed."""
        request: list[Any] = []
        size_bytes = 0
        for name, value in changes.items():
            for step in self._steps(name, value):
                step_bytes = sum(operation.ByteSize() for operation in step)
                if size_bytes + step_bytes > _REQUEST_BYTES or len(request) + len(step) > _REQUEST_OPERATIONS:
                    await self._lease.write(request)
                    request, size_bytes = [], 0
                request += step
                size_bytes += step_bytes
        if request:
            await self._lease.write(request)
        for name, value in changes.items():
            if value is None:
                self._held.discard(name)
            if value is None or len(value) <= _PART_BYTES:
                self._large.discard(name)
        return bool(request)

    async def clear(self) -> None:
        await self._lease.write([delete(prefix, beyond(prefix)) for prefix in (self._values, self._parts)])

    def _steps(self, name: bytes, value: bytes | None) -> list[list[Any]]:
        """The operations of one step must share a transaction."""
        key, edition = self._values + name, b"%016x%016x" % (self._lease.epoch, next(self._editions))
        new_parts = self._parts_of(name, edition)
        old_parts = [delete(self._parts + name + b"/", new_parts)] if name in self._large else []
        if value is None:
            return [[delete(key), *old_parts]] if name in self._held else []
        starts = range(_PART_BYTES, len(value), _PART_BYTES)
        self._held.add(name)
        if starts:
            self._large.add(name)
        stored = _Stored(value[:_PART_BYTES], edition if starts else b"", len(starts))
        steps = [[put(new_parts + b"%010d" % at, value[at : at + _PART_BYTES])] for at in starts]
        return [*steps, [put(key, msgspec.msgpack.encode(stored)), *old_parts]]

    def _parts_of(self, name: bytes, edition: bytes) -> bytes:
        return self._parts + name + b"/" + edition + b"/"

    async def _whole(self, name: bytes, stored: _Stored) -> bytes:
        if not stored.parts:
            return stored.start
        parts = [
            found.value async for page in self._pages(self._parts_of(name, stored.edition)) for found in page
        ]
        if len(parts) != stored.parts:
            await self._lease.confirm()  # a successor may have replaced them
            raise _damaged(self._values + name, f"{len(parts)} of its {stored.parts} parts are there")
        return b"".join([stored.start, *parts])

    async def _pages(self, prefix: bytes, *, keys_only: bool = False) -> AsyncIterator[Any]:
        start = prefix
        while True:
            page = await self._client.range(start, beyond(prefix), limit=_PAGE_KEYS, keys_only=keys_only)
            yield page.kvs
            if not page.more:
                return
            start = page.kvs[-1].key + b"\0"


def _damaged(key: bytes, cause: str) -> AgentError:
    name = key.decode(errors="replace")
    return AgentError(f"the key {name} in etcd is damaged ({cause}); delete it with `etcdctl del`")
