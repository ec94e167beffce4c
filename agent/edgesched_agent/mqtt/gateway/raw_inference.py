"""One service's raw `infer` topics: bytes for a model's `pre`, answered by what its `post` returns."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from edgesched._errors import TaskError
from edgesched._spec import limits
from edgesched._text import quoted, size_text
from edgesched_agent.mqtt.gateway.subscription import Message, Subscription

if TYPE_CHECKING:
    from edgesched._routing.request import Answer
    from edgesched._routing.router import Router

TIME_LIMIT_MS = 10_000.0
MOST_RUNNING = 256
_MOST_BYTES = 64 * limits.MIB  # of running requests; and as much again of replies
_MOST_UNSENT = 10_000
_CLIENT_BYTES = 128
_NO_CLIENT = "_"
_BUFFER_BYTES = 256
_HEADER_BYTES = 9  # PubSubClient keeps 5 for the fixed header; then the topic's length, and a packet id
_SWEEP_S = 1.0


@dataclass(slots=True, eq=False)
class _Turn:
    """A request's place among the replies to its client."""

    reply: bytes | None = None
    cancel: Callable[[], None] | None = None


class RawInference:
    def __init__(
        self,
        router: "Callable[[], Router]",
        service: str,
        subscription: Subscription,
        start: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        """`start` runs work in the background."""
        self._router = router
        self._service = service
        self._subscription = subscription
        self._start = start
        self._turns: dict[str, deque[_Turn]] = {}  # by reply topic
        self._running = self._running_bytes = self._unsent = self._unsent_bytes = 0
        self._retained: set[str] | None = None  # topics to clear; None while no sweep runs

    def take(self, message: Message) -> None:
        if message.retain:
            self._clear(message.topic)
        elif self._unsent < _MOST_UNSENT and self._unsent_bytes < _MOST_BYTES:
            self._request(message.topic, message.payload)

    def drop_all(self) -> None:
        """Their clients have lost the broker and will send again, so a late reply would be one too many."""
        turns, self._turns = self._turns, {}
        self._running = self._running_bytes = 0
        for turn in (turn for queue in turns.values() for turn in queue):
            self._unsent -= 1
            self._unsent_bytes -= len(turn.reply or b"")
            if turn.cancel:
                turn.cancel()

    def _request(self, topic: str, payload: bytes) -> None:
        from edgesched._routing.request import Request

        model, _, client = topic.removeprefix(f"infer/{self._service}/").partition("/")
        reply_topic = f"results/{self._service}/{client if _is_level(client) else _NO_CLIENT}"
        turn, size = _Turn(), len(payload)
        self._turns.setdefault(reply_topic, deque()).append(turn)
        self._unsent += 1

        def done(answer: "Answer | TaskError") -> None:
            turn.cancel = None
            self._running -= 1
            self._running_bytes -= size
            self._answer(
                model, reply_topic, turn, answer if isinstance(answer, TaskError) else answer.raw or b""
            )

        if refusal := self._refusal(client, size):
            return self._answer(model, reply_topic, turn, refusal)
        self._running += 1
        self._running_bytes += size
        request = Request(model, raw=payload, deadline_ms=TIME_LIMIT_MS, service=self._service)
        turn.cancel = self._router().start(request, done)
        return None

    def _refusal(self, client: str, size: int) -> TaskError | None:
        if not _is_level(client):
            rule = f"one level of 1 to {_CLIENT_BYTES} printable bytes"
            return TaskError("invalid", f"in infer/SERVICE/MODEL/CLIENT, CLIENT is {rule}: {quoted(client)}")
        if size > limits.MESSAGE_BYTES:
            return _too_large("request", size, limits.MESSAGE_BYTES)
        if self._running >= MOST_RUNNING or self._running_bytes + size > _MOST_BYTES:
            return TaskError("overloaded", "the service has too many requests unanswered")
        return None

    def _answer(self, model: str, topic: str, turn: _Turn, reply: bytes | TaskError) -> None:
        if not isinstance(reply, TaskError) and len(reply) > (limit := self._subscription.payload_bytes):
            reply = _too_large("reply", len(reply), limit)
        self._router().outcomes.count(model, reply if isinstance(reply, TaskError) else None)
        if isinstance(reply, TaskError):
            reply = encode_error(reply, self._subscription.prefix + topic)
        turn.reply = reply
        self._unsent_bytes += len(reply)
        queue = self._turns[topic]
        while queue and (ready := queue[0].reply) is not None:
            queue.popleft()
            self._start(self._publish(topic, ready))
        if not queue:
            del self._turns[topic]

    async def _publish(self, topic: str, reply: bytes) -> None:
        try:
            await self._subscription.publish(topic, reply)
        finally:
            self._unsent -= 1
            self._unsent_bytes -= len(reply)

    def _clear(self, topic: str) -> None:
        if self._retained is None:
            self._retained = set()
            self._start(self._sweep(self._retained))
        if len(self._retained) < MOST_RUNNING * 4:
            self._retained.add(topic)

    async def _sweep(self, topics: set[str]) -> None:
        """Deletes retained requests. Subscribing again replays any that were missed, until there are none."""
        try:
            while topics:
                await self._subscription.ready.wait()
                while topics:
                    await self._subscription.publish(topics.pop(), b"", retain=True)
                await self._subscription.replay(f"infer/{self._service}/#")
                if not topics:
                    await asyncio.sleep(_SWEEP_S)
        finally:
            self._retained = None


def encode_error(error: TaskError, topic: str) -> bytes:
    """The message is cut so that the whole packet fits a small device's buffer. The code always stays."""
    room = _BUFFER_BYTES - _HEADER_BYTES - len(topic.encode())
    message, kept = error.message, min(len(error.message), _BUFFER_BYTES)
    while True:
        text = message if kept == len(message) else message[:kept] + "..." * bool(kept)
        payload = msgspec.json.encode({"error": {"code": error.code, "message": text}})
        if len(payload) <= room or not kept:
            return payload
        kept = max(0, kept - max(1, (len(payload) - room) // 6))  # a character takes six bytes at most


def _is_level(client: str) -> bool:
    return (
        0 < len(client.encode()) <= _CLIENT_BYTES and client.isprintable() and set("/+#").isdisjoint(client)
    )


def _too_large(what: str, size: int, limit: int) -> TaskError:
    return TaskError("too_large", f"the {what} is {size_text(size)} and the limit is {size_text(limit)}")
