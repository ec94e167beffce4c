"""The built-in broker's sessions, subscriptions and retained messages, under the mesh's access rules.

amqtt supplies the packets. Its own `Broker` is not used, because no plugin is asked about a will or a
replayed retained message, so a service could write and read other services' topics.
"""

# mypy: disable-error-code="import-untyped, no-untyped-call"

import asyncio
import itertools
import re
from collections import Counter
from typing import Any, NamedTuple

from amqtt.mqtt.connack import CONNECTION_ACCEPTED, ConnackPacket
from amqtt.mqtt.publish import PublishPacket
from paho.mqtt.client import topic_matches_sub
from paho.mqtt.matcher import MQTTMatcher

from edgesched._spec.limits import MIB
from edgesched_agent.mqtt.broker import rules

_FILTER = re.compile(r"(?=.)((\+|[^/+#]*)/){0,200}(#|\+|[^/+#]*)", re.DOTALL)  # as deep as Mosquitto's
_REFUSED = 0x80
_FILTER_BYTES = 64 * MIB  # of memory, for all the subscriptions of one user


class Message(NamedTuple):
    topic: str
    payload: bytes
    qos: int
    retain: bool


class Connection(NamedTuple):
    transport: asyncio.WriteTransport
    password_hash: str
    is_bridge: bool  # see `retain_as_published` in client.py

    def write(self, packet: Any) -> None:
        """Never waits, so one slow client delays no other. One that falls too far behind is cut off."""
        if self.transport.is_closing():
            return
        if self.transport.get_write_buffer_size() > rules.QUEUED_BYTES:
            self.transport.abort()
        else:
            self.transport.write(packet.to_bytes())


class Session:
    """What the broker keeps for one client id. Unless it is clean, it outlives its connection."""

    def __init__(self, user: str, client_id: str, is_clean: bool) -> None:
        self.user, self.client_id, self.is_clean = user, client_id, is_clean
        self.connection: Connection | None = None
        self.will: Message | None = None
        self.expiry: asyncio.TimerHandle | None = None
        self.filters: set[str] = set()
        self.unreleased: set[int] = set()  # the packet ids of its QoS 2 messages that have been routed
        self._unacknowledged: dict[int, Any] = {}  # packets by id; a clean session keeps only the ids
        self._queued_bytes = 0
        self._packet_ids = itertools.count()

    def send(self, message: Message) -> None:
        packet = PublishPacket.build(message.topic, message.payload, None, False, message.qos, message.retain)
        if message.qos:
            kept_bytes = 0 if self.is_clean else _size_bytes(packet)
            is_full = len(self._unacknowledged) >= rules.QUEUED_MESSAGES
            if is_full or self._queued_bytes + kept_bytes > rules.QUEUED_BYTES:
                return
            while (packet_id := next(self._packet_ids) % 0xFFFF + 1) in self._unacknowledged:
                pass
            packet.packet_id = packet_id
            self._unacknowledged[packet_id] = None if self.is_clean else packet
            self._queued_bytes += kept_bytes
        self._write(packet)

    def acknowledged(self, packet_id: int) -> None:
        if packet := self._unacknowledged.pop(packet_id, None):
            self._queued_bytes -= _size_bytes(packet)

    def resume(self) -> None:
        for packet in self._unacknowledged.values():
            self._write(packet)

    def _write(self, packet: Any) -> None:
        if self.connection:
            self.connection.write(packet)
            packet.dup_flag = True


def _size_bytes(packet: Any) -> int:
    """With its headers, so that all that a session keeps fits what a connection may fall behind by."""
    return len(packet.data) + len(packet.topic_name.encode()) + 9


def _filter_bytes(topic_filter: str) -> int:
    """The matcher makes an object of each level."""
    return len(topic_filter) + 256 * topic_filter.count("/") + 512


