"""The link: messages as length-prefixed msgpack frames over one connection."""

import asyncio
import logging
import ssl
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast, get_args

import msgspec

from edgesched._errors import Failure, TaskError, error_of
from edgesched._keys import key_of
from edgesched._protocol.wire import Hello, Message, Ping, Pong, Refused, decode_message
from edgesched._spec import limits
from edgesched._text import size_text
from edgesched._transport.framing import LENGTH, FrameBuffer

log = logging.getLogger(__name__)

HEARTBEAT_S = 0.25
FAILURE_TIMEOUT_S = 1.5
STALL_TIMEOUT_S = 30.0
_UNREAD_MESSAGES = 4  # before reading pauses, where the owner pulls them with `receive`
_UNSENT_BYTES = 512 * limits.MIB  # a peer that falls this far behind is dropped
_FRAMES_A_TURN = 16  # then other connections, and the heartbeats, have theirs
_GROUP_BYTES = 64 * limits.KIB
_PIECE_BYTES = 128 * limits.KIB  # of a long frame: the peer decrypts one while the next is encrypted
_READ_BYTES = 16 * limits.KIB  # where the transport cannot say how much has come

_encode_into = msgspec.msgpack.Encoder().encode_into
M = TypeVar("M")
_Info = Literal["peercert", "peername", "sockname"]


class LinkClosed(ConnectionError):
    pass


def on_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """For `set_exception_handler`. uvloop's TLS reports a write to a just-reset connection as a fault."""
    if "transport" in context and str(context.get("exception")).endswith("the handler is closed"):
        log.debug("a connection was reset during a write")
    else:
        loop.default_exception_handler(context)


class _Lost(asyncio.Transport):
    """Takes a lost transport's place. That one refers to its link, and holds 0.4 MB of buffers for TLS."""

    def is_closing(self) -> bool:
        return True


