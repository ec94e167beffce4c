"""Buffers that the driver owns. Copies in, the kernel and copies out are queued, then awaited once."""

from typing import cast

import pyopencl as cl
from pyopencl import _cl

from edgesched._task import Arg
from edgesched_agent.workers import inputs
from edgesched_agent.workers.job import Job
from edgesched_agent.workers.opencl.spares import Spares, whole_pages
from edgesched_agent.workers.outputs import Content

_ZERO = bytes(4)


class DeviceMemory:
    def __init__(self, context: cl.Context) -> None:
        # With a single wait, only the device can tell the kernel's time from the copies'.
        self.queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self._context = context
        self._spares: Spares[cl.Buffer] = Spares()
        self._in_use: list[tuple[int, cl.Buffer]] = []
        self._outputs: list[tuple[int, cl.Buffer]] = []
        self._copies: list[cl.Event] = []  # pyopencl waits for a copy as soon as its event is dropped

    def stage(self, job: Job, arg: Arg, size_bytes: int) -> cl.Buffer:
        capacity = whole_pages(size_bytes)
        if (buffer := self._spares.take(capacity)) is None:
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, capacity)
        self._in_use.append((capacity, buffer))
        if arg.mode == "out":
            _cl._enqueue_fill_buffer(self.queue, buffer, _ZERO, 0, capacity)
        elif size_bytes:
            content = inputs.view(job, arg)
            self._copies.append(_cl._enqueue_write_buffer(self.queue, buffer, content, 0, None, False))
        if arg.mode != "in":
            self._outputs.append((size_bytes, buffer))
        return buffer

    def finish(self, launch: cl.Event | None, launched_at: float) -> tuple[list[Content], float]:
        contents: list[Content] = []
        for size_bytes, buffer in self._outputs:
            contents.append(content := bytearray(size_bytes))
            if size_bytes:
                self._copies.append(_cl._enqueue_read_buffer(self.queue, buffer, content, 0, None, False))
        self.queue.finish()
        if launch is None:
            return contents, 0.0
        # Unlike the queue's, this wait reports a command that failed. All of them have ended by now.
        cl.wait_for_events([launch, *self._copies])
        start_ns = cast(int, launch.get_profiling_info(cl.profiling_info.START))
        end_ns = cast(int, launch.get_profiling_info(cl.profiling_info.END))
        return contents, max(0, end_ns - start_ns) / 1e9

    def release(self) -> None:
        for capacity, buffer in self._in_use:
            self._spares.give(capacity, buffer)
        self._in_use, self._outputs, self._copies = [], [], []
