"""The MQTT 5 client for the site's broker, which may be far away, frozen or set up wrongly."""

import asyncio
import secrets
from collections.abc import Sequence

import aiomqtt
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from edgesched_agent.mqtt.broker.client import Client
from edgesched_agent.mqtt.broker.site import ACL_ADVICE, SiteBroker

ANSWER_S = 5.0


class Denied(aiomqtt.MqttError):
    def __init__(self, topic: str) -> None:
        super().__init__(f"its ACL denies the agents {topic}; {ACL_ADVICE}")


class SiteClient(Client):
    """For one connection. Entering it raises an MqttError that names the cause."""

    def __init__(
        self,
        broker: SiteBroker,
        node: str,
        will: aiomqtt.Will | None = None,
        queue_type: type[asyncio.Queue[aiomqtt.Message]] | None = None,
    ) -> None:
        super().__init__(
            broker.server.host,
            broker.server.port,
            keepalive_s=10,
            in_flight=20,  # what Mosquitto takes by default; EMQX takes 32
            # The broker's log names the node, and no other client can guess the id and so evict it.
            identifier=f"edgesched-{node}-{secrets.token_hex(8)}",
            protocol=aiomqtt.ProtocolVersion.V5,
            will=will,
            queue_type=queue_type,
        )
        self._broker = broker

    def prepare(self) -> None:
        if user := self._broker.server.user:
            self.paho.username_pw_set(user, self._broker.password())
        if context := self._broker.context():
            self.paho.tls_set_context(context)

    def failure(self, error: Exception) -> aiomqtt.MqttError:
        return aiomqtt.MqttError(self._broker.cause(error))

    async def __aexit__(self, *_: object) -> None:
        """With no goodbye: the broker then sends the will, and a frozen one holds up nothing."""
        self.hang_up()

    async def listen(self, topics: Sequence[str], *, own: bool = False) -> None:
        """Live messages keep their retain flag. This client's come back only with `own`."""
        options = SubscribeOptions(qos=1, noLocal=not own, retainAsPublished=True)
        codes = await self.subscribe([(topic, options) for topic in topics], timeout=ANSWER_S)
        for topic, code in zip(topics, codes, strict=False):
            if isinstance(code, ReasonCode) and code.is_failure:
                raise Denied(topic)

    async def retain(self, topic: str, payload: bytes, for_s: int) -> None:
        """A broker that restarts sends no wills, and may have saved what they would have cleared."""
        properties = Properties(PacketTypes.PUBLISH)  # type: ignore[no-untyped-call]
        properties.MessageExpiryInterval = for_s
        await self.publish(topic, payload, 1, True, properties, timeout=ANSWER_S)