class Link(asyncio.BufferedProtocol):
    """Messages wait for `receive` until `listen` hands them to a callback. Pings answer themselves."""

    def __init__(self, on_open: Callable[["Link"], None] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_open = on_open
        self._transport: asyncio.Transport
        self._incoming = FrameBuffer()
        self._outgoing = bytearray()
        self._on_message: Callable[[Message], None] | None = None
        self._unread: deque[Message] = deque()
        self._arrived = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()
        self._paused = False
        self._behind = False
        self._held = False
        self._pings: dict[int, tuple[float, Callable[[float], None]]] = {}
        self._ping_number = 0
        self._silent_beats = 0
        self._closing = False
        self.tls_context: ssl.SSLContext | None = None
        self.peer_key = ""
        self.received_bytes = 0
        self.frame_bytes = limits.FRAME_BYTES  # the longest message, either way
        self.closed: asyncio.Future[str] = self._loop.create_future()  # with the reason

    @property
    def has_room(self) -> bool:
        return self._writable.is_set()

    def info(self, name: _Info) -> Any:
        return self._info[name]

    def send(self, message: Message) -> None:
        """Queues a message. All that one turn of the loop queues goes out in one write."""
        if self._closing:
            return
        frames = self._outgoing
        start = len(frames)
        _encode_into(message, frames, start + LENGTH.size)
        if (length := len(frames) - start - LENGTH.size) > self.frame_bytes:
            del frames[start:]
            limit = size_text(self.frame_bytes)
            raise TaskError("too_large", f"the message is {size_text(length)}, and the limit is {limit}")
        LENGTH.pack_into(frames, start, length)
        if len(frames) >= _GROUP_BYTES:
            self.flush()
        elif start == 0:
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        if self._outgoing and not self._transport.is_closing():
            frames, self._outgoing = self._outgoing, bytearray()
            if len(frames) <= _PIECE_BYTES:
                self._transport.write(frames)
            else:
                self._write_in_pieces(memoryview(frames))
            if not self._writable.is_set() and self._transport.get_write_buffer_size() > _UNSENT_BYTES:
                self.abort("the peer stopped reading")

    def _write_in_pieces(self, frames: memoryview) -> None:
        for start in range(0, len(frames), _PIECE_BYTES):
            if not self._transport.is_closing():
                self._transport.write(frames[start : start + _PIECE_BYTES])

    async def drain(self, timeout_s: float | None = STALL_TIMEOUT_S) -> None:
        """Waits until the peer has room for more."""
        if not self._writable.is_set():
            try:
                async with asyncio.timeout(timeout_s):
                    await self._writable.wait()
            except TimeoutError:
                self.abort(f"the peer read nothing for {timeout_s:g} s")
        if self._closing:
            raise LinkClosed(await asyncio.shield(self.closed))

    async def receive(self, timeout_s: float | None = STALL_TIMEOUT_S) -> Message:
        """The next message. A refusal is raised as a TaskError."""
        while not self._unread:
            if self.closed.done():
                raise LinkClosed(self.closed.result())
            self._arrived.clear()
            try:
                async with asyncio.timeout(timeout_s):
                    await self._arrived.wait()
            except TimeoutError:
                self.abort(f"the peer sent nothing for {timeout_s:g} s")
        message = self._unread.popleft()
        self._pace()
        if isinstance(message, Refused):
            raise error_of(message.failure)
        return message

    async def expect(self, kind: type[M]) -> M:
        message = await self.receive()
        if not isinstance(message, kind):
            self.abort(f"expected {kind.__name__}, got {type(message).__name__}")
            raise LinkClosed(self.closed.result())
        return message

    def listen(self, on_message: Callable[[Message], None]) -> None:
        self._on_message = on_message
        while self._unread:
            on_message(self._unread.popleft())
        self._pace()

    def hold(self) -> None:
        """Delivers nothing more until `go_on`, for a listener that needs time for this message."""
        self._held = True

    def go_on(self) -> None:
        self._held = False
        self._read_frames()

    def ping(self, on_pong: Callable[[float], None]) -> None:
        """Calls back with the round trip in ms, once the peer has handled all that was sent before."""
        self._ping_number += 1
        self._pings[self._ping_number] = (time.perf_counter(), on_pong)
        self.send(Ping(self._ping_number))
        self.flush()

    def send_heartbeat(self) -> None:
        """A sign of life that asks for no answer."""
        self.send(Pong(0))

    async def round_trip(self) -> float:
        answer: asyncio.Future[float] = self._loop.create_future()
        self.ping(answer.set_result)
        either: list[asyncio.Future[Any]] = [answer, self.closed]
        await asyncio.wait(either, timeout=STALL_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            self.abort("the peer did not answer a ping")
            raise LinkClosed(self.closed.result())
        return answer.result()

    def beat(self, timeout_s: float = FAILURE_TIMEOUT_S) -> None:
        """Call every HEARTBEAT_S. Silence is counted in calls, so a stall of our own is not the peer's."""
        if self._incoming:  # the peer's pings are stuck behind a long frame, so it would hear nothing
            self.send_heartbeat()
        self._silent_beats += 1
        if self._silent_beats * HEARTBEAT_S > timeout_s:
            self.abort(f"silent for {timeout_s:g} s")

    def refuse(self, failure: Failure) -> None:
        self.send(Refused(failure))
        self.close(failure.message)

    def close(self, reason: str = "closed") -> None:
        """Sends what is queued, then closes."""
        if not self._closing:
            self.flush()
            if not self._transport.is_closing():  # a second close breaks asyncio's TLS transport
                self._transport.close()
            self._end(reason)

    def abort(self, reason: str) -> None:
        if not self._closing:
            self._transport.abort()
            self._end(reason)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # Now, since a transport that is closing forgets them.
        self._info = {name: transport.get_extra_info(name) for name in get_args(_Info)}
        if tls := transport.get_extra_info("ssl_object"):
            self.tls_context, self.peer_key = tls.context, key_of(tls.getpeercert(binary_form=True))
        if self._on_open:
            self._on_open(self)

    def connection_lost(self, exc: Exception | None) -> None:
        while self._behind and not self._closing:  # its last words
            self._read_frames()
        if not self._closing:
            self._end(str(exc or "") or "the peer closed the connection")
        self._transport = _Lost()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._incoming.room(sizehint if sizehint > 0 else _READ_BYTES)

    def buffer_updated(self, nbytes: int) -> None:
        self.received_bytes += nbytes
        self._incoming.filled(nbytes)
        if not (self._behind or self._held):
            self._read_frames()

    def _read_frames(self) -> None:
        self._silent_beats = 0
        incoming, count = self._incoming, 0
        self._behind = False
        while incoming and not (self._closing or self._held):
            if (count := count + 1) > _FRAMES_A_TURN:
                self._behind = True
                self._loop.call_soon(self._read_frames)
                break
            frame = incoming.take()
            if (length := incoming.awaited_bytes if frame is None else len(frame)) > self.frame_bytes:
                return self.abort(f"a frame of {length} bytes is over the limit")
            if frame is None:
                break
            try:
                message = decode_message(frame)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                return self.abort(f"a malformed frame: {error}")
            # A Raw field points into its frame, which the next bytes overwrite.
            self._deliver(decode_message(bytes(frame)) if type(message) is Hello else message)
        if self._paused or self._behind or self._held:
            self._pace()
        return None

    def _deliver(self, message: Message) -> None:
        if type(message) is Ping:
            self.send(Pong(message.number))
        elif type(message) is Pong:
            if waiting := self._pings.pop(message.number, None):
                waiting[1]((time.perf_counter() - waiting[0]) * 1000)
        elif self._on_message:
            try:
                self._on_message(message)
            except Exception:
                # The owner starts afresh on its next connection, rather than go on half updated.
                log.exception("failed to handle %s", type(message).__name__)
                self.abort(f"an internal error on {type(message).__name__}")
        else:
            self._unread.append(message)
            self._arrived.set()
            self._pace()

    def _pace(self) -> None:
        """Reads no more while it has a backlog, so that a sender who floods is the one who waits."""
        pause = self._behind or self._held or len(self._unread) >= _UNREAD_MESSAGES
        if pause != self._paused and not self._transport.is_closing():
            self._paused = pause
            (self._transport.pause_reading if pause else self._transport.resume_reading)()

    def _end(self, reason: str) -> None:
        self._closing = True
        self._arrived.set()
        self._writable.set()
        self._pings.clear()
        if not self.closed.done():
            self.closed.set_result(reason)
