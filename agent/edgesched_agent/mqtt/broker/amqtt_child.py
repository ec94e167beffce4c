"""The built-in MQTT 3.1.1 broker, for where Mosquitto is missing: its logins and its packets.

Run as `amqtt_child MESH PORT`, in the broker's folder.
"""

# mypy: disable-error-code="import-untyped"

import asyncio
import contextlib
import logging
import signal
import struct
import sys
from pathlib import Path
from typing import Any

import uvloop
from amqtt import mqtt
from amqtt.adapters import BufferReader
from amqtt.errors import AMQTTError, CodecError, MQTTError, NoDataError
from amqtt.mqtt.connack import IDENTIFIER_REJECTED, NOT_AUTHORIZED, UNACCEPTABLE_PROTOCOL_VERSION
from amqtt.mqtt.connect import ConnectVariableHeader

from edgesched._spec.limits import BROKER_PACKET_BYTES, MIB
from edgesched_agent.mqtt.broker.amqtt_router import Connection, Message, Router, Session
from edgesched_agent.mqtt.broker.passwords import verify_password
from edgesched_agent.mqtt.broker.rules import PASSWORD_FILE

_REQUEST_BYTES = MIB // 4  # of any packet but a PUBLISH
_CONNECT_TIMEOUT_S = 30.0
_MQTT_3_1_1 = 4
_BRIDGE_BIT = 0x80
_FLAGS = {mqtt.PUBREL: 2, mqtt.SUBSCRIBE: 2, mqtt.UNSUBSCRIBE: 2}  # a PUBLISH has its own, and the rest none
# The client has left, fallen silent or broken the protocol.
_ENDINGS = (OSError, EOFError, struct.error, AMQTTError, CodecError, MQTTError, NoDataError)


class _Server:
    def __init__(self, mesh: str) -> None:
        self._router = Router(mesh)
        self._hashes: dict[str, str] = {}

    def reload_passwords(self) -> None:
        self._hashes = dict(line.split(":") for line in Path(PASSWORD_FILE).read_text().splitlines())
        for session in list(self._router.sessions.values()):
            if session.connection and self._hashes.get(session.user) != session.connection.password_hash:
                session.will = None
                self._router.disconnect(session)

    async def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(*_ENDINGS):
            if (refusal := await self._serve(reader, writer.transport)) and not writer.is_closing():
                writer.write(mqtt.ConnackPacket.build(0, refusal).to_bytes())

    async def _serve(self, reader: asyncio.StreamReader, transport: asyncio.WriteTransport) -> int | None:
        """Serves a connection to its end, or returns the CONNACK code that refuses it."""
        fixed, body = await _read_packet(reader, 0, _CONNECT_TIMEOUT_S)
        if fixed.packet_type != mqtt.CONNECT:
            raise MQTTError("the first packet is not a CONNECT")
        header = await ConnectVariableHeader.from_stream(BufferReader(body), fixed)
        if header.proto_level & ~_BRIDGE_BIT != _MQTT_3_1_1:
            return int(UNACCEPTABLE_PROTOCOL_VERSION)
        login = await mqtt.ConnectPacket.from_stream(BufferReader(body), fixed)
        if header.proto_name != "MQTT" or header.reserved_flag or fixed.flags:
            raise MQTTError("the CONNECT is malformed")
        will = None
        if login.will_flag:
            will = _message(login.will_topic, login.will_message, login.will_qos, login.will_retain_flag)
        if login.payload.client_id_is_random and not login.clean_session_flag:
            return int(IDENTIFIER_REJECTED)  # its session could never be resumed
        password_hash = self._hashes.get(login.username, "")
        if not verify_password(login.password or "", password_hash):
            return int(NOT_AUTHORIZED)

        connection = Connection(transport, password_hash, bool(header.proto_level & _BRIDGE_BIT))
        session = self._router.connect(login.username, login.client_id, login.clean_session_flag, connection)
        session.will = will
        try:
            while True:
                await asyncio.sleep(0)  # or a burst that is already buffered would hold up other clients
                fixed, body = await _read_packet(reader, BROKER_PACKET_BYTES, 1.5 * header.keep_alive or None)
                packet = await _parse(fixed, body)
                if session.connection is not connection:  # it was replaced, or its password revoked
                    return None
                self._handle(session, connection, packet)
        finally:
            if session.connection is connection:
                self._router.disconnect(session)

    def _handle(self, session: Session, connection: Connection, packet: Any) -> None:
        router, packet_id = self._router, getattr(packet.variable_header, "packet_id", 0)
        match packet:
            case mqtt.PublishPacket(qos=qos):
                message = _message(packet.topic_name, packet.data, qos, packet.retain_flag)
                if qos < 2 or packet_id not in session.unreleased:
                    router.publish(session, message)
                if qos == 1:
                    connection.write(mqtt.PubackPacket.build(packet_id))
                elif qos == 2:
                    session.unreleased.add(packet_id)
                    connection.write(mqtt.PubrecPacket.build(packet_id))
            case mqtt.PubackPacket():
                session.acknowledged(packet_id)
            case mqtt.PubrelPacket():
                session.unreleased.discard(packet_id)
                connection.write(mqtt.PubcompPacket.build(packet_id))
            case mqtt.SubscribePacket() if packet.payload.topics:
                if any(qos > 2 for _, qos in packet.payload.topics):
                    raise MQTTError("there is no such QoS")
                codes = [router.subscribe(session, *subscription) for subscription in packet.payload.topics]
                connection.write(mqtt.SubackPacket.build(packet_id, codes))
                for topic_filter, _ in packet.payload.topics:
                    router.replay(session, topic_filter)
            case mqtt.UnsubscribePacket() if packet.payload.topics:
                for topic_filter in packet.payload.topics:
                    router.unsubscribe(session, topic_filter)
                connection.write(mqtt.UnsubackPacket.build(packet_id))
            case mqtt.PingReqPacket():
                connection.write(mqtt.PingRespPacket())
            case mqtt.DisconnectPacket():
                session.will = None
                router.disconnect(session)
            case _:
                raise MQTTError("a client may not send this packet")


