"""A node's capacity advert on MQTT: retained, signed, and cleared by its last will."""

import asyncio
import hmac
import logging
import ssl
from dataclasses import dataclass

import aiomqtt
import msgspec

from edgesched._protocol.advert import Advert
from edgesched._security.token import Token
from edgesched_agent.config.settings import Settings
from edgesched_agent.mqtt.broker.client import node_client, reconnecting
from edgesched_agent.mqtt.broker.rules import topic_prefix
from edgesched_agent.mqtt.broker.site import Denied, SiteBroker, SiteClient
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


@dataclass
class AdvertPublisher:
    settings: Settings
    node: LocalNode
    uplink: Uplink
    advertiser: Advertiser
    warn: Warn

    def __post_init__(self) -> None:
        self._topic = f"{topic_prefix(self.node.token.mesh)}nodes/{self.node.profile.name}"
        self._will = aiomqtt.Will(self._topic, b"", qos=1, retain=True)
        self._reaches_coordinator = self._has_warned = False

    async def run(self) -> None:
        """The link carries the adverts whenever the coordinator may not get them by MQTT."""
        async with asyncio.TaskGroup() as group:
            publish = self._to_site_broker if self.settings.broker else self._through_proxy
            group.create_task(reconnecting(publish))
            while True:
                await asyncio.sleep(ADVERT_S)
                if not self._reaches_coordinator:
                    self.advertiser.send_now()

    async def _through_proxy(self) -> None:
        """Publishes through this node's own MQTT port, as a service would."""
        host = "127.0.0.1" if self.settings.bind == "0.0.0.0" else self.settings.bind
        port, tls = self.node.profile.mqtt_port, None
        if self.settings.tls_cert:  # this very process holds the port, whatever names its certificate has
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        await self.uplink.joined.wait()
        try:
            async with node_client(host, port, self.node.broker_password, self._will, tls=tls) as client:
                self._reaches_coordinator = True
                while True:
                    await client.publish(self._topic, self._signed(), retain=True)
                    await asyncio.sleep(ADVERT_S)
        finally:
            self._reaches_coordinator = False

    async def _to_site_broker(self) -> None:
        """Also how each node learns, before it has to coordinate, whether it can use the site's broker."""
        broker, is_connected = SiteBroker(self.settings), False
        try:
            async with SiteClient(broker, self.node.profile.name, self._will) as client:
                is_connected = True
                await client.listen([self._topic], own=True)
                while True:
                    await _round_trip(client, self._topic, self._signed())
                    if self._has_warned:
                        log.info("the broker at %s works again", broker.server)
                        self.warn("broker", None)
                        self._has_warned = False
                    await asyncio.sleep(ADVERT_S)
        except aiomqtt.MqttError as error:
            problem = "the connection was lost" if is_connected and not isinstance(error, Denied) else error
            self.warn("broker", f"cannot use the broker at {broker.server}: {problem}")
            self._has_warned = True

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
