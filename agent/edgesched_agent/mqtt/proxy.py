"""The MQTT port of every agent: a proxy to the current broker, wherever that is."""

import asyncio
import logging
from asyncio import StreamReader, StreamWriter
from collections.abc import Awaitable, Callable

from edgesched._background import BackgroundTasks, until_first
from edgesched._errors import TaskError
from edgesched._protocol.records import Record
from edgesched._protocol.wire import Chunk, Ready, Tunnel
from edgesched._spec import limits
from edgesched._transport.dial import dial
from edgesched._transport.link import Link
from edgesched_agent.mqtt.broker.passwords import verify_password
from edgesched_agent.mqtt.login import Login, read_login
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.plain_logins import ADVICE, PlainRefusals, allows_plain
from edgesched_agent.node.public_port import PublicPort, exposed_peer
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.node.warnings import Warn
from edgesched_coordinator.cluster.registry import Registry

log = logging.getLogger(__name__)

MOST_CLIENTS = 512
_ROUTE_WAIT_S = 10.0  # a client that comes during a failover is held, not turned away
_LOGIN_WAIT_S = 30.0
_READ_BYTES = 256 * limits.KIB
BrokerPort = Callable[[], Awaitable[int]]


class MqttProxy:
    def __init__(
        self,
        node: LocalNode,
        uplink: Uplink,
        registry: Registry,
        refusals: PlainRefusals,
        own_broker: Callable[[], BrokerPort | None],
        warn: Warn,
    ) -> None:
        """`own_broker` gives None unless this agent coordinates."""
        self._node = node
        self._uplink = uplink
        self._registry = registry
        self._refusals = refusals
        self._own_broker = own_broker
        self._warn = warn
        self._clients = BackgroundTasks()
        self._exposed: dict[StreamWriter, str] = {}  # the users of plain connections from the network

    async def run(self, port: PublicPort) -> None:
        try:
            await port.serve(lambda: asyncio.StreamReaderProtocol(StreamReader(_READ_BYTES), self._on_client))
        finally:
            await self._clients.close()

    def cut_denied(self, news: tuple[Record, ...]) -> None:
        """Ends the plain connections of services that may no longer have one."""
        for writer, user in self._exposed.items():
            if not allows_plain(self._registry.service(user)):
                writer.transport.abort()

    def _on_client(self, reader: StreamReader, writer: StreamWriter) -> None:
        if len(self._clients) >= MOST_CLIENTS:
            self._warn("MQTT port", f"the MQTT port has turned clients away: it takes {MOST_CLIENTS} at once")
            writer.close()
            return
        self._clients.start(self._serve(reader, writer))

    async def _serve(self, reader: StreamReader, writer: StreamWriter) -> None:
        address = exposed_peer(writer.transport)
        try:
            async with asyncio.timeout(_LOGIN_WAIT_S):
                login = await read_login(reader)
            async with asyncio.timeout(_ROUTE_WAIT_S):
                await self._uplink.joined.wait()
            if address and not self._admit_plain(login, address, writer):
                await _write(writer, login.refusal(f"a login from the network needs TLS: {ADVICE}"))
            elif link := self._uplink.link:
                # A frozen coordinator keeps its sockets open, so its loss must close the client.
                lost = asyncio.wait([link.closed])
                await until_first(self._forward(login.packet, reader, writer), lost)
        except (OSError, TaskError) as error:
            log.debug("an MQTT client's way to the broker ended: %r", error)
            error.__traceback__ = None  # the reader keeps it, and that cycle would keep TLS's buffers
        finally:
            self._exposed.pop(writer, None)
            writer.close()

    def _admit_plain(self, login: Login, address: str, writer: StreamWriter) -> bool:
        service = self._registry.service(login.user)
        if allows_plain(service):  # the broker checks the password
            self._exposed[writer] = login.user
            return True
        is_its = service and not service.revoked and verify_password(login.password, service.password_hash)
        self._refusals.add(service if is_its else None, "MQTT", address)
        return False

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