async def _read_packet(
    stream: asyncio.StreamReader, publish_bytes: int, silence_s: float | None
) -> tuple[Any, bytes]:
    """The fixed header and the rest. A packet that is too large is refused unread."""
    async with asyncio.timeout(silence_s):
        fixed = await mqtt.MQTTFixedHeader.from_stream(stream)
    if fixed is None:
        raise EOFError
    missing = fixed.remaining_length
    if missing >= (publish_bytes if fixed.packet_type == mqtt.PUBLISH else _REQUEST_BYTES):
        raise MQTTError("the packet is too large")
    parts = []
    while missing:
        async with asyncio.timeout(silence_s):
            parts.append(await stream.readexactly(min(missing, MIB // 16)))
        missing -= len(parts[-1])
    return fixed, b"".join(parts)


async def _parse(fixed: Any, body: bytes) -> Any:
    """amqtt makes the best of a damaged packet, so one is taken only if it encodes to the same bytes."""
    packet = await mqtt.packet_class(fixed).from_stream(BufferReader(body), fixed)
    has_its_flags = fixed.packet_type == mqtt.PUBLISH or fixed.flags == _FLAGS.get(fixed.packet_type, 0)
    is_whole = b"".join(part.to_bytes() for part in (packet.variable_header, packet.payload) if part) == body
    if not (has_its_flags and is_whole) or getattr(packet.variable_header, "packet_id", None) == 0:
        raise MQTTError("the packet is malformed")
    return packet


def _message(topic: str | None, payload: bytes, qos: int, retain: bool) -> Message:
    if not topic or any(mark in topic for mark in "#+\0") or qos > 2:
        raise MQTTError("the topic or the QoS is not one that a message may have")
    return Message(topic, payload, qos, retain)


async def _main(mesh: str, port: int) -> None:
    server = _Server(mesh)
    server.reload_passwords()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, server.reload_passwords)
    listener = await asyncio.start_server(server.accept, "127.0.0.1", port, limit=MIB, backlog=1024)
    await listener.serve_forever()


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR, format="%(name)s: %(message)s")
    uvloop.run(_main(sys.argv[1], int(sys.argv[2])))
