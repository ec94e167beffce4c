"""amqtt's broker, made to apply the mesh's rules to every message, however it comes to be sent."""

# mypy: disable-error-code="import-untyped"

import asyncio
import logging
from typing import Any

from amqtt.broker import Broker, RetainedApplicationMessage
from amqtt.contexts import Action, BrokerConfig, ListenerConfig, ListenerType
from amqtt.session import Session

from edgesched_agent.mqtt.broker import rules
from edgesched_agent.mqtt.broker.amqtt_streams import Reader

log = logging.getLogger(__name__)

LISTENER = "default"


class Router(Broker):  # type: ignore[misc]
    """Takes only connections that have logged in already."""

    def __init__(self, mesh: str) -> None:
        listeners = {LISTENER: ListenerConfig(type=ListenerType.EXTERNAL)}
        expiry_s = rules.SESSION_HOURS * 3600
        super().__init__(BrokerConfig(listeners=listeners, plugins={}, session_expiry_interval=expiry_s))
        self.bridges: set[str] = set()  # client ids: see node_client's retain_as_published
        self._mesh = mesh
        self._sending: set[asyncio.Task[Any]] = set()

    async def _authenticate(self, session: Session, listener: ListenerConfig) -> bool:
        return True

    async def _handle_client_session(self, reader: Reader, writer: Any, session: Session, *rest: Any) -> None:
        session.delivered_message_queue = reader.unrouted
        session.attributes["replays"] = False
        await super()._handle_client_session(reader, writer, session, *rest)

    async def _client_message_loop(self, session: Session, handler: Any) -> None:
        # Until now amqtt was replaying retained messages for every *other* client's subscriptions.
        session.attributes["replays"] = True
        await super()._client_message_loop(session, handler)

    async def _handle_message_delivery(self, session: Session, handler: Any, delivery: Any) -> bool:
        message = delivery.result()
        if message is None:
            return True
        try:
            await self._route(session, message.topic, message.data, message.qos, message.retain)
        finally:
            session.delivered_message_queue.task_done()
        return True

    async def _handle_disconnect(self, session: Session, handler: Any, disconnect: Any) -> None:
        # amqtt would send the will without asking whether its topic is allowed.
        has_will, session.will_flag = session.will_flag, False
        await super()._handle_disconnect(session, handler, disconnect)
        if has_will and disconnect.result() is None:
            payload = bytes(session.will_message)
            await self._route(session, session.will_topic, payload, session.will_qos, session.will_retain)

    async def _topic_filtering(self, session: Session, topic: str, action: Action) -> bool:
        # As on Mosquitto, any filter may be subscribed to, and each message is checked as it is sent.
        return bool(action == Action.SUBSCRIBE)

    async def add_subscription(self, subscription: tuple[str, int], session: Session) -> int:
        # amqtt gives up on a QoS 2 handshake after 5 s, which loses a slow client's message.
        topic_filter, qos = subscription
        return int(await super().add_subscription((topic_filter, min(qos, 1)), session))

    async def _route(self, sender: Session, topic: str, payload: bytes, qos: int, retain: bool) -> None:
        if "#" in topic or "+" in topic or not rules.may_publish(self._mesh, sender.username, topic):
            return
        if retain:
            await self.retain_message(sender, topic, payload, qos)
        for topic_filter, subscribers in self.subscriptions.items():
            if self._matches(topic, topic_filter):
                for session, granted_qos in subscribers:
                    bridge = session.client_id in self.bridges
                    if not (bridge and session is sender):
                        self._send(session, topic, payload, min(qos, granted_qos), retain and bridge)

    async def _publish_retained_messages_for_subscription(
        self, subscription: tuple[str, int], session: Session
    ) -> None:
        topic_filter, qos = subscription
        if session.attributes["replays"]:
            for topic, message in self.retained_messages.items():
                if self._matches(topic, topic_filter):
                    self._send(session, topic, message.data, min(qos, message.qos, 1), retain=True)

    async def _publish_session_retained_messages(self, session: Session) -> None:
        # These waited for a client that was away. amqtt would send them flagged as retained.
        session.attributes["queued_bytes"] = 0
        while not session.retained_messages.empty():
            message = session.retained_messages.get_nowait()
            self._send(session, message.topic, message.data, message.qos, retain=False)

    def _send(self, session: Session, topic: str, payload: bytes, qos: int, retain: bool) -> None:
        if not rules.may_receive(self._mesh, session.username, topic):
            return
        if session.transitions.state != "connected":
            if qos and not session.clean_session:
                _keep_for_later(session, topic, payload, qos)
        elif session.inflight_out_count < rules.QUEUED_MESSAGES:
            task = asyncio.create_task(self._get_handler(session).mqtt_publish(topic, payload, qos, retain))
            self._sending.add(task)
            task.add_done_callback(self._sent)

    def _sent(self, task: asyncio.Task[Any]) -> None:
        self._sending.discard(task)
        # A timeout is only an acknowledgement that is late: the message is on its way all the same.
        if not task.cancelled() and not isinstance(error := task.exception(), TimeoutError | None):
            log.error("a message was not sent: %r", error)


def _keep_for_later(session: Session, topic: str, payload: bytes, qos: int) -> None:
    queued_bytes = session.attributes["queued_bytes"] + len(payload)
    if session.retained_messages_count < rules.QUEUED_MESSAGES and queued_bytes <= rules.QUEUED_BYTES:
        session.attributes["queued_bytes"] = queued_bytes
        session.retained_messages.put_nowait(RetainedApplicationMessage(None, topic, payload, qos))
