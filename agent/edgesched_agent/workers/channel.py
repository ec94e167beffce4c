"""The agent's end of a worker's socket.

Not an asyncio transport: that takes a task to open, and holds writes back until the loop's next turn.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Callable

from edgesched import _limits
from edgesched_agent.workers.messages import LENGTH

_READ_BYTES = 64 * _limits.KIB
_KEPT_BYTES = _limits.INLINE_BYTES + _READ_BYTES  # a stream of frames should not fault in new pages for each


class Channel:
    def __init__(self, on_message: Callable[[memoryview], None]) -> None:
        """A message is valid only during the call."""
        # The worker's end stays open here too, so that what a dead worker left unread can be seen.
        self._socket, self.far_end = socket.socketpair()
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _limits.INLINE_BYTES)
        self.far_end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _limits.INLINE_BYTES)
        self._on_message = on_message
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._start = self._filled = 0
        self._unsent: deque[memoryview] = deque()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._read)

    def send(self, frame: bytearray) -> None:
        sent = 0
        if not self._unsent:
            sent = self._send(frame)
            if sent == len(frame):
                return
            self._loop.add_writer(self._socket.fileno(), self._write)
        self._unsent.append(memoryview(frame)[sent:])

    def delivered(self) -> bool:
        """Whether the worker has read everything that it was sent."""
        return not (self._unsent or _readable(self.far_end))

    def readable(self) -> bool:
        return _readable(self._socket)

    def read_rest(self) -> None:
        """Hands on what a worker wrote before it ended."""
        while self._socket.fileno() >= 0 and self.readable():
            self._read()

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
            self.far_end.close()
            self._unsent.clear()

    def _send(self, data: bytearray | memoryview) -> int:
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0

    def _write(self) -> None:
        data = self._unsent.popleft()
        if rest := data[self._send(data) :]:
            self._unsent.appendleft(rest)
        elif not self._unsent:
            self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        if self._filled == len(self._buffer):
            self._move_to(_READ_BYTES)
        try:
            self._filled += self._socket.recv_into(self._buffer[self._filled :])
        except BlockingIOError:
            return
        while self._filled - self._start >= LENGTH.size and self._socket.fileno() >= 0:
            frame_bytes = LENGTH.size + LENGTH.unpack_from(self._buffer, self._start)[0]
            end = self._start + frame_bytes
            if end > self._filled:
                if end > len(self._buffer):
                    self._move_to(max(frame_bytes, _READ_BYTES))
                return
            message = self._buffer[self._start + LENGTH.size : end]
            self._start = end
            if end == self._filled:
                self._start = self._filled = 0
                if len(self._buffer) > _KEPT_BYTES:
                    self._move_to(_READ_BYTES)
            self._on_message(message)

    def _move_to(self, size_bytes: int) -> None:
        """Carries the start of an unfinished frame over to a new buffer."""
        begun = self._buffer[self._start : self._filled]
        self._buffer = memoryview(bytearray(size_bytes))
        self._start, self._filled = 0, len(begun)
        self._buffer[: self._filled] = begun


def _readable(end: socket.socket) -> bool:
    try:
        return bool(end.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    except BlockingIOError:
        return False
