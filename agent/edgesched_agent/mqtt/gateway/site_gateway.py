"""The coordinator on the site's broker, which it neither runs nor waits for, and may have to share."""

import asyncio
import time
from contextlib import suppress

import aiomqtt
import msgspec

from edgesched._errors import TaskError
from edgesched._protocol.records import Service
from edgesched_agent.mqtt.broker.site import SiteBroker, SiteClient
from edgesched_agent.mqtt.gateway.coordinator import Coordinator, LocalAgent
from edgesched_agent.mqtt.gateway.gateway import Gateway
from edgesched_agent.mqtt.gateway.other_coordinators import CLAIM_S, Claim, OtherCoordinators
from edgesched_agent.mqtt.gateway.subscription import Message, Subscription

_CLAIMS = "coordinators"
_HEALTH_AGAIN_S = 20.0
_SESSIONS_WAIT_S = 2.0


class SiteGateway(Gateway):
    def __init__(self, coordinator: Coordinator, agent: LocalAgent) -> None:
        super().__init__(coordinator, agent, ["nodes/+", "health", _CLAIMS])
        self._broker = SiteBroker(agent.settings)
        self._others = OtherCoordinators()

    @property
    def kind(self) -> str:
        return self._broker.url

    async def client(self, subscription: Subscription) -> SiteClient:
        will = None
        if subscription is self._own:
            will = aiomqtt.Will(subscription.prefix + "health", b"", qos=1, retain=True)
        else:
            await self._own.ready.wait()  # one connection is enough to try a broker that is down
        return SiteClient(self._broker, self._agent.node.profile.name, will)

    async def port(self) -> int:
        raise TaskError("invalid", f"the coordinator uses the broker at {self._broker.server}")

    async def in_force(self) -> None:
        await super().in_force()
        if self._own.ready.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._until_reading(), _SESSIONS_WAIT_S)

    async def _admit(self, services: list[Service]) -> None:
        """The site's operator does that."""

    async def _keep_broker(self) -> None:
        health_at = time.monotonic()
        try:
            while True:
                self._review()
                if self._others or time.monotonic() - health_at > _HEALTH_AGAIN_S:
                    health_at = time.monotonic()
                    self.health_changed()
                await self._own.publish(_CLAIMS, msgspec.json.encode(self._claim()), qos=0)
                await asyncio.sleep(CLAIM_S)
        finally:
            self._agent.warn("other coordinator", None)
            self._agent.warn("broker acl", None)

    def _on_message(self, message: Message) -> None:
        topic = message.topic
        if topic == _CLAIMS and not message.retain:
            self._others.heard(message.payload, time.monotonic())
            self._review()
        elif topic == "health" and not message.payload:  # the will of another, or of an earlier connection
            self._others.forget()
            self._review()
            self.health_changed()
        elif topic.startswith("nodes/") and message.payload:  # the advert itself came by the link
            name = topic.removeprefix("nodes/")
            if self._coordinator.registry.profile(name) and name not in self._on_this_broker:
                self._on_this_broker.add(name)
                self._compare_brokers()

    def _claim(self) -> Claim:
        node, members = self._agent.node, self._coordinator.members
        return Claim(
            len(members),
            self._coordinator.epoch,
            node.profile.boot,
            node.profile.name,
            node.origin,
        )

    def _review(self) -> None:
        self._agent.warn("other coordinator", self._others.review(self._claim(), time.monotonic()))
        was_outranked, self._is_outranked = self._is_outranked, self._others.outranked
        if was_outranked and not self._is_outranked:
            self.health_changed()
        denial = next((each.denial for each in self._subscriptions() if each.denial), None)
        self._agent.warn("broker acl", denial and f"cannot use the broker at {self._broker.server}: {denial}")
