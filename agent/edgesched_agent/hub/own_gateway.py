"""The coordinator on the broker that it runs itself."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

import aiomqtt

from edgesched._records import Service
from edgesched_agent.broker.client import node_client
from edgesched_agent.broker.supervisor import Broker
from edgesched_agent.hub.gateway import Gateway
from edgesched_agent.hub.subscription import Queue, Subscription
from edgesched_agent.mqtt.adverts import open_advert

if TYPE_CHECKING:
    from edgesched_agent.hub.hub import Hub


class OwnGateway(Gateway):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub, ["nodes/+"])
        node = hub.node
        self._broker = Broker(node.token.mesh, node.settings.state_dir / "broker", node.broker_password, {})

    @property
    def kind(self) -> str:
        return self._broker.kind

    async def client(self, subscription: Subscription, queue: Queue) -> aiomqtt.Client:
        port, password = await self._broker.port(), self._hub.node.broker_password
        return node_client("127.0.0.1", port, password, retain_as_published=True, queue_type=queue)

    async def port(self) -> int:
        while True:
            port = await self._broker.port()
            if self._services_current.is_set() and self._is_reading():
                return port
            await asyncio.sleep(0.005)

    async def in_force(self) -> None:
        await self.port()

    async def _admit(self, services: list[Service]) -> None:
        await self._broker.set_services({service.name: service.password_hash for service in services})

    async def _keep_broker(self) -> None:
        await self._broker.run()

    async def _publish_health(self, payload: bytes) -> None:
        await self._own.publish("health", payload, retain=True)

    async def _on_message(self, topic: str, message: aiomqtt.Message) -> None:
        if advert := open_advert(bytes(message.payload), self._hub.node.token):
            self._hub.scheduler.advertised(advert)
