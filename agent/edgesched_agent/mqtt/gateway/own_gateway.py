"""The coordinator on the broker that it runs itself."""

from edgesched._protocol.records import Service
from edgesched_agent.mqtt.adverts import open_advert
from edgesched_agent.mqtt.broker.client import Client, node_client
from edgesched_agent.mqtt.broker.supervisor import Broker
from edgesched_agent.mqtt.gateway.coordinator import Coordinator, LocalAgent
from edgesched_agent.mqtt.gateway.gateway import Gateway
from edgesched_agent.mqtt.gateway.subscription import Message, Subscription
from edgesched_coordinator.events import Advertised


class OwnGateway(Gateway):
    def __init__(self, coordinator: Coordinator, agent: LocalAgent) -> None:
        super().__init__(coordinator, agent, ["nodes/+"])
        node, folder = agent.node, agent.settings.state_dir / "broker"
        self._broker = Broker(node.token.mesh, folder, node.broker_password, agent.warn)

    @property
    def kind(self) -> str:
        return self._broker.kind

    async def client(self, subscription: Subscription) -> Client:
        port, password = await self._broker.port(), self._agent.node.broker_password
        return node_client("127.0.0.1", port, password, retain_as_published=True)

    async def port(self) -> int:
        await self._broker.port()  # by then, connections to a broker that died are known to be lost
        await self._until_reading()
        return await self._broker.port()

    async def _admit(self, services: list[Service]) -> None:
        await self._broker.set_services({service.name: service.password_hash for service in services})

    async def _keep_broker(self) -> None:
        await self._broker.run()

    def _on_message(self, message: Message) -> None:
        if advert := open_advert(message.payload, self._agent.node.token):
            self._coordinator.handle(Advertised(advert))
