"""Buffers kept between jobs, because making one costs more than a small kernel does."""

import mmap
from collections.abc import Hashable
from typing import Generic, TypeVar

from edgesched._spec import limits

_Buffer = TypeVar("_Buffer")
_MAX_BYTES = 64 * limits.MIB
_MAX_BUFFERS = limits.ARGS


def whole_pages(size_bytes: int) -> int:
    """At least one, since OpenCL has no empty buffers."""
    return -(-size_bytes // mmap.PAGESIZE) * mmap.PAGESIZE or mmap.PAGESIZE


class BufferPool(Generic[_Buffer]):
    """Keeps the latest jobs' buffers, within bounds, by their capacity and where they may be used."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._max_bytes = min(max_bytes, _MAX_BYTES)
        self._buffers: dict[tuple[int, Hashable], list[_Buffer]] = {}
        self._count = 0
        self._bytes = 0

    def take(self, capacity: int, place: Hashable = None) -> _Buffer | None:
        if not (buffers := self._buffers.get((capacity, place))):
            return None
        self._count -= 1
        self._bytes -= capacity
        return buffers.pop()

    def give(self, capacity: int, buffer: _Buffer, place: Hashable = None) -> None:
        if capacity > self._max_bytes:
            return
        # Sizes that are still in use come back with the next job; the others are rid of for good.
        if self._bytes + capacity > self._max_bytes or self._count == _MAX_BUFFERS:
            self.clear()
        self._buffers.setdefault((capacity, place), []).append(buffer)
        self._count += 1
        self._bytes += capacity

    def clear(self) -> None:
        self._buffers.clear()
        self._count = self._bytes = 0
