"""The coordinator on MQTT: the broker, the adverts, the health topic, and a desk for each service."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

import aiomqtt
import msgspec

from edgesched._records import Service
from edgesched_agent.broker.supervisor import Broker
from edgesched_agent.hub.desk import Desk
from edgesched_agent.hub.subscription import Subscription
from edgesched_agent.mqtt.adverts import open_advert
from edgesched_coordinator.status import health

if TYPE_CHECKING:
    from edgesched_agent.hub.hub import Hub


class Gateway:
    def __init__(self, hub: Hub) -> None:
        node = hub.node
        self._hub = hub
        self.broker = Broker(node.token.mesh, node.settings.state_dir / "broker", node.broker_password, {})
        self._adverts = Subscription(hub, ["nodes/+"], self._on_advert)
        self._adverts.on_ready = self.health_changed
        self._desks: dict[Service, tuple[Desk, asyncio.Task[None]]] = {}
        self._services_changed = asyncio.Event()
        self._services_current = asyncio.Event()
        self._health_changed = asyncio.Event()

    async def port(self) -> int:
        """The broker's, once every service can log in there, and a task published there would be read."""
        while True:
            port = await self.broker.port()
            awaited = [self._services_current, self._adverts.ready]
            awaited += [desk.subscription.ready for desk, _ in self._desks.values()]
            if all(event.is_set() for event in awaited):
                return port
            await asyncio.sleep(0.005)

    def health_changed(self) -> None:
        self._health_changed.set()

    def services_changed(self) -> None:
        self._services_current.clear()
        self._services_changed.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            await self._update_services(group)
            group.create_task(self.broker.run())
            group.create_task(self._adverts.run())
            group.create_task(self._keep_health())
            while await self._services_changed.wait():
                await self._update_services(group)

    async def _update_services(self, group: asyncio.TaskGroup) -> None:
        self._services_changed.clear()
        services = [service for service in self._hub.node.records.registry.services() if not service.revoked]
        for service in self._desks.keys() - services:
            self._desks.pop(service)[1].cancel()
        for service in services - self._desks.keys():
            desk = Desk(self._hub, service)
            self._desks[service] = (desk, group.create_task(desk.run()))
        await self.broker.set_services({service.name: service.password_hash for service in services})
        if not self._services_changed.is_set():
            self._services_current.set()

    async def _keep_health(self) -> None:
        hub = self._hub
        while await self._health_changed.wait():
            self._health_changed.clear()
            payload = msgspec.json.encode(health(hub.scheduler.facts, hub.node.token.mesh, hub.epoch))
            await self._adverts.publish("health", payload, retain=True)

    async def _on_advert(self, topic: str, message: aiomqtt.Message) -> None:
        if advert := open_advert(bytes(message.payload), self._hub.node.token):
            self._hub.scheduler.advertised(advert)
