"""Makes buffers, and keeps them between jobs, because making one costs more than a small kernel does."""

from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

import pyopencl as cl

from edgesched._spec import limits

_Buffer = TypeVar("_Buffer")
_MAX_BYTES = 64 * limits.MIB
_MAX_BUFFERS = limits.ARGS


class Port(NamedTuple):
    """A pointer parameter of a kernel on a board. The design wires each to a memory bank."""

    kernel: cl.Kernel
    position: int


def new_buffer(queue: cl.CommandQueue, capacity: int, port: Port | None) -> cl.Buffer:
    """On a board, it may be passed to that port only. It can still be copied to any other buffer."""
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, capacity)
    if port is not None:
        # XRT learns a buffer's bank from its first parameter, and cannot write to it before then.
        port.kernel.set_arg(port.position, buffer)
        # Until a buffer has migrated, XRT writes to the host's side of it, yet copies from the card's.
        cl.enqueue_migrate_mem_objects(queue, [buffer], cl.mem_migration_flags.CONTENT_UNDEFINED)
    return buffer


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
