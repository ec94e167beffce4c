"""The agent's end of a worker's second socket, on which data moves while a job runs."""

import asyncio
from collections import deque
from collections.abc import Callable

from msgspec import DecodeError, msgpack

from edgesched._errors import Failure
from edgesched_agent.child.messages import DataReply, DataRequest, Load, Save, frame
from edgesched_agent.process.channel import Channel
from edgesched_agent.process.timer import Timer

_ANSWER_S = 120.0
_GONE = DataReply(Failure("crashed", "the worker is gone"))
_decode = msgpack.Decoder(DataReply).decode


class SideChannel:
    def __init__(self, on_late: Callable[[], None], on_corrupt: Callable[[], None]) -> None:
        self._channel = Channel(self._on_message)
        self.far_end = self._channel.far_end
        self._on_late = on_late
        self._on_corrupt = on_corrupt
        self._unanswered: deque[tuple[DataRequest, asyncio.Future[DataReply]]] = deque()
        self._timer = Timer(self._late)
        self._closed = False

    def ask(self, request: DataRequest) -> asyncio.Future[DataReply]:
        """Requests are done in order, whether or not their answers are awaited."""
        answer: asyncio.Future[DataReply] = asyncio.get_running_loop().create_future()
        if self._closed:
            answer.set_result(_GONE)
        else:
            self._unanswered.append((request, answer))
            self._channel.send(frame(request))
            if len(self._unanswered) == 1:
                self._timer.set(_ANSWER_S)
        return answer

    def needs(self, path: str, writing: bool) -> bool:
        """Whether a request that is not yet done reads, or writes, this file."""
        kind = Save if writing else Load
        return any(isinstance(request, kind) and request.path == path for request, _ in self._unanswered)

    def close(self) -> None:
        self._closed = True
        self._channel.close()
        while self._unanswered:
            self._answer(_GONE)

    def _on_message(self, data: memoryview) -> None:
        try:
            self._answer(_decode(data))
        except (DecodeError, IndexError):
            self._on_corrupt()

    def _answer(self, done: DataReply) -> None:
        if not (answer := self._unanswered.popleft()[1]).cancelled():
            answer.set_result(done)
        if self._unanswered:
            self._timer.set(_ANSWER_S)
        else:
            self._timer.cancel()

    def _late(self) -> None:
        self._timer.set(_ANSWER_S)
        self._on_late()
