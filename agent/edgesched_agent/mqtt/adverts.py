"""A node's capacity advert on MQTT: retained, signed, and cleared by its last will."""

import asyncio
import hmac
import logging
import random
from contextlib import suppress

import aiomqtt
import msgspec

from edgesched._advert import Advert
from edgesched._token import Token
from edgesched_agent.broker.client import node_client
from edgesched_agent.broker.rules import topic_prefix
from edgesched_agent.node import Node

log = logging.getLogger(__name__)

ADVERT_S = 2.0


class _Signed(msgspec.Struct):
    advert: msgspec.Raw
    signature: bytes


def sign_advert(advert: Advert, token: Token) -> bytes:
    packed = msgspec.msgpack.encode(advert)
    return msgspec.msgpack.encode(_Signed(msgspec.Raw(packed), _signature(packed, token)))


def open_advert(payload: bytes, token: Token) -> Advert | None:
    """None for a last will, or for anything that no node of this mesh signed."""
    if not payload:
        return None
    try:
        signed = msgspec.msgpack.decode(payload, type=_Signed)
        if hmac.compare_digest(signed.signature, _signature(bytes(signed.advert), token)):
            return msgspec.msgpack.decode(signed.advert, type=Advert)
        log.warning("ignoring an advert with a wrong signature")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        log.warning("ignoring a malformed advert: %s", error)
    return None


def _signature(packed: bytes, token: Token) -> bytes:
    return hmac.digest(token.derive("advert"), packed, "sha256")


async def advertise(node: Node) -> None:
    """Publishes through this node's own door, as a service would."""
    host = "127.0.0.1" if node.settings.bind == "0.0.0.0" else node.settings.bind
    topic = f"{topic_prefix(node.token.mesh)}nodes/{node.profile.name}"
    will = aiomqtt.Will(topic, b"", qos=1, retain=True)
    while await node.joined.wait():
        try:
            async with node_client(host, node.profile.mqtt_port, node.broker_password, will) as client:
                try:
                    while True:
                        await client.publish(topic, sign_advert(node.advert(), node.token), retain=True)
                        await asyncio.sleep(ADVERT_S)
                except asyncio.CancelledError:
                    # A clean goodbye sends no will.
                    with suppress(aiomqtt.MqttError):
                        await client.publish(topic, b"", retain=True, timeout=0.5)
                    raise
        except aiomqtt.MqttError as error:
            log.debug("cannot advertise: %s", error)
        await asyncio.sleep(random.uniform(0.05, 0.3))
