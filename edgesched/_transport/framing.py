"""Bytes from a socket, cut into frames where they lie. Each frame is behind its length."""

import functools
import struct

from edgesched._spec import limits

LENGTH = struct.Struct(">I")
_LEAST_BYTES = 2 * limits.KIB
_KEPT_BYTES = 64 * limits.KIB  # a larger buffer goes once it is empty: a coordinator has a thousand
_TRUSTED_BYTES = 2 * limits.CHUNK_BYTES  # beyond this, room follows what has come, not what is announced
_NOTHING = memoryview(bytearray())


class FrameBuffer:
    __slots__ = ("_buffer", "_end", "_start", "awaited_bytes")

    def __init__(self) -> None:
        self.awaited_bytes = 0  # the length of the frame that `take` last found unfinished
        self._buffer = _NOTHING
        self._start = self._end = 0

    def __bool__(self) -> bool:
        return self._end > self._start

    def room(self, size_bytes: int) -> memoryview:
        """Where to receive so much, or at least the rest of a frame. Frames taken before become invalid."""
        begun_bytes = self._end - self._start
        lacking_bytes = LENGTH.size + self.awaited_bytes - begun_bytes if self.awaited_bytes else 0
        if lacking_bytes > 0:
            size_bytes = min(size_bytes, lacking_bytes)
        if self._end + size_bytes > len(self._buffer):
            begun = self._buffer[self._start : self._end]
            spare_bytes = begun_bytes
            if lacking_bytes > 0:
                spare_bytes = min(lacking_bytes, max(begun_bytes, _TRUSTED_BYTES))
            new_bytes = max(begun_bytes + max(size_bytes, spare_bytes), _LEAST_BYTES)
            if new_bytes > _KEPT_BYTES:
                _keep_buffers_mapped()
            self._buffer = memoryview(bytearray(new_bytes))
            self._buffer[:begun_bytes] = begun
            self._start, self._end = 0, begun_bytes
        return self._buffer[self._end :]

    def filled(self, size_bytes: int) -> None:
        self._end += size_bytes

    def take(self) -> memoryview | None:
        """The next frame, if it is whole."""
        start, buffer = self._start + LENGTH.size, self._buffer
        if start > self._end:
            return None
        end = start + LENGTH.unpack_from(buffer, self._start)[0]
        if end > self._end:
            self.awaited_bytes = end - start
            return None
        self._start, self.awaited_bytes = end, 0
        if end == self._end:
            self._start = self._end = 0
            if len(buffer) > _KEPT_BYTES:
                self._buffer = _NOTHING
        return buffer[start:end]


@functools.cache
def _keep_buffers_mapped() -> None:
    """glibc keeps twice the largest block that was ever freed (mallopt(3), M_MMAP_THRESHOLD).

    With less, it gives a large message's buffers back to the kernel, and the next faults on every page.
    """
    bytes(8 * limits.MIB)
