"""One of the coordinator's connections to its broker, made anew whenever the broker is."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

import aiomqtt

from edgesched import _limits
from edgesched_agent.broker.client import node_client
from edgesched_agent.broker.rules import topic_prefix

if TYPE_CHECKING:
    from edgesched_agent.hub.hub import Hub

log = logging.getLogger(__name__)

_MOST_BACKLOG_BYTES = 32 * _limits.MIB
_RECONNECT_S = 0.1
_PUBLISH_TIMEOUT_S = 120.0


class Subscription:
    def __init__(
        self, hub: Hub, topics: Sequence[str], on_message: Callable[[str, aiomqtt.Message], Awaitable[None]]
    ) -> None:
        """Topics are given, and passed to `on_message`, without the mesh's prefix."""
        self.ready = asyncio.Event()
        self.on_ready: Callable[[], None] = lambda: None
        # Given, at once, the messages that the backlog has no room for.
        self.on_excess: Callable[[str, aiomqtt.Message], None] = lambda topic, message: None
        # Given each message as it comes. Returns whether it has dealt with it.
        self.on_arrival: Callable[[str, aiomqtt.Message], bool] = lambda topic, message: False
        self._hub = hub
        self.prefix = topic_prefix(hub.node.token.mesh)
        self._topics = topics
        self._on_message = on_message
        self._client: aiomqtt.Client | None = None
        self._backlog_bytes = 0
        self._publishing: set[asyncio.Timeout] = set()

    async def run(self) -> None:
        while True:
            try:
                await self._serve()
            except aiomqtt.MqttError as error:
                log.debug("lost the broker: %s", error)
            await asyncio.sleep(_RECONNECT_S)

    async def publish(self, topic: str, payload: bytes, *, retain: bool = False) -> None:
        """Without a broker its clients are gone too, and ask again when they are back."""
        if client := self._client:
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
        if client := self._client:
            try:
                await client.subscribe(self.prefix + topic, 1)
            except aiomqtt.MqttError as error:
                log.debug("cannot subscribe to %s: %r", topic, error)

    def _bounded_queue(self) -> type[asyncio.Queue[aiomqtt.Message]]:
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

    async def _serve(self) -> None:
        port, password = await self._hub.gateway.broker.port(), self._hub.node.broker_password
        self._backlog_bytes = 0
        async with node_client(
            "127.0.0.1", port, password, retain_as_published=True, queue_type=self._bounded_queue()
        ) as client:
            try:
                await client.subscribe([(self.prefix + topic, 1) for topic in self._topics])
                await self._hub.opened.wait()
                self._client = client
                self.ready.set()
                self.on_ready()
                async for message in client.messages:
                    self._backlog_bytes -= _weight(message)
                    try:
                        await self._on_message(message.topic.value.removeprefix(self.prefix), message)
                    except Exception:
                        log.exception("a message on %s failed inside the agent", self._topics[0])
                    if len(client.messages) % 16 == 1:
                        await asyncio.sleep(0)  # a burst must not hold up the heartbeats
            finally:
                self._client = None
                self.ready.clear()
                for limit in self._publishing:  # their acknowledgements will never come
                    if not limit.expired():
                        limit.reschedule(0)


def _weight(message: aiomqtt.Message) -> int:
    return len(message.payload) + _limits.KIB  # the objects around it
