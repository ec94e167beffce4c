"""A router's connection to a node: a link that redials and notices silence, or a call in the agent."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable
from typing import Protocol

from edgesched._errors import Failure, TaskError, failure_of
from edgesched._protocol.wire import (
    Addresses,
    Infer,
    Inference,
    Inferred,
    Message,
    Ready,
    Refused,
    Withdraw,
)
from edgesched._routing.choice import PathEstimate
from edgesched._spec import limits
from edgesched._transport.addresses import join_address
from edgesched._transport.dial import dial
from edgesched._transport.link import Link

Submit = Callable[[Infer, str | None, Callable[[Inferred], None]], Callable[[], object]]

_TICK_S = 0.05
_QUIET_S = 0.2  # with a ping unanswered this long, its requests are sent elsewhere too
_DEAD_S = 5.0
_SLOWEST_BYTES_PER_S = 1e6  # a ping waits behind what was sent before it
_REDIAL_S = (0.05, 1.0)  # the first pause, and the longest
_REMEMBERED = 64  # withdrawn requests, whose answers still tell how fast their replica is


class Requester(Protocol):
    """A request on a connection."""

    size_bytes: int

    def on_answer(self, answer: Inferred) -> None: ...
    def on_silence(self) -> None: ...


class NodeConnection:
    is_remote = False

    def __init__(self, path: PathEstimate) -> None:
        self.path = path
        self.is_open = False
        self.is_quiet = False
        self.problem = Failure("lost", "it has not answered yet")  # why it is not open
        self._requesters: dict[int, Requester] = {}
        self._bytes = 0

    @property
    def is_idle(self) -> bool:
        return not self._requesters

    def set_addresses(self, addresses: Addresses) -> None:
        """The coordinator says that the node serves, and where."""

    def takes(self, size_bytes: int) -> bool:
        return self.is_open and self._bytes + size_bytes <= limits.INFERENCE_BYTES

    def send(self, request: Infer, requester: Requester) -> None:
        """The requester hears nothing before this returns."""
        self._requesters[request.number] = requester
        self._bytes += requester.size_bytes

    def withdraw(self, number: int) -> None:
        raise NotImplementedError

    def _take(self, number: int) -> Requester | None:
        if requester := self._requesters.pop(number, None):
            self._bytes -= requester.size_bytes
        return requester


class LocalConnection(NodeConnection):
    def __init__(self, node: str, submit: Submit) -> None:
        super().__init__(PathEstimate(ms_per_byte=0.0))
        self.is_open = True
        self._node = node
        self._submit = submit
        self._withdrawals: dict[int, Callable[[], object]] = {}

    def send(self, request: Infer, requester: Requester) -> None:
        self._withdrawals[request.number] = self._submit(request, self._node, self._on_answer)
        super().send(request, requester)

    def withdraw(self, number: int) -> None:
        if self._take(number):
            self._withdrawals.pop(number)()

    def _on_answer(self, answer: Inferred) -> None:
        if requester := self._take(answer.number):
            del self._withdrawals[answer.number]
            requester.on_answer(answer)


class RemoteConnection(NodeConnection):
    is_remote = True

    def __init__(self, context: ssl.SSLContext, caller: str | None, on_change: Callable[[], None]) -> None:
        super().__init__(PathEstimate())
        self._addresses: Addresses = ()
        self._addresses_set = asyncio.Event()
        self._context = context
        self._caller = caller
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._link: Link | None = None
        self._withdrawn: dict[int, Requester] = {}
        self._ticker: asyncio.TimerHandle | None = None
        self._received_bytes = 0
        self._silent_s = 0.0
        self._pinged_behind_bytes: int | None = None  # while a ping is unanswered

    async def run(self) -> None:
        """Keeps the link up until it is cancelled."""
        pause_s = _REDIAL_S[0]
        while True:
            link = None
            self._addresses_set.clear()
            try:
                link = await dial(self._addresses, self._context, Inference(self._caller))
                if not isinstance(await link.receive(_DEAD_S), Ready):
                    raise ConnectionError("it does not serve models")
                self._open(link)
                pause_s = _REDIAL_S[0]
                reason = await asyncio.shield(link.closed)
                self.problem = Failure("lost", reason)
            except ConnectionError as error:
                self.problem = Failure("lost", str(error))
            except TaskError as error:
                self.problem = failure_of(error)
            finally:
                self._close(link)
            self._on_change()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause_s):
                    await self._addresses_set.wait()
            pause_s = min(2 * pause_s, _REDIAL_S[1])

    def set_addresses(self, addresses: Addresses) -> None:
        link = self._link if addresses != self._addresses else None
        if link and join_address(*link.info("peername")[:2]) not in addresses:
            link.abort("its address has changed")  # or it would take seconds to seem dead
        self._addresses = addresses
        self._addresses_set.set()

    def send(self, request: Infer, requester: Requester) -> None:
        assert self._link
        self._link.send(request)
        if self.is_idle:  # no others are likely to share the write
            self._link.flush()
        super().send(request, requester)
        if self._ticker is None:
            self._received_bytes = self._link.received_bytes
            self._ticker = self._loop.call_later(_TICK_S, self._tick, self._link)

    def withdraw(self, number: int) -> None:
        if (requester := self._take(number)) and self._link:
            self._link.send(Withdraw(number))
            self._withdrawn[number] = requester
            if len(self._withdrawn) > _REMEMBERED:
                del self._withdrawn[next(iter(self._withdrawn))]

    def _open(self, link: Link) -> None:
        self._link, self.is_open = link, True
        link.frame_bytes = limits.INFERENCE_FRAME_BYTES
        link.listen(self._on_message)
        link.ping(self.path.note)
        self._on_change()

    def _close(self, link: Link | None) -> None:
        if link:
            link.abort("the caller left")
        if self._ticker:
            self._ticker.cancel()
        self._link = self._ticker = self._pinged_behind_bytes = None
        self.is_open, self.is_quiet, self._silent_s = False, False, 0.0
        self._withdrawn.clear()
        lost = Failure("lost", self.problem.message)
        for number in list(self._requesters):
            if requester := self._take(number):
                requester.on_answer(Inferred(number, 0, failure=lost))

    def _on_message(self, message: Message) -> None:
        assert self._link
        if type(message) is Inferred:
            if requester := self._take(message.number) or self._withdrawn.pop(message.number, None):
                requester.on_answer(message)
        elif type(message) is Refused:
            self._link.abort(message.failure.message)

    def _tick(self, link: Link) -> None:
        """A run may be long, but the agent answers pings meanwhile. Ticks are counted, as in `Link.beat`."""
        if link.received_bytes != self._received_bytes:
            self._received_bytes, self._silent_s, self.is_quiet = link.received_bytes, 0.0, False
            if not self._requesters and self._pinged_behind_bytes is None:
                self._ticker = None
                return
        elif self._pinged_behind_bytes is None:
            self._pinged_behind_bytes = self._bytes
            link.ping(self._on_pong)
        else:
            self._silent_s += _TICK_S
            behind_bytes = self._pinged_behind_bytes
            if self._silent_s > _DEAD_S + behind_bytes / _SLOWEST_BYTES_PER_S:
                link.abort(f"silent for {self._silent_s:.0f} s")
            elif self._silent_s > _QUIET_S + 4 * self.path.trip_ms(behind_bytes) / 1000:
                self.is_quiet = True
                for requester in list(self._requesters.values()):
                    requester.on_silence()
        self._ticker = self._loop.call_later(_TICK_S, self._tick, link)

    def _on_pong(self, rtt_ms: float) -> None:
        self._pinged_behind_bytes = None
