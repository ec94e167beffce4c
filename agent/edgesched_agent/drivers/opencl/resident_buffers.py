"""The blobs that this worker holds on its device, and their moves on a second queue while a kernel runs.

The agent decides what comes and goes. A held buffer is never written to.
"""

import hashlib
import mmap
from functools import cached_property
from typing import Any

import pyopencl as cl
from pyopencl import _cl

from edgesched._errors import Failure
from edgesched._spec import limits
from edgesched._spec.dtypes import buffer_bytes
from edgesched_agent.child.files import FILES
from edgesched_agent.child.messages import DataReply, DataRequest, Drop, Load, Save
from edgesched_agent.drivers.opencl.buffers import Port, new_buffer

_READ_BYTES = 8 * limits.MIB


class ResidentBuffers:
    """Two threads use it. Each step on the dict is atomic, and a buffer lives while either refers to it."""

    def __init__(self, context: cl.Context, is_board: bool) -> None:
        self.blobs: dict[str, tuple[cl.Buffer, int]] = {}  # by digest, with its size in bytes
        self.port: Port | None = None  # the last that a job used
        self._context = context
        self._is_board = is_board

    def do(self, request: DataRequest) -> DataReply:
        try:
            match request:
                case Load(digest, path):
                    self._load(digest, path)
                case Save(digest, path):
                    return DataReply(sha256=self._save(digest, path))
                case Drop(digests):
                    for digest in digests:
                        self.blobs.pop(digest, None)
        except (cl.Error, KeyError, ValueError) as error:
            return DataReply(Failure("crashed", f"the copy failed: {error!r}"))
        except OSError as error:
            return DataReply(Failure("overloaded", f"the node cannot write to its disk: {error.strerror}"))
        return DataReply()

    @cached_property
    def _queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self._context)

    def _own_port(self) -> Port | None:
        """Any bank will do for a blob, which jobs only copy. A running job's kernel must be left alone."""
        if not self._is_board:
            return None
        if (port := self.port) is None:
            raise ValueError("the board has run nothing yet")
        program: Any = port.kernel.program  # a wrapper, which the stubs do not know
        return Port(cl.Kernel(program._get_prg(), port.kernel.function_name), port.position)

    def _load(self, digest: str, path: str) -> None:
        with open(path, "rb", opener=FILES.opener) as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        buffer = new_buffer(self._queue, buffer_bytes(len(content)), self._own_port())
        _cl._enqueue_write_buffer(self._queue, buffer, content, 0, None, False).wait()
        self.blobs[digest] = buffer, len(content)

    def _save(self, digest: str, path: str) -> str:
        buffer, size_bytes = self.blobs[digest]
        checksum, room = hashlib.sha256(), memoryview(bytearray(min(size_bytes, _READ_BYTES)))
        with open(path, "wb", opener=FILES.opener) as file:
            for offset in range(0, size_bytes, _READ_BYTES):
                part = room[: size_bytes - offset]
                _cl._enqueue_read_buffer(self._queue, buffer, part, offset, None, False).wait()
                checksum.update(part)
                file.write(part)
        return checksum.hexdigest()
