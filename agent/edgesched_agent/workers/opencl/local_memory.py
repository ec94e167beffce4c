"""Clears a CPU's local memory, of which each of the driver's threads keeps its own from kernel to kernel."""

import struct
from collections.abc import Hashable
from typing import Any

import pyopencl as cl

from edgesched_agent.workers.opencl.driver import Driver

# Each group waits for the others, so that every thread takes one. The wait ends in any case, in about 0.1 s.
_SOURCE = """
__kernel void clear(__local volatile uint4 *memory, uint count, __global volatile uint *seen, uint before) {
    for (uint i = 0; i < count; i++) memory[i] = 0;
    atomic_inc(seen);
    for (int spins = 0; *seen - before < get_num_groups(0) && spins < 1 << 26; spins++) {}
}"""
_VECTOR_BYTES = 16


class LocalMemory:
    def __init__(self, driver: Driver, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._threads = driver.device.max_compute_units
        self._limit_bytes = driver.device.local_mem_size
        self._kernel: Any = cl.Kernel(driver.build(_SOURCE, ()), "clear")  # the stubs lack local memory
        self._seen = cl.Buffer(driver.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=bytes(4))
        self._kernel.set_arg(2, self._seen)
        self._groups = 0
        self._last_call: Hashable = None
        self._clear(_VECTOR_BYTES)  # the driver compiles it now
        queue.finish()

    def prepare(self, call: Hashable, size_bytes: int) -> None:
        """Queues a clearing, unless the same call was the last: on a busy node it takes milliseconds."""
        if call != self._last_call:
            self._last_call = call
            self._clear(size_bytes)

    def _clear(self, size_bytes: int) -> None:
        count = min(size_bytes + _VECTOR_BYTES - 1, self._limit_bytes) // _VECTOR_BYTES
        self._kernel.set_arg(0, cl.LocalMemory(count * _VECTOR_BYTES))
        self._kernel.set_arg(1, struct.pack("=I", count))
        self._kernel.set_arg(3, struct.pack("=I", self._groups))
        cl.enqueue_nd_range_kernel(self._queue, self._kernel, (self._threads,), (1,))
        self._groups = (self._groups + self._threads) % 2**32
