"""A client's link to whichever agent is the coordinator. Unanswered requests are sent again to the next."""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import msgspec
from msgspec.structs import replace

from edgesched._errors import TaskError, Unreachable, error_of
from edgesched._protocol.wire import (
    Accepted,
    Attached,
    Call,
    Ended,
    HaveRead,
    Message,
    Refused,
    Repeated,
    Reply,
    Request,
    Resolved,
    Routes,
    Submit,
    Watch,
)
from edgesched._sdk.find_coordinator import CoordinatorSearch
from edgesched._sdk.target import Target
from edgesched._transport.link import HEARTBEAT_S, Link, LinkClosed

_SILENCE_S = 2.0  # a little longer than agents wait, so that the next coordinator is there to be found
FOR_EVER_S = 1e7  # for work in the background, which no caller waits for without a bound of its own
OUTAGE_S = 60.0  # that a wait for a task lasts through: enough for every box to reboot
_FAILOVER_S = 10.0  # at its slowest, with etcd
_SLOW_S = 60.0
CLOSED = "this connection to the mesh is closed"
T = TypeVar("T")
OnAnswer = Callable[[Ended | Reply | Exception], None]


@dataclass(slots=True)
class OpenRequest:
    """A request that has had no answer yet."""

    message: Submit | Watch | Call
    on_answer: OnAnswer
    is_accepted: bool = False  # a task that is known to be in the mesh's care
    is_repeated: bool = False  # a task whose id the mesh already knew