class Router:
    def __init__(self, mesh: str) -> None:
        # Keyed by user too, so that a client id can evict or resume no other user's session.
        self.sessions: dict[tuple[str, str], Session] = {}
        self._mesh = mesh
        self._subscribers: dict[str, dict[Session, int]] = {}  # by filter, with the QoS granted
        self._matcher = MQTTMatcher()  # the same, looked up by topic
        self._filter_bytes: Counter[str] = Counter()  # by user
        self._retained: dict[str, Message] = {}

    def connect(self, user: str, client_id: str, is_clean: bool, connection: Connection) -> Session:
        """Accepts a client that has logged in, in place of any earlier connection with its id."""
        if earlier := self.sessions.get((user, client_id)):
            self.disconnect(earlier)
            if is_clean:
                self._delete(earlier)
        resumed = self.sessions.get((user, client_id))
        session = self.sessions[user, client_id] = resumed or Session(user, client_id, is_clean)
        if session.expiry:
            session.expiry.cancel()
        session.connection = connection
        connection.write(ConnackPacket.build(int(session is resumed), CONNECTION_ACCEPTED))
        session.resume()
        return session

    def disconnect(self, session: Session) -> None:
        if session.connection is None:
            return
        session.connection.transport.abort()
        will, session.will, session.connection = session.will, None, None
        if session.is_clean:
            self._delete(session)
        else:
            loop = asyncio.get_running_loop()
            session.expiry = loop.call_later(rules.SESSION_HOURS * 3600, self._delete, session)
        if will:
            self.publish(session, will)

    def subscribe(self, session: Session, topic_filter: str, qos: int) -> int:
        """Returns the SUBACK code. As on Mosquitto, any filter is allowed, and each message is checked."""
        added_bytes = 0 if topic_filter in session.filters else _filter_bytes(topic_filter)
        if (
            not _FILTER.fullmatch(topic_filter)
            or self._filter_bytes[session.user] + added_bytes > _FILTER_BYTES
        ):
            return _REFUSED
        self._filter_bytes[session.user] += added_bytes
        session.filters.add(topic_filter)
        subscribers = self._matcher[topic_filter] = self._subscribers.setdefault(topic_filter, {})
        subscribers[session] = min(qos, 1)
        return subscribers[session]

    def unsubscribe(self, session: Session, topic_filter: str) -> None:
        if topic_filter in session.filters:
            session.filters.remove(topic_filter)
            self._filter_bytes[session.user] -= _filter_bytes(topic_filter)
            del self._subscribers[topic_filter][session]
            if not self._subscribers[topic_filter]:
                del self._subscribers[topic_filter], self._matcher[topic_filter]

    def replay(self, session: Session, topic_filter: str) -> None:
        """Sends the retained messages of a new subscription."""
        if topic_filter in session.filters:
            for topic, message in self._retained.items():
                if topic_matches_sub(topic_filter, topic):
                    self._deliver(session, message, self._subscribers[topic_filter][session], retain=True)

    def publish(self, sender: Session, message: Message) -> None:
        topic = message.topic
        if not rules.may_publish(self._mesh, sender.user, topic):
            return
        if message.retain and message.payload:
            self._retained[topic] = message
        elif message.retain:
            self._retained.pop(topic, None)
        granted: dict[Session, int] = {}  # one copy each, however many of its filters match
        for subscribers in self._matcher.iter_match(topic):
            for session, qos in subscribers.items():
                granted[session] = max(qos, granted.get(session, 0))
        for session, qos in granted.items():
            is_bridge = session.connection is not None and session.connection.is_bridge
            if not (is_bridge and session is sender):
                self._deliver(session, message, qos, retain=message.retain and is_bridge)

    def _deliver(self, session: Session, message: Message, qos: int, retain: bool) -> None:
        if rules.may_receive(self._mesh, session.user, message.topic):
            session.send(Message(message.topic, message.payload, min(qos, message.qos), retain))

    def _delete(self, session: Session) -> None:
        if session.expiry:
            session.expiry.cancel()
        for topic_filter in list(session.filters):
            self.unsubscribe(session, topic_filter)
        self.sessions.pop((session.user, session.client_id), None)
