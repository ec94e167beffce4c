"""A client's link to whichever agent is the coordinator. Unanswered requests are sent again to the next."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from edgesched._errors import TaskError, Unreachable, error_of
from edgesched._link import HEARTBEAT_S, Link
from edgesched._sdk.search import Search
from edgesched._sdk.target import Target
from edgesched._wire import Addresses, Call, Ended, Message, Refused, Reply, Request, Submit, Watch

_SILENCE_S = 2.0  # a little longer than agents wait, so that the next coordinator is there to be found
T = TypeVar("T")
OnAnswer = Callable[[Ended | Reply | Exception], None]


class Connection:
    def __init__(self, target: Target, timeout_s: float) -> None:
        self.target = target
        self.context = target.credential.context()
        self.next_number = itertools.count().__next__
        self._timeout_s = timeout_s
        self._link: Link | None = None
        self._attached = asyncio.Event()
        self._search: Search | None = None
        self._unanswered: dict[int, tuple[Submit | Watch | Call, OnAnswer]] = {}
        self._ended_by: Exception | None = None
        self._keeper: asyncio.Task[None] | None = None

    async def open(self) -> None:
        self._keeper = asyncio.create_task(self._keep_attached())
        try:
            await asyncio.wait_for(self._attached.wait(), self._timeout_s)
            if self._ended_by:
                raise self._ended_by
        except BaseException as error:
            unreachable = self._unreachable()
            await self.close()
            if isinstance(error, TimeoutError):
                raise unreachable from None
            raise

    async def close(self) -> None:
        self._end(Unreachable("this connection to the mesh is closed"))
        if self._keeper:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])

    def request(self, message: Submit | Watch | Call, on_answer: OnAnswer) -> None:
        if self._ended_by:
            return on_answer(self._ended_by)
        self._unanswered[message.number] = (message, on_answer)
        if self._link:
            self._link.send(message)
        return None

    async def call(self, request: Request, kind: type[T], timeout_s: float | None = None) -> T:
        answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        number = self.next_number()
        self.request(Call(number, request), answer.set_result)
        try:
            await asyncio.wait([answer], timeout=timeout_s or self._timeout_s)
            if not answer.done() and self._link and timeout_s is None:
                await asyncio.wait([answer], timeout=60)  # the coordinator is alive, only slow
        finally:
            self._unanswered.pop(number, None)
        if not answer.done():
            raise self._unreachable()
        if isinstance(reply := answer.result(), Exception):
            raise reply
        if reply.failure:
            raise error_of(reply.failure)
        return msgspec.convert(reply.value, kind)

    def _unreachable(self) -> Unreachable:
        problem = self._search.problem() if self._search else "the coordinator does not answer"
        return Unreachable(f"cannot reach the mesh {self.target.credential.mesh!r}: {problem}")

    async def _keep_attached(self) -> None:
        remembered: tuple[Addresses, ...] = ()
        try:
            while not self._ended_by:
                self._search = Search(self.target, self.context, remembered)
                link, attached = await self._search.run()
                self._link, self._search, remembered = link, None, attached.peers
                self._attached.set()
                try:
                    for message, _ in self._unanswered.values():
                        link.send(message)
                    link.listen(self._on_message)
                    while not (await asyncio.wait([link.closed], timeout=HEARTBEAT_S))[0]:
                        link.beat(_SILENCE_S)
                finally:
                    self._link = None
                    link.close()
        except Exception as error:  # noqa: BLE001 - whoever waits, now or later, is given it
            self._end(error)

    def _on_message(self, message: Message) -> None:
        if isinstance(message, Ended | Reply):
            if waiting := self._unanswered.pop(message.number, None):
                waiting[1](message)
        elif isinstance(message, Refused):
            self._end(TaskError(message.failure.code, message.failure.message))

    def _end(self, error: Exception) -> None:
        if self._ended_by is None:
            self._ended_by = error
            self._attached.set()
            unanswered, self._unanswered = self._unanswered, {}
            for _, on_answer in unanswered.values():
                on_answer(error)
