"""A node's capacity advert on MQTT: retained, signed, and cleared by its last will."""

import asyncio
import hmac
import logging
import ssl
from contextlib import suppress
from dataclasses import dataclass

import aiomqtt
import msgspec

from edgesched._protocol.advert import Advert
from edgesched._security.token import Token
from edgesched_agent.config.settings import Settings
from edgesched_agent.mqtt.broker.client import node_client
from edgesched_agent.mqtt.broker.rules import topic_prefix
from edgesched_agent.mqtt.broker.site import SiteBroker, pauses_s
from edgesched_agent.mqtt.broker.site_client import Denied, SiteClient
from edgesched_agent.node.advertiser import Advertiser
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.node.warnings import Warn

log = logging.getLogger(__name__)

ADVERT_S = 2.0
_KEPT_S = 30  # by the site's broker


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


@dataclass(frozen=True)
class AdvertPublisher:
    settings: Settings
    node: LocalNode
    uplink: Uplink
    advertiser: Advertiser
    warn: Warn

    async def run(self) -> None:
        """The link carries the adverts whenever the coordinator may not get them by MQTT."""
        is_published = asyncio.Event()
        topic = f"{topic_prefix(self.node.token.mesh)}nodes/{self.node.profile.name}"
        will = aiomqtt.Will(topic, b"", qos=1, retain=True)
        async with asyncio.TaskGroup() as group:
            group.create_task(
                self._to_site_broker(will)
                if self.settings.broker
                else self._through_proxy(will, is_published)
            )
            while True:
                await asyncio.sleep(ADVERT_S)
                if not is_published.is_set():
                    self.advertiser.send_now()

    async def _through_proxy(self, will: aiomqtt.Will, connected: asyncio.Event) -> None:
        """Publishes through this node's own MQTT port, as a service would."""
        host = "127.0.0.1" if self.settings.bind == "0.0.0.0" else self.settings.bind
        port, tls, pauses = self.node.profile.mqtt_port, None, pauses_s()
        if self.settings.tls_cert:  # this very process holds the port, whatever names its certificate has
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        while await self.uplink.joined.wait():
            try:
                async with node_client(host, port, self.node.broker_password, will, tls=tls) as client:
                    connected.set()
                    pauses = pauses_s()
                    try:
                        while True:
                            await client.publish(will.topic, self._signed(), retain=True)
                            await asyncio.sleep(ADVERT_S)
                    except asyncio.CancelledError:
                        # A clean goodbye sends no will.
                        with suppress(aiomqtt.MqttError):
                            await client.publish(will.topic, b"", retain=True, timeout=0.5)
                        raise
            except aiomqtt.MqttError as error:
                log.debug("cannot advertise: %s", error)
            connected.clear()
            await asyncio.sleep(next(pauses))

    async def _to_site_broker(self, will: aiomqtt.Will) -> None:
        """Also how each node learns, before it has to coordinate, whether it can use the site's broker."""
        broker, pauses = SiteBroker(self.settings), pauses_s()
        problem = None
        while True:
            is_connected = False
            try:
                async with SiteClient(broker, self.node.profile.name, will) as client:
                    is_connected = True
                    await client.listen([will.topic], own=True)
                    while True:
                        await _round_trip(client, will.topic, self._signed())
                        if problem:
                            log.info("the broker at %s works again", broker.server)
                            self.warn("broker", None)
                            problem, pauses = None, pauses_s()
                        await asyncio.sleep(ADVERT_S)
            except aiomqtt.MqttError as error:
                problem = (
                    "the connection was lost" if is_connected and not isinstance(error, Denied) else error
                )
                self.warn("broker", f"cannot use the broker at {broker.server}: {problem}")
            await asyncio.sleep(next(pauses))

    def _signed(self) -> bytes:
        return sign_advert(self.advertiser.advert(), self.node.token)


async def _round_trip(client: SiteClient, topic: str, advert: bytes) -> None:
    """A broker acknowledges even what its ACL drops, so the advert must be seen to come back."""
    await client.retain(topic, advert, _KEPT_S)
    try:
        async with asyncio.timeout(ADVERT_S):
            async for message in client.messages:
                if message.payload == advert:
                    return
    except TimeoutError:
        await client.retain(topic, advert, _KEPT_S)  # raises if it has only frozen
        if not len(client.messages):
            raise Denied(topic) from None
