"""The broker where Mosquitto is missing: `amqtt_child MESH PORT`, run in the broker's folder.

Logins are checked here, before amqtt sees the connection: it would end the session of whoever has the
same client id first, and look at the password second.
"""

# mypy: disable-error-code="import-untyped"

import asyncio
import contextlib
import logging
import signal
import sys
from pathlib import Path

import uvloop
from amqtt.adapters import BufferReader
from amqtt.errors import AMQTTError, MQTTError, NoDataError
from amqtt.mqtt.connack import NOT_AUTHORIZED, UNACCEPTABLE_PROTOCOL_VERSION, ConnackPacket
from amqtt.mqtt.connect import ConnectPacket, ConnectVariableHeader
from amqtt.mqtt.packet import CONNECT, MQTTFixedHeader
from msgspec import Struct

from edgesched._spec.limits import MIB
from edgesched_agent.mqtt.broker.amqtt_router import LISTENER, Router
from edgesched_agent.mqtt.broker.amqtt_streams import Reader, Writer, read_packet
from edgesched_agent.mqtt.broker.passwords import verify_password
from edgesched_agent.mqtt.broker.rules import PASSWORD_FILE

log = logging.getLogger(__name__)

_CONNECT_BYTES = MIB // 4
_CONNECT_TIMEOUT_S = 30.0
_MQTT_3_1_1 = 4
_BRIDGE_BIT = 0x80


class _Connection(Struct, frozen=True):
    user: str
    password_hash: str
    transport: asyncio.WriteTransport
    ended: asyncio.Event


class _Logins:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._hashes: dict[str, str] = {}
        self._connections: dict[str, _Connection] = {}  # by client id

    def reload(self) -> None:
        lines = Path(PASSWORD_FILE).read_text().splitlines()
        self._hashes = dict(line.split(":") for line in lines)
        for connection in self._connections.values():
            if self._hashes.get(connection.user) != connection.password_hash:
                connection.transport.abort()

    async def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            try:
                refusal = await self._serve(reader, writer)
            except (ConnectionError, AMQTTError, MQTTError, NoDataError) as error:
                log.info("a connection ended before its login: %r", error)
                return
            if refusal is not None and not writer.is_closing():
                writer.write(ConnackPacket.build(0, refusal).to_bytes())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> int | None:
        """Serve a connection to its end, or return the CONNACK code that refuses it."""
        packet = BufferReader(await read_packet(reader, _CONNECT_BYTES, _CONNECT_TIMEOUT_S))
        fixed = await MQTTFixedHeader.from_stream(packet)
        if fixed.packet_type != CONNECT:
            raise ConnectionAbortedError("the first packet is not a CONNECT")
        header = await ConnectVariableHeader.from_stream(packet, fixed)
        if header.proto_level & ~_BRIDGE_BIT != _MQTT_3_1_1:
            return int(UNACCEPTABLE_PROTOCOL_VERSION)
        connect = await ConnectPacket.from_stream(packet, fixed, header)
        password_hash = self._hashes.get(connect.username, "")
        if not verify_password(connect.password or "", password_hash):
            return int(NOT_AUTHORIZED)

        # Under its user's name, a client id can evict or resume no other user's session.
        client_id = f"{connect.username}/{connect.client_id}"
        while earlier := self._connections.get(client_id):
            earlier.transport.abort()
            await earlier.ended.wait()
        if self._hashes.get(connect.username) != password_hash:  # revoked during that wait
            return int(NOT_AUTHORIZED)

        connection = _Connection(connect.username, password_hash, writer.transport, asyncio.Event())
        self._connections[client_id] = connection
        if header.proto_level & _BRIDGE_BIT:
            self._router.bridges.add(client_id)
        try:
            # The Reader keeps the time: amqtt never drops a silent client.
            keepalive_s = header.keep_alive
            connect.payload.client_id, header.proto_level, header.keep_alive = client_id, _MQTT_3_1_1, 0
            packets = Reader(reader, bytes(connect.to_bytes()), keepalive_s)
            await self._router.external_connected(packets, Writer(writer), LISTENER)
        finally:
            writer.transport.abort()
            self._router.bridges.discard(client_id)
            del self._connections[client_id]
            connection.ended.set()
        return None


async def _main(mesh: str, port: int) -> None:
    router = Router(mesh)
    await router.start()
    logins = _Logins(router)
    logins.reload()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, logins.reload)
    server = await asyncio.start_server(logins.accept, "127.0.0.1", port, limit=MIB, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR, format="%(name)s: %(message)s")
    uvloop.run(_main(sys.argv[1], int(sys.argv[2])))
