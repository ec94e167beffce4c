"""The MQTT 5 client for the site's broker, which may be far away, frozen or set up wrongly."""

import asyncio
import contextlib
import logging
import math
import secrets
import socket
import threading
from collections.abc import Sequence
from typing import Any, Self

import aiomqtt
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from edgesched_agent.mqtt.broker.client import MendedClient
from edgesched_agent.mqtt.broker.site import ACL_ADVICE, SiteBroker

ANSWER_S = 5.0
_KEEPALIVE_S = 10
_IN_FLIGHT = 20  # what Mosquitto takes by default; EMQX takes 32
# paho logs each failed try, where the agent warns once.
_UNHEARD = logging.getLogger(f"{__name__}.paho")
_UNHEARD.setLevel(logging.CRITICAL)


class Denied(aiomqtt.MqttError):
    def __init__(self, topic: str) -> None:
        super().__init__(f"its ACL denies the agents {topic}; {ACL_ADVICE}")


class SiteClient(MendedClient):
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
            # The broker's log names the node, and no other client can guess the id and so evict it.
            identifier=f"edgesched-{node}-{secrets.token_hex(8)}",
            protocol=aiomqtt.ProtocolVersion.V5,
            logger=_UNHEARD,
            will=will,
            queue_type=queue_type,
            keepalive=_KEEPALIVE_S,
            max_inflight_messages=_IN_FLIGHT,
            max_concurrent_outgoing_calls=_IN_FLIGHT,
        )
        self.pending_calls_threshold = _IN_FLIGHT
        self.packet_bytes = math.inf  # the largest that the broker takes
        self._broker = broker

    async def __aenter__(self) -> Self:
        # A dead broker holds a thread for seconds. The loop's own save files, and are waited for at exit.
        threading.Thread(target=self._dial, daemon=True).start()
        try:
            async with asyncio.timeout(2 * ANSWER_S):
                await self._connected
        except BaseException as error:
            self._abandoned = True
            self._hang_up()
            if isinstance(error, OSError | ValueError | aiomqtt.MqttError):
                raise aiomqtt.MqttError(self._broker.cause(error)) from None
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        """With no goodbye: the broker then sends the will, and a frozen one holds up nothing."""
        if not self._disconnected.done():
            self._disconnected.set_result(None)
        elif not self._disconnected.cancelled():
            self._disconnected.exception()
        self._client._sock_close()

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

    def _dial(self) -> None:
        try:
            if user := self._broker.server.user:
                self._client.username_pw_set(user, self._broker.password())
            if context := self._broker.context():
                self._client.tls_set_context(context)
            self._client_connect()
        except Exception as error:  # noqa: BLE001 - raised again to whoever enters
            with contextlib.suppress(RuntimeError):  # the agent has stopped
                self._loop.call_soon_threadsafe(self._fail, error)

    def _fail(self, error: Exception) -> None:
        if not self._connected.done():
            self._connected.set_exception(error)

    def _on_connect(self, client: Any, userdata: Any, flags: Any, code: Any, properties: Any = None) -> None:
        self.packet_bytes = getattr(properties, "MaximumPacketSize", math.inf)
        client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super()._on_connect(client, userdata, flags, code, properties)

    def _on_disconnect(self, *args: Any, **options: Any) -> None:
        self._fail(ConnectionResetError())
        if not self._abandoned:
            super()._on_disconnect(*args, **options)