class Connection:
    """Use it with `async with`, or `open` and `close` it."""

    def __init__(self, target: Target, timeout_s: float) -> None:
        self.target = target
        self.context = target.context()
        self.next_number = itertools.count().__next__
        self.on_routes: Callable[[Routes], None] = lambda routes: None
        self.on_repeated: Callable[[str], None] = lambda task_id: None
        self._timeout_s = timeout_s
        self._lost_at = 0.0  # when it last had a coordinator
        self.link: Link | None = None
        self._attached = asyncio.Event()
        self._search: CoordinatorSearch | None = None
        self._unanswered: dict[int, OpenRequest] = {}
        self._unsent: deque[int] = deque()  # the numbers of requests that wait for room on the link
        self._has_unsent = asyncio.Event()
        self.read: deque[str] = deque()  # ids of results that the program has taken. Any thread may add
        self._ended_by: Exception | None = None
        self._attaching: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def open(self) -> None:
        self._attaching = asyncio.create_task(self._keep_attached())
        try:
            async with asyncio.timeout(self._timeout_s):
                await self._attached.wait()
            if self._ended_by:
                raise self._ended_by
        except BaseException as error:
            unreachable = self._unreachable()
            await self.close()
            if isinstance(error, TimeoutError):
                raise unreachable from None
            raise

    async def close(self) -> None:
        self.send_read()
        self._end(Unreachable(CLOSED))
        if self._attaching:
            self._attaching.cancel()
            await asyncio.wait([self._attaching])

    def request(self, message: Submit | Watch | Call, on_answer: OnAnswer) -> OpenRequest:
        request = OpenRequest(message, on_answer)
        if self._ended_by:
            on_answer(self._ended_by)
            return request
        self._unanswered[message.number] = request
        if self.link and self.link.has_room and not self._unsent:
            self.link.send(message)
        else:
            if isinstance(message, Submit):  # while it waits, a forked child may send it too
                request.message = replace(message, is_fresh=False)
            self._unsent.append(message.number)
            self._has_unsent.set()
        return request

    async def flush(self, held: Sized) -> None:
        """Returns once the coordinator has read every task, also those `held` back while their inputs move.

        Raises Unreachable if there is no coordinator for too long.
        """
        absent_s = 0.0
        while held or any(
            isinstance(one.message, Submit) and not one.is_accepted for one in self._unanswered.values()
        ):
            if absent_s >= self._timeout_s:
                raise self._unreachable()
            if self.link and not (held or self._unsent):
                with contextlib.suppress(LinkClosed):
                    await self.link.round_trip()
                    return
            await asyncio.sleep(0.02)
            absent_s = 0.0 if self.link else absent_s + 0.02

    async def call(self, request: Request, kind: type[T], timeout_s: float | None = None) -> T:
        try:  # the coordinator would close the link on a malformed request, and on each resend of it
            msgspec.msgpack.decode(msgspec.msgpack.encode(request), type=type(request))
        except (msgspec.ValidationError, TypeError, OverflowError, UnicodeError) as error:
            raise TaskError("invalid", f"{request!r:.200} is malformed: {error}") from None
        answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        number = self.next_number()
        self.request(Call(number, request), answer.set_result)
        try:
            await asyncio.wait([answer], timeout=timeout_s or self._timeout_s)
            if not answer.done() and self.link and timeout_s is None:
                # The coordinator is only slow, unless it has frozen and its silence is yet to be noticed.
                either = [answer, self.link.closed]
                await asyncio.wait(either, timeout=_SLOW_S, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._unanswered.pop(number, None)
        if not answer.done():
            raise self._unreachable()
        if isinstance(reply := answer.result(), Exception):
            raise reply
        if reply.failure:
            raise error_of(reply.failure)
        return msgspec.convert(reply.value, kind)

    async def call_long(self, request: Request, kind: type[T], outage_s: float = 0.0) -> T:
        """For a request that may take long, and that the coordinator itself gives up in the end."""
        answer = asyncio.ensure_future(self.call(request, kind, FOR_EVER_S))
        try:
            await self.wait(answer, outage_s)
            return answer.result()
        finally:
            answer.cancel()

    async def wait(self, work: asyncio.Future[Any], outage_s: float = 0.0) -> None:
        """Waits as long as there is a coordinator, and through a failover or `outage_s` without one."""
        since = time.monotonic()
        while not work.done():
            await asyncio.wait([work], timeout=self.wait_limit_s(since, outage_s))

    def wait_limit_s(self, since: float, outage_s: float) -> float:
        """How long a wait that began at `since` may go on before it asks again. Any thread may ask.

        Raises Unreachable once it has been without a coordinator for too long.
        """
        absent_s = 0.0 if self.link else time.monotonic() - max(since, self._lost_at)
        if (left_s := max(outage_s, self._timeout_s, _FAILOVER_S) - absent_s) <= 0:
            raise self._unreachable()
        return min(left_s, FOR_EVER_S)

    def _unreachable(self) -> Unreachable:
        problem = search.problem() if (search := self._search) else "the coordinator does not answer"
        return Unreachable(f"cannot reach the mesh {self.target.credential.mesh!r}: {problem}")

    async def _keep_attached(self) -> None:
        try:
            while not self._ended_by:
                self._search = CoordinatorSearch(self.target, self.context)
                link, attached = await self._search.run()
                self.link, self._search = link, None
                self._on_message(attached)
                self._attached.set()
                self._unsent = deque(self._unanswered)
                sender = asyncio.create_task(self._send_unsent(link))
                try:
                    link.listen(self._on_message)
                    while not (await asyncio.wait([link.closed], timeout=HEARTBEAT_S))[0]:
                        link.beat(_SILENCE_S)
                        self.send_read()
                        self.context.refresh()  # a coordinator that was revoked need not say so
                finally:
                    self._lost_at = time.monotonic()
                    self.link = None
                    sender.cancel()
                    link.close()
                    self._note_sent()
        except Exception as error:  # noqa: BLE001 - whoever waits, now or later, is given it
            self._end(error)

    def send_read(self) -> None:
        if self.link and self.read:
            self.link.send(HaveRead(tuple([self.read.popleft() for _ in range(len(self.read))])))
            self.link.flush()

    def _note_sent(self) -> None:
        """The next coordinator may know these tasks from this very client."""
        for number in self._unanswered.keys() - set(self._unsent):
            if isinstance((sent := self._unanswered[number]).message, Submit):
                sent.message = replace(sent.message, is_first=False, is_fresh=False)

    async def _send_unsent(self, link: Link) -> None:
        """As fast as the coordinator reads: a backlog may be far larger than a link's buffer."""
        with contextlib.suppress(LinkClosed):
            while True:
                while self._unsent:
                    if waiting := self._unanswered.get(self._unsent.popleft()):
                        link.send(waiting.message)
                    await link.drain(timeout_s=None)
                self._has_unsent.clear()
                await self._has_unsent.wait()

    def _on_message(self, message: Message) -> None:
        if isinstance(message, Ended | Reply):
            if waiting := self._unanswered.pop(message.number, None):
                if waiting.is_repeated and isinstance(message, Ended):
                    message = replace(message, report=replace(message.report, repeated=True))
                waiting.on_answer(message)
        elif isinstance(message, Repeated):
            if (waiting := self._unanswered.get(message.number)) and isinstance(waiting.message, Submit):
                waiting.is_repeated = True
                self.on_repeated(waiting.message.id)
        elif isinstance(message, Resolved):
            if (waiting := self._unanswered.get(message.number)) and isinstance(waiting.message, Submit):
                waiting.message = replace(waiting.message, prerequisites=message.prerequisites)
        elif isinstance(message, Accepted):
            if (waiting := self._unanswered.get(message.number)) and isinstance(waiting.message, Submit):
                waiting.message = Watch(message.number, waiting.message.id, message.fingerprint)
        elif isinstance(message, Routes):
            self.on_routes(message)
        elif isinstance(message, Attached):
            self.target.learned[:] = message.peers
        elif isinstance(message, Refused):
            self._end(error_of(message.failure))

    def _end(self, error: Exception) -> None:
        if self._ended_by is None:
            self._ended_by = error
            self._attached.set()
            unanswered, self._unanswered = self._unanswered, {}
            for waiting in unanswered.values():
                waiting.on_answer(error)
