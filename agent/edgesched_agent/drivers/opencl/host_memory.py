"""Buffers for a CPU device, whose kernels run inside the worker's own address space.

Each is a mapping of its own, used in place, between read-only margins. So a stray write either stays in
the buffer's last page or kills the worker at once, and never corrupts the heap for a later task. Stray
reads get zeros: published stencil kernels read past their arrays' edges, and work everywhere else.
"""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Sequence
from time import perf_counter

import pyopencl as cl

from edgesched._spec import limits
from edgesched._spec.task import Arg
from edgesched_agent.child import inputs
from edgesched_agent.child.job import Job, Produced
from edgesched_agent.child.outputs import Content
from edgesched_agent.drivers.opencl.buffers import BufferPool, Port

_MARGIN_BYTES = 1 * limits.MIB
_HUGE_PAGE_BYTES = 2 * limits.MIB
_MAP_FIXED = 0x10
_WRITABLE = mmap.PROT_READ | mmap.PROT_WRITE
_ZEROS = memoryview(bytes(mmap.PAGESIZE))

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.mmap.restype = ctypes.c_void_p


class _Block:
    __slots__ = ("address", "buffer", "view")

    def __init__(self, context: cl.Context, capacity: int, file_fd: int | None = None) -> None:
        """Zeros, or a private mapping of the file. Raises OSError."""
        region = mmap.mmap(-1, capacity + 2 * _MARGIN_BYTES, flags=mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(region)) + _MARGIN_BYTES
        for margin in (self.address - _MARGIN_BYTES, self.address + capacity):
            _check(_libc.mprotect(margin, _MARGIN_BYTES, mmap.PROT_READ) == 0)
        if file_fd is not None:
            flags = mmap.MAP_PRIVATE | _MAP_FIXED
            _check(_libc.mmap(self.address, capacity, _WRITABLE, flags, file_fd, 0) == self.address)
        elif capacity > _HUGE_PAGE_BYTES:
            with contextlib.suppress(OSError):  # Linux may be built without them
                region.madvise(mmap.MADV_HUGEPAGE, _MARGIN_BYTES, capacity)
        self.view = memoryview(region)[_MARGIN_BYTES:-_MARGIN_BYTES]
        self.buffer = cl.Buffer(context, cl.mem_flags.USE_HOST_PTR, hostbuf=self.view)


def _check(succeeded: bool) -> None:
    if not succeeded:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class HostMemory:
    to_device_bytes = from_device_bytes = 0

    def __init__(self, context: cl.Context) -> None:
        self.queue = cl.CommandQueue(context)
        self._context = context
        self._spares: BufferPool[_Block] = BufferPool()
        self._reusable: list[_Block] = []
        self._mapped: list[_Block] = []
        self._outputs: list[Content] = []

    def works_in_place(self) -> bool:
        """OpenCL lets a driver work on a copy of the host's memory, so see whether this one does."""
        block = _Block(self._context, mmap.PAGESIZE)
        cl.enqueue_copy(self.queue, block.buffer, b"to")
        block.view[2:6] = b" fro"
        seen = bytearray(6)
        cl.enqueue_copy(self.queue, seen, block.buffer)
        return seen == bytes(block.view[:6]) == b"to fro"

    def stage(self, job: Job, arg: Arg, size_bytes: int, is_const: bool, port: Port | None) -> cl.Buffer:
        capacity = -(-size_bytes // mmap.PAGESIZE) * mmap.PAGESIZE or mmap.PAGESIZE  # no buffer may be empty
        if arg.ref is not None and arg.mode == "in" and size_bytes >= inputs.MAP_FROM_BYTES:
            with inputs.open_ref(job, arg) as file:
                self._mapped.append(_Block(self._context, capacity, file.fileno()))
            return self._mapped[-1].buffer
        if (block := self._spares.take(capacity)) is None:
            block = _Block(self._context, capacity)
        elif arg.mode != "out":
            block.view[size_bytes:] = _ZEROS[: capacity - size_bytes]
        elif capacity == mmap.PAGESIZE:
            block.view[:] = _ZEROS
        else:
            ctypes.memset(block.address, 0, capacity)
        self._reusable.append(block)
        if arg.mode != "out":
            block.view[:size_bytes] = inputs.view(job, arg) if arg.data is None else arg.data
        if arg.mode != "in":
            self._outputs.append(block.view[:size_bytes])
        return block.buffer

    def finish(self, launch: cl.Event | None, launched_at: float) -> tuple[list[Content], float]:
        if launch is not None:
            launch.wait()
        return self._outputs, perf_counter() - launched_at

    def retain(self, produced: Sequence[Produced]) -> None:
        """Nothing: the system's page cache does that for files."""

    def recover(self) -> bool:
        return False

    def release(self) -> None:
        for block in self._reusable:
            self._spares.give(len(block.view), block)
        self._reusable, self._mapped, self._outputs = [], [], []
