"""The MQTT port of every agent: a proxy to the current broker, wherever that is."""

import asyncio
import logging
import socket
import ssl
from asyncio import StreamReader, StreamWriter
from collections.abc import Awaitable, Callable

from edgesched._background import BackgroundTasks, until_first
from edgesched._errors import TaskError
from edgesched._protocol.wire import Chunk, Ready, Tunnel
from edgesched._spec import limits
from edgesched._transport.dial import dial
from edgesched._transport.link import Link
from edgesched_agent.config.tls import HANDSHAKE_S
from edgesched_agent.mqtt.login import read_login
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.node.warnings import Warn

log = logging.getLogger(__name__)

MOST_CLIENTS = 512
_ROUTE_WAIT_S = 10.0  # a client that comes during a failover is held, not turned away
_LOGIN_WAIT_S = 30.0
_READ_BYTES = 256 * limits.KIB
BrokerPort = Callable[[], Awaitable[int]]


class MqttProxy:
    def __init__(
        self, node: LocalNode, uplink: Uplink, own_broker: Callable[[], BrokerPort | None], warn: Warn
    ) -> None:
        """`own_broker` gives None unless this agent coordinates."""
        self._node = node
        self._uplink = uplink
        self._own_broker = own_broker
        self._warn = warn
        self._clients = BackgroundTasks()

    async def run(self, sock: socket.socket, tls: ssl.SSLContext | None) -> None:
        server = await asyncio.start_server(
            self._on_client,
            sock=sock,
            limit=_READ_BYTES,
            backlog=1024,
            ssl=tls,
            ssl_handshake_timeout=HANDSHAKE_S if tls else None,
        )
        try:
            await asyncio.Future()
        finally:
            server.close()
            await self._clients.close()

    def _on_client(self, reader: StreamReader, writer: StreamWriter) -> None:
        if len(self._clients) >= MOST_CLIENTS:
            self._warn("MQTT port", f"the MQTT port has turned clients away: it takes {MOST_CLIENTS} at once")
            writer.close()
            return
        self._clients.start(self._serve(reader, writer))

    async def _serve(self, reader: StreamReader, writer: StreamWriter) -> None:
        try:
            async with asyncio.timeout(_LOGIN_WAIT_S):
                login = await read_login(reader)
            async with asyncio.timeout(_ROUTE_WAIT_S):
                await self._uplink.joined.wait()
            if link := self._uplink.link:
                # A frozen coordinator keeps its sockets open, so its loss must close the client.
                lost = asyncio.wait([link.closed])
                await until_first(self._forward(login, reader, writer), lost)
        except (OSError, TaskError) as error:
            log.debug("an MQTT client's way to the broker ended: %r", error)
        finally:
            writer.close()

    async def _forward(self, login: bytes, reader: StreamReader, writer: StreamWriter) -> None:
        if broker_port := self._own_broker():
            broker_reader, broker_writer = await _open_broker(broker_port)
            try:
                await _write(broker_writer, login)
                await until_first(_copy(reader, broker_writer), _copy(broker_reader, writer))
            finally:
                broker_writer.close()
        else:
            link = await dial(self._uplink.coordinator, self._node.context, Tunnel())
            try:
                await link.expect(Ready)
                link.send(Chunk(login))
                await _relay(link, reader, writer)
            finally:
                link.close()


async def serve_tunnel(link: Link, broker_port: BrokerPort) -> None:
    """The coordinator's end of another agent's proxy."""
    try:
        reader, writer = await _open_broker(broker_port)
    except TimeoutError:
        raise TaskError("overloaded", "the broker is not up") from None
    try:
        link.send(Ready())
        await _relay(link, reader, writer)
    finally:
        writer.close()


async def _open_broker(broker_port: BrokerPort) -> tuple[StreamReader, StreamWriter]:
    async with asyncio.timeout(_ROUTE_WAIT_S):
        return await asyncio.open_connection("127.0.0.1", await broker_port(), limit=_READ_BYTES)


async def _relay(link: Link, reader: StreamReader, writer: StreamWriter) -> None:
    async def into_link() -> None:
        while data := await reader.read(_READ_BYTES):
            link.send(Chunk(data))
            link.flush()
            await link.drain(timeout_s=None)

    async def out_of_link() -> None:
        while isinstance(chunk := await link.receive(timeout_s=None), Chunk):
            await _write(writer, chunk.data)

    await until_first(into_link(), out_of_link())


async def _copy(reader: StreamReader, writer: StreamWriter) -> None:
    while data := await reader.read(_READ_BYTES):
        await _write(writer, data)


async def _write(writer: StreamWriter, data: bytes) -> None:
    if writer.is_closing():
        raise ConnectionResetError("the other side has closed")
    writer.write(data)
    await writer.drain()
