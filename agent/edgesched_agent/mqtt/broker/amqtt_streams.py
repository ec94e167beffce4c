"""A client's connection as amqtt sees it, with the bounds that amqtt lacks."""

# mypy: disable-error-code="import-untyped"

import asyncio
import io

from amqtt.adapters import ReaderAdapter, WriterAdapter

from edgesched._spec.limits import BROKER_PACKET_BYTES, MIB
from edgesched_agent.mqtt.broker.rules import QUEUED_BYTES


async def read_packet(stream: asyncio.StreamReader, limit_bytes: int, silence_s: float | None) -> bytes:
    """One whole packet. ConnectionError if the stream ends, falls silent, or announces too large a one."""
    try:
        async with asyncio.timeout(silence_s):
            header = await stream.readexactly(2)
            while header[-1] & 0x80 and len(header) < 5:
                header += await stream.readexactly(1)
        missing = sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(header[1:]))
        if header[-1] & 0x80 or missing >= limit_bytes:
            raise ConnectionResetError(f"a packet of {missing} bytes is too large")
        parts = [header]
        while missing:
            async with asyncio.timeout(silence_s):
                parts.append(await stream.readexactly(min(missing, MIB // 16)))
            missing -= len(parts[-1])
    except (TimeoutError, asyncio.IncompleteReadError) as error:
        raise ConnectionResetError("the client has gone") from error
    return b"".join(parts)


class Reader(ReaderAdapter):  # type: ignore[misc]
    """Hands over a packet only when the messages before it have been routed.

    Left to itself, amqtt reads ahead without limit, and drops what it has read when the client leaves.
    """

    def __init__(self, stream: asyncio.StreamReader, first_packet: bytes, keepalive_s: int) -> None:
        self.unrouted: asyncio.Queue[object] = asyncio.Queue()
        self._stream = stream
        self._silence_s = 1.5 * keepalive_s or None
        self._packet = io.BytesIO(first_packet)
        self._left = len(first_packet)

    async def read(self, n: int = -1) -> bytes:
        if n and not self._left:
            self._packet.close()
            await asyncio.sleep(0)  # amqtt handles each packet in a new task
            await self.unrouted.join()
            packet = await read_packet(self._stream, BROKER_PACKET_BYTES, self._silence_s)
            self._packet, self._left = io.BytesIO(packet), len(packet)
        if not 0 <= n <= self._left:
            raise ConnectionAbortedError("a field is longer than its packet")
        self._left -= n
        return self._packet.read(n)

    def feed_eof(self) -> None:
        self._stream.feed_eof()


class Writer(WriterAdapter):  # type: ignore[misc]
    """Never waits, so one slow client delays no other. One that falls too far behind is cut off."""

    def __init__(self, stream: asyncio.StreamWriter) -> None:
        self._transport = stream.transport
        self._peer: tuple[str, int] = stream.get_extra_info("peername")

    def write(self, data: bytes) -> None:
        if self._transport.is_closing():
            return
        if self._transport.get_write_buffer_size() > QUEUED_BYTES:
            self._transport.abort()
        else:
            self._transport.write(data)

    async def drain(self) -> None:
        pass

    async def close(self) -> None:
        self._transport.close()

    def get_peer_info(self) -> tuple[str, int]:
        return self._peer

    def get_ssl_info(self) -> None:
        return None
