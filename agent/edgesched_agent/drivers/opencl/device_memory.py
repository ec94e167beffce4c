"""Buffers that the driver owns. Copies in, the kernel and copies out are queued, then awaited once."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import pyopencl as cl
from pyopencl import _cl

from edgesched._spec.dtypes import buffer_bytes
from edgesched._spec.task import Arg
from edgesched_agent.child import inputs
from edgesched_agent.child.job import Job, Produced, can_stay_unsaved
from edgesched_agent.child.outputs import Content
from edgesched_agent.drivers.opencl.buffers import BufferPool, Port, new_buffer
from edgesched_agent.drivers.opencl.resident_buffers import ResidentBuffers

_ZERO = bytes(4)
_SPARE_SHARE = 32  # spares come out of the headroom that the agent leaves


class _Output(NamedTuple):
    buffer: cl.Buffer
    size_bytes: int
    name: str | None  # if it is not read back


class DeviceMemory:
    def __init__(self, context: cl.Context, is_board: bool) -> None:
        # With a single wait, only the device can tell the kernel's time from the copies'.
        self.queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self.to_device_bytes = self.from_device_bytes = 0
        self.resident = ResidentBuffers(context, is_board)
        self._spares: BufferPool[cl.Buffer] = BufferPool(context.devices[0].global_mem_size // _SPARE_SHARE)
        self._in_use: dict[int, tuple[int, cl.Buffer, Port | None]] = {}  # by id, with its capacity
        self._read: dict[str, tuple[cl.Buffer, int]] = {}  # the job's blobs, by digest
        self._outputs: list[_Output] = []
        self._copies: list[cl.Event] = []  # pyopencl waits for a copy as soon as its event is dropped

    def stage(self, job: Job, arg: Arg, size_bytes: int, is_const: bool, port: Port | None) -> cl.Buffer:
        self.resident.port = port
        residence = job.residence
        if arg.mode == "out":
            buffer = self._take(size_bytes, port)
            _cl._enqueue_fill_buffer(self.queue, buffer, _ZERO, 0, buffer_bytes(size_bytes))
        elif residence is None or (digest := residence.digests.get(arg.ref or "")) is None:
            buffer = self._upload(job, arg, size_bytes, port)
        else:
            blob = self._read.get(digest) or self.resident.blobs.get(digest)
            buffer, _ = self._read[digest] = blob or (self._upload(job, arg, size_bytes, port), size_bytes)
            if arg.mode == "inout" or not is_const:
                original, buffer = buffer, self._take(size_bytes, port)
                self._copies.append(_cl._enqueue_copy_buffer(self.queue, original, buffer, size_bytes))
        if arg.mode != "in":
            name = None
            if residence is not None and residence.names and can_stay_unsaved(arg.keep, size_bytes):
                name = residence.names[sum(output.name is not None for output in self._outputs)]
            self._outputs.append(_Output(buffer, size_bytes, name))
        return buffer

    def finish(self, launch: cl.Event | None, launched_at: float) -> tuple[Sequence[Content | str], float]:
        contents = [output.name or self._download(output) for output in self._outputs]
        self.queue.finish()
        if launch is None:
            return contents, 0.0
        # Unlike the queue's, this wait reports a command that failed. All of them have ended by now.
        cl.wait_for_events([launch, *self._copies])
        start_ns = cast(int, launch.get_profiling_info(cl.profiling_info.START))
        end_ns = cast(int, launch.get_profiling_info(cl.profiling_info.END))
        return contents, max(0, end_ns - start_ns) / 1e9

    def retain(self, produced: Sequence[Produced]) -> None:
        for output, made in zip(self._outputs, produced, strict=True):
            if made.digest is not None and output.size_bytes:
                self._read.setdefault(made.digest, (output.buffer, output.size_bytes))
        for digest, blob in self._read.items():
            if self.resident.blobs.setdefault(digest, blob) is blob:
                self._in_use.pop(id(blob[0]), None)

    def release(self) -> None:
        for spare in self._in_use.values():
            self._spares.give(*spare)
        self._in_use, self._read, self._outputs, self._copies = {}, {}, [], []
        self.to_device_bytes = self.from_device_bytes = 0

    def recover(self) -> bool:
        if not self.resident.blobs:
            return False
        try:
            self.queue.finish()
        except cl.Error:
            return False
        self.release()
        self._spares.clear()
        return True

    def forget_image(self) -> None:
        """A board refuses a new image while a buffer or a kernel of the last one lives."""
        self.resident.port = None
        self._spares.clear()

    def _take(self, size_bytes: int, port: Port | None) -> cl.Buffer:
        capacity = buffer_bytes(size_bytes)
        if (buffer := self._spares.take(capacity, port)) is None:
            buffer = new_buffer(self.queue, capacity, port)
        self._in_use[id(buffer)] = capacity, buffer, port
        return buffer

    def _upload(self, job: Job, arg: Arg, size_bytes: int, port: Port | None) -> cl.Buffer:
        buffer = self._take(size_bytes, port)
        if size_bytes:
            content = inputs.view(job, arg)
            self._copies.append(_cl._enqueue_write_buffer(self.queue, buffer, content, 0, None, False))
            self.to_device_bytes += size_bytes
        return buffer

    def _download(self, output: _Output) -> Content:
        content = bytearray(output.size_bytes)
        if content:
            self._copies.append(_cl._enqueue_read_buffer(self.queue, output.buffer, content, 0, None, False))
            self.from_device_bytes += output.size_bytes
        return content
