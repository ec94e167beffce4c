"""One of the coordinator's connections to its broker, made anew whenever the broker is."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiomqtt

from edgesched._spec import limits
from edgesched_agent.mqtt.broker.client import Client, reconnecting
from edgesched_agent.mqtt.broker.site import Denied

log = logging.getLogger(__name__)

_HEADER_BYTES = 512  # of a packet, with its topic
_PUBLISH_TIMEOUT_S = 120.0


class Message(NamedTuple):
    topic: str  # without the mesh's prefix, as are all topics here
    payload: bytes
    retain: bool


@dataclass(eq=False)
class Subscription:
    prefix: str
    topics: Sequence[str]
    on_message: Callable[[Message], None]  # called as each arrives
    connect: Callable[["Subscription"], Awaitable[Client]]
    opened: asyncio.Event  # the coordinator's; no connection is ready before it
    on_ready: list[Callable[[], None]]
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    client: Client | None = None  # while it is ready
    denial: str | None = None  # why the broker refuses these topics

    async def run(self) -> None:
        await reconnecting(self._read)

    @property
    def payload_bytes(self) -> int:
        """The most that can be published. A broker hangs up on a packet over its limit."""
        limit = self.client.packet_bytes if self.client else math.inf
        return int(min(limits.MESSAGE_BYTES, limit - _HEADER_BYTES))

    async def publish(self, topic: str, payload: bytes, *, qos: int = 1, retain: bool = False) -> None:
        """Without a broker its clients are gone too, and ask again when they are back."""
        if self.client:
            try:
                await self.client.publish(
                    self.prefix + topic, payload, qos, retain, timeout=_PUBLISH_TIMEOUT_S
                )
            except aiomqtt.MqttError as error:
                log.debug("cannot publish on %s: %s", topic, error)

    async def replay(self, topic: str) -> None:
        """Has the broker send what it retains there. A new connection does that too."""
        if self.client:
            with suppress(aiomqtt.MqttError):
                await self.client.listen([self.prefix + topic])

    async def _read(self) -> None:
        client = await self.connect(self)
        client.paho.on_message = self._arrived  # aiomqtt would queue all that comes, without limit
        try:
            async with client:
                await client.listen([self.prefix + topic for topic in self.topics])
                await self.opened.wait()
                self.client, self.denial = client, None
                self.ready.set()
                for callback in self.on_ready:
                    callback()
                await anext(client.messages)  # none comes this way; it raises when the connection ends
        except aiomqtt.MqttError as error:
            self.denial = str(error) if isinstance(error, Denied) else None
            raise
        finally:
            self.client = None
            self.ready.clear()

    def _arrived(self, paho: Any, userdata: Any, message: Any) -> None:
        try:
            self.on_message(Message(message.topic.removeprefix(self.prefix), message.payload, message.retain))
        except Exception:
            log.exception("a message on %s failed inside the agent", self.topics[0])
