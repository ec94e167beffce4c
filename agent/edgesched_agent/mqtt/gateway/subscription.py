"""One of the coordinator's connections to its broker, made anew whenever the broker is."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import aiomqtt

from edgesched._spec import limits
from edgesched_agent.mqtt.broker.rules import topic_prefix
from edgesched_agent.mqtt.broker.site import pauses_s
from edgesched_agent.mqtt.broker.site_client import Denied, SiteClient

log = logging.getLogger(__name__)

_MOST_BACKLOG_BYTES = 32 * limits.MIB
_STEADY_S = 2.0  # a connection that lasted this long is made again at once
_HEADER_BYTES = 512  # of a packet, with its topic
_PUBLISH_TIMEOUT_S = 120.0
OnMessage = Callable[[str, aiomqtt.Message], Awaitable[None]]
Queue = type[asyncio.Queue[aiomqtt.Message]]


class Subscription:
    def __init__(
        self,
        mesh: str,
        topics: Sequence[str],
        on_message: OnMessage,
        connect: Callable[[Subscription, Queue], Awaitable[aiomqtt.Client]],
        opened: asyncio.Event,
    ) -> None:
        """Topics are given, and passed to `on_message`, without the mesh's prefix.

        No message is read until the coordinator has `opened`.
        """
        self.ready = asyncio.Event()
        self.lost = asyncio.Event()  # the opposite
        self.lost.set()
        self.on_ready: list[Callable[[], None]] = []
        # Given, at once, the messages that the backlog has no room for.
        self.on_excess: Callable[[str, aiomqtt.Message], None] = lambda topic, message: None
        # Given each message as it comes. Returns whether it has dealt with it.
        self.on_arrival: Callable[[str, aiomqtt.Message], bool] = lambda topic, message: False
        self._connect = connect
        self._opened = opened
        self.prefix = topic_prefix(mesh)
        self._topics = topics
        self._on_message = on_message
        self.client: aiomqtt.Client | None = None
        self.denial: str | None = None  # why the broker refuses these topics
        self._backlog_bytes = 0
        self._publishing: set[asyncio.Timeout] = set()

    async def run(self) -> None:
        pauses = pauses_s()
        while True:
            client = await self._connect(self, self._bounded_queue())
            since = time.monotonic()
            try:
                await self._serve(client)
            except aiomqtt.MqttError as error:
                self.denial = str(error) if isinstance(error, Denied) else None
                log.debug("lost the broker: %s", error)
            if time.monotonic() - since > _STEADY_S:
                pauses = pauses_s()
            await asyncio.sleep(next(pauses))

    @property
    def payload_bytes(self) -> int:
        """The most that can be published. A broker hangs up on a packet over its limit."""
        limit = self.client.packet_bytes if isinstance(self.client, SiteClient) else math.inf
        return int(min(limits.MESSAGE_BYTES, limit - _HEADER_BYTES))

    async def hint(self, topic: str, payload: bytes) -> None:
        """Publishes what will soon be said again."""
        if client := self.client:
            with suppress(aiomqtt.MqttError):
                await client.publish(self.prefix + topic, payload)

    async def publish(self, topic: str, payload: bytes, *, retain: bool = False) -> None:
        """Without a broker its clients are gone too, and ask again when they are back."""
        if client := self.client:
            try:
                async with asyncio.timeout(_PUBLISH_TIMEOUT_S) as limit:
                    self._publishing.add(limit)
                    try:
                        await client.publish(self.prefix + topic, payload, 1, retain, timeout=math.inf)
                    finally:
                        self._publishing.discard(limit)
            except (aiomqtt.MqttError, TimeoutError) as error:
                log.debug("cannot publish on %s: %r", topic, error)

    async def replay(self, topic: str) -> None:
        """Has the broker send what it retains there."""
        if client := self.client:
            try:
                await self._subscribe(client, [topic])
            except aiomqtt.MqttError as error:
                log.debug("cannot subscribe to %s: %r", topic, error)

    async def _subscribe(self, client: aiomqtt.Client, topics: Sequence[str]) -> None:
        if isinstance(client, SiteClient):
            await client.listen([self.prefix + topic for topic in topics])
        else:
            await client.subscribe([(self.prefix + topic, 1) for topic in topics])

    def _bounded_queue(self) -> Queue:
        """aiomqtt reads all that comes, however far behind its reader is."""
        subscription = self

        class Bounded(asyncio.Queue[aiomqtt.Message]):
            def put_nowait(self, item: aiomqtt.Message) -> None:
                topic = item.topic.value.removeprefix(subscription.prefix)
                if subscription.on_arrival(topic, item):
                    return
                if subscription._backlog_bytes > _MOST_BACKLOG_BYTES:
                    subscription.on_excess(topic, item)
                else:
                    subscription._backlog_bytes += _weight(item)
                    super().put_nowait(item)

        return Bounded

    async def _serve(self, client: aiomqtt.Client) -> None:
        self._backlog_bytes = 0
        async with client:
            try:
                await self._subscribe(client, self._topics)
                await self._opened.wait()
                self.client, self.denial = client, None
                self.ready.set()
                self.lost.clear()
                for callback in self.on_ready:
                    callback()
                async for message in client.messages:
                    self._backlog_bytes -= _weight(message)
                    try:
                        await self._on_message(message.topic.value.removeprefix(self.prefix), message)
                    except Exception:
                        log.exception("a message on %s failed inside the agent", self._topics[0])
                    if len(client.messages) % 16 == 1:
                        await asyncio.sleep(0)  # a burst must not hold up the heartbeats
            finally:
                self.client = None
                self.ready.clear()
                self.lost.set()
                for limit in self._publishing:  # their acknowledgements will never come
                    if not limit.expired():
                        limit.reschedule(0)


def _weight(message: aiomqtt.Message) -> int:
    return len(message.payload) + limits.KIB  # the objects around it
