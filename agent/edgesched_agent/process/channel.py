"""The agent's end of a worker's socket.

Not an asyncio transport: that takes a task to open, and holds writes back until the loop's next turn.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Callable

from edgesched._spec import limits
from edgesched._transport.framing import FrameBuffer

_READ_BYTES = 32 * limits.KIB


class Channel:
    def __init__(self, on_message: Callable[[memoryview], None]) -> None:
        """A message is valid only during the call."""
        # The worker's end stays open here too, so that what a dead worker left unread can be seen.
        self._socket, self.far_end = socket.socketpair()
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, limits.INLINE_BYTES)
        self.far_end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, limits.INLINE_BYTES)
        self._on_message = on_message
        self._incoming = FrameBuffer()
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
        incoming = self._incoming
        try:
            incoming.filled(self._socket.recv_into(incoming.room(_READ_BYTES)))
        except BlockingIOError:
            return
        while self._socket.fileno() >= 0 and (message := incoming.take()) is not None:
            self._on_message(message)


def _readable(end: socket.socket) -> bool:
    try:
        return bool(end.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    except BlockingIOError:
        return False
