"""The coordinator on the broker that it runs itself."""

import asyncio

import aiomqtt

from edgesched._protocol.records import Service
from edgesched_agent.mqtt.adverts import open_advert
from edgesched_agent.mqtt.broker.client import node_client
from edgesched_agent.mqtt.broker.supervisor import Broker
from edgesched_agent.mqtt.gateway.coordinator import Coordinator, LocalAgent
from edgesched_agent.mqtt.gateway.gateway import Gateway
from edgesched_agent.mqtt.gateway.subscription import Queue, Subscription
from edgesched_coordinator.events import Advertised

_LOOK_S = 1.0
_RESTART_S = 2.0  # a broker that died once is back by then
_START_S = 15.0


class OwnGateway(Gateway):
    def __init__(self, coordinator: Coordinator, agent: LocalAgent) -> None:
        super().__init__(coordinator, agent, ["nodes/+"])
        node = agent.node
        self._broker = Broker(node.token.mesh, agent.settings.state_dir / "broker", node.broker_password, {})

    @property
    def kind(self) -> str:
        return self._broker.kind

    async def client(self, subscription: Subscription, queue: Queue) -> aiomqtt.Client:
        port, password = await self._broker.port(), self._agent.node.broker_password
        return node_client("127.0.0.1", port, password, retain_as_published=True, queue_type=queue)

    async def port(self) -> int:
        await self._broker.port()  # by then, connections to a broker that died are known to be lost
        await self._until_reading()
        return await self._broker.port()

    async def in_force(self) -> None:
        """A broker that is down admits no one, and new clients are held until their service is read."""
        await self._services_current.wait()

    async def _admit(self, services: list[Service]) -> None:
        await self._broker.set_services({service.name: service.password_hash for service in services})

    async def _keep_broker(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._broker.run())
            group.create_task(self._warn_while_down())

    async def _warn_while_down(self) -> None:
        await self._coordinator.opened.wait()
        try:
            while await self._own.lost.wait():
                down_s = 0.0
                while self._own.lost.is_set():
                    cause = self._broker.problem or f"the {self.kind} broker does not answer"
                    is_late = down_s > (_RESTART_S if self._broker.problem else _START_S)
                    self._agent.warn("own broker", f"MQTT is down: {cause}" if is_late else None)
                    await asyncio.sleep(_LOOK_S)
                    down_s += _LOOK_S
                self._agent.warn("own broker", None)
        finally:
            self._agent.warn("own broker", None)

    async def _publish_health(self, payload: bytes) -> None:
        await self._own.publish("health", payload, retain=True)

    async def _on_message(self, topic: str, message: aiomqtt.Message) -> None:
        if advert := open_advert(bytes(message.payload), self._agent.node.token):
            self._coordinator.handle(Advertised(advert))
