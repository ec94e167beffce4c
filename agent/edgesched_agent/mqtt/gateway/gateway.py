"""The coordinator on MQTT, whoever runs the broker: the health topic, and a session for each service."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress

import aiomqtt
import msgspec

from edgesched._protocol.records import Service
from edgesched_agent.mqtt.broker.client import Client
from edgesched_agent.mqtt.broker.rules import topic_prefix
from edgesched_agent.mqtt.gateway.client_session import ClientSession
from edgesched_agent.mqtt.gateway.coordinator import Coordinator, LocalAgent
from edgesched_agent.mqtt.gateway.subscription import Message, Subscription

_NAMES_SHOWN = 5
_HEALTH_KEPT_S = 60


class Gateway(ABC):
    def __init__(self, coordinator: Coordinator, agent: LocalAgent, topics: Sequence[str]) -> None:
        self._coordinator = coordinator
        self._agent = agent
        self._is_outranked = False  # what services publish is for another coordinator to read
        self._progress = asyncio.Event()  # a subscription has become ready, or the services current
        self._own = self._subscribe(topics, self._on_message)
        self._sessions: dict[str, tuple[ClientSession, asyncio.Task[None]]] = {}  # by the service's serial
        self._on_this_broker: set[str] = set()  # nodes seen there, by whatever address they know it
        self._services_changed = asyncio.Event()
        self._services_current = asyncio.Event()
        self._health_changed = asyncio.Event()

    @property
    @abstractmethod
    def kind(self) -> str:
        """The broker, as `status` names it."""

    @abstractmethod
    async def client(self, subscription: Subscription) -> Client:
        """For one connection, once that is worth trying."""

    @abstractmethod
    async def port(self) -> int:
        """Where nodes' MQTT ports lead, once every service can log in, and a task published would be read."""

    async def in_force(self) -> None:
        """Returns once the broker follows the current services, as far as that is up to the mesh."""
        await self._services_current.wait()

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
            self._agent.warn("brokers", None)

    @abstractmethod
    async def _admit(self, services: list[Service]) -> None: ...

    @abstractmethod
    async def _keep_broker(self) -> None: ...

    @abstractmethod
    def _on_message(self, message: Message) -> None: ...

    def _subscribe(self, topics: Sequence[str], on_message: Callable[[Message], None]) -> Subscription:
        prefix, opened = topic_prefix(self._agent.node.token.mesh), self._coordinator.opened
        return Subscription(prefix, topics, on_message, self.client, opened, [self._on_ready])

    def _on_ready(self) -> None:
        self._progress.set()
        self.health_changed()  # a service that stayed connected, and missed replies, then asks again

    def _subscriptions(self) -> list[Subscription]:
        return [self._own, *(session.subscription for session, _ in self._sessions.values())]

    async def _until_reading(self) -> None:
        """Returns once every current service's topics are being read."""
        while not (
            self._services_current.is_set() and all(one.ready.is_set() for one in self._subscriptions())
        ):
            self._progress.clear()
            await self._progress.wait()

    async def _update_services(self, group: asyncio.TaskGroup) -> None:
        self._services_changed.clear()
        services = [service for service in self._coordinator.registry.services() if not service.revoked]
        for serial in self._sessions.keys() - {service.serial for service in services}:
            self._sessions.pop(serial)[1].cancel()
        for service in (service for service in services if service.serial not in self._sessions):
            session = ClientSession(
                self._coordinator, self._agent, service, self._subscribe, lambda: self._is_outranked
            )
            self._sessions[service.serial] = (session, group.create_task(session.run()))
        await self._admit(services)
        if not self._services_changed.is_set():
            self._services_current.set()
            self._progress.set()

    async def _keep_health(self) -> None:
        coordinator, mesh = self._coordinator, self._agent.node.token.mesh
        while await self._health_changed.wait():
            self._health_changed.clear()
            self._compare_brokers()
            if (client := self._own.client) and not self._is_outranked:
                health = msgspec.json.encode(coordinator.scheduler.health(mesh, coordinator.epoch))
                with suppress(aiomqtt.MqttError):  # it is sent again on the next connection
                    await client.retain(self._own.prefix + "health", health, _HEALTH_KEPT_S)

    def _compare_brokers(self) -> None:
        node = self._agent.node
        others = [
            f"{name} ({other.broker or 'none'})"
            for name, other in self._coordinator.members.items()
            if other.broker != node.profile.broker and not (other.broker and name in self._on_this_broker)
        ]
        listed = ", ".join(sorted(others)[:_NAMES_SHOWN]) + ", ..." * (len(others) > _NAMES_SHOWN)
        warning = (
            f"its --broker ({node.profile.broker or 'none'}) is not that of {listed}. MQTT services are "
            "served only on the coordinator's, so give every node the same"
        )
        self._agent.warn("brokers", warning if others else None)
