"""The coordinator on MQTT, whoever runs the broker: the health topic, and a desk for each service."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import aiomqtt
import msgspec

from edgesched._protocol.records import Service
from edgesched_agent.mqtt.gateway.client_session import ClientSession
from edgesched_agent.mqtt.gateway.subscription import Queue, Subscription
from edgesched_coordinator.views.status import health

if TYPE_CHECKING:
    from edgesched_agent.cluster.leader.leader import Leader

_NAMES_SHOWN = 5


class Gateway(ABC):
    def __init__(self, leader: Leader, topics: Sequence[str]) -> None:
        self._leader = leader
        self._own = Subscription(leader, topics, self._on_message)
        self._own.on_ready = self.health_changed
        self._client_sessions: dict[Service, tuple[ClientSession, asyncio.Task[None]]] = {}
        self._on_this_broker: set[str] = set()  # nodes seen there, by whatever address they know it
        self._services_changed = asyncio.Event()
        self._services_current = asyncio.Event()
        self._health_changed = asyncio.Event()

    @property
    @abstractmethod
    def kind(self) -> str:
        """The broker, as `status` names it."""

    @property
    def is_outranked(self) -> bool:
        """Whether what services publish is for another coordinator to read."""
        return False

    @abstractmethod
    async def client(self, subscription: Subscription, queue: Queue) -> aiomqtt.Client:
        """For one connection, once that is worth trying."""

    @abstractmethod
    async def port(self) -> int:
        """Where doors lead, once every service can log in there, and a task published there would be read."""

    @abstractmethod
    async def in_force(self) -> None:
        """Returns once MQTT follows the current services, as far as that is up to the mesh."""

    def client_session_ready(self) -> None:  # noqa: B027 - behind a door, its service has had to reconnect too
        """A desk has a new connection."""

    def health_changed(self) -> None:
        self._health_changed.set()

    def services_changed(self) -> None:
        self._services_current.clear()
        self._services_changed.set()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                await self._update_services(group)
                group.create_task(self._keep_broker())
                group.create_task(self._own.run())
                group.create_task(self._keep_health())
                while await self._services_changed.wait():
                    await self._update_services(group)
        finally:
            self._leader.node.warn("brokers", None)

    @abstractmethod
    async def _admit(self, services: list[Service]) -> None: ...

    @abstractmethod
    async def _keep_broker(self) -> None: ...

    @abstractmethod
    async def _publish_health(self, payload: bytes) -> None: ...

    @abstractmethod
    async def _on_message(self, topic: str, message: aiomqtt.Message) -> None: ...

    def _subscriptions(self) -> list[Subscription]:
        return [
            self._own,
            *(client_session.subscription for client_session, _ in self._client_sessions.values()),
        ]

    def _is_reading(self) -> bool:
        return all(subscription.ready.is_set() for subscription in self._subscriptions())

    async def _update_services(self, group: asyncio.TaskGroup) -> None:
        self._services_changed.clear()
        services = [
            service for service in self._leader.node.records.registry.services() if not service.revoked
        ]
        for service in self._client_sessions.keys() - services:
            self._client_sessions.pop(service)[1].cancel()
        for service in services - self._client_sessions.keys():
            client_session = ClientSession(self._leader, service)
            self._client_sessions[service] = (client_session, group.create_task(client_session.run()))
        await self._admit(services)
        if not self._services_changed.is_set():
            self._services_current.set()

    async def _keep_health(self) -> None:
        leader = self._leader
        while await self._health_changed.wait():
            self._health_changed.clear()
            self._compare_brokers()
            await self._publish_health(
                msgspec.json.encode(health(leader.scheduler.cluster, leader.node.token.mesh, leader.epoch))
            )

    def _compare_brokers(self) -> None:
        node = self._leader.node
        others = [
            f"{name} ({other.profile.broker or 'none'})"
            for name, other in self._leader.scheduler.cluster.nodes.items()
            if other.up
            and other.profile.broker != node.profile.broker
            and not (other.profile.broker and name in self._on_this_broker)
        ]
        listed = ", ".join(sorted(others)[:_NAMES_SHOWN]) + ", ..." * (len(others) > _NAMES_SHOWN)
        warning = (
            f"its --broker ({node.profile.broker or 'none'}) is not that of {listed}. MQTT services are "
            "served only on the coordinator's, so give every node the same"
        )
        node.warn("brokers", warning if others else None)
