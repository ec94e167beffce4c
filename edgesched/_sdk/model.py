"""Handles of deployed models, and what they return."""

import asyncio
import math
import numbers
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, Self, TypeVar

from edgesched._errors import TaskError, Unreachable
from edgesched._routing.request import Answer, Request, missed, now_ms
from edgesched._routing.router import Router
from edgesched._sdk.connection import CLOSED
from edgesched._sdk.session import Session, Sessions
from edgesched._spec.arrays import from_tensor, to_tensor
from edgesched._text import NAME_RULE, is_name, quoted

_LONGEST_MS = 1e10


class _Answered:
    version: int
    node: str
    device: str
    timings_ms: dict[str, float]  # queue, run and total


class Outputs(dict[str, Any], _Answered):
    """A model's outputs by name, with the `version`, `node`, `device` and `timings_ms` of the answer."""


class Reply(bytes, _Answered):
    """What a model's `post` returned, with the same attributes as `Outputs`."""


A = TypeVar("A", bound=_Answered)


class Model:
    """A deployed model, from `Mesh.model`. It follows redeploys, and any thread may use it."""

    def __init__(self, name: str, sessions: Sessions) -> None:
        self.name = _checked(name)
        self._sessions = sessions
        session = sessions.current()
        session.hand_over(session.client.router.prepare, name)

    def __repr__(self) -> str:
        return f"<edgesched.Model {self.name}>"

    def infer(
        self,
        inputs: Mapping[str, Any],
        *,
        deadline_ms: float | None = None,
        outputs: Iterable[str] | None = None,
    ) -> Outputs:
        """Returns all the outputs, or those named. In place of a late answer it raises `deadline_missed`."""
        session, since_ms = self._sessions.current(), now_ms()
        request = _tensor_request(self.name, inputs, deadline_ms, outputs)
        with session.client.router.outcomes.counting(self.name):
            return _outputs(request, self._ask(session, request, since_ms), since_ms)

    def call(self, raw: bytes, *, deadline_ms: float | None = None) -> Reply:
        """Gives the bytes to the model's `pre`, and returns what its `post` does."""
        session, since_ms = self._sessions.current(), now_ms()
        request = _raw_request(self.name, raw, deadline_ms)
        with session.client.router.outcomes.counting(self.name):
            return _reply(request, self._ask(session, request, since_ms), since_ms)

    def _ask(self, session: Session, request: Request, since_ms: float) -> Answer:
        session.check_may_wait()
        call, router = _Call(), session.client.router
        session.hand_over(call.start, router, request, since_ms)
        try:
            call.pending.acquire()
        except BaseException:  # Ctrl-C
            session.hand_over(call.cancel)
            raise
        if isinstance(call.outcome, TaskError):
            raise _as_raised(call.outcome, router)
        return call.outcome


class _Call:
    """A request that one thread waits for, and the loop's thread carries out."""

    __slots__ = ("_cancel", "outcome", "pending")
    outcome: Answer | TaskError
    _cancel: Callable[[], None] | None

    def __init__(self) -> None:
        self.pending = threading.Lock()  # several times cheaper than an Event
        self.pending.acquire()

    def start(self, router: Router, request: Request, since_ms: float) -> None:
        self._cancel = router.start(request, self._end, since_ms)

    def cancel(self) -> None:
        if self._cancel:
            self._cancel()

    def _end(self, outcome: Answer | TaskError) -> None:
        self.outcome = outcome
        self._cancel = None  # a cycle would keep the request's bytes until the next collection
        self.pending.release()


class AsyncModel:
    """As `Model`, awaited."""

    def __init__(self, name: str, router: Callable[[], Router]) -> None:
        self.name = _checked(name)
        self._router = router
        router().prepare(name)

    def __repr__(self) -> str:
        return f"<edgesched.AsyncModel {self.name}>"

    def __await__(self) -> Generator[Any, None, Self]:
        return asyncio.sleep(0, self).__await__()

    async def infer(
        self,
        inputs: Mapping[str, Any],
        *,
        deadline_ms: float | None = None,
        outputs: Iterable[str] | None = None,
    ) -> Outputs:
        since_ms = now_ms()
        request = _tensor_request(self.name, inputs, deadline_ms, outputs)
        with self._router().outcomes.counting(self.name):
            return _outputs(request, await self._ask(request, since_ms), since_ms)

    async def call(self, raw: bytes, *, deadline_ms: float | None = None) -> Reply:
        since_ms = now_ms()
        request = _raw_request(self.name, raw, deadline_ms)
        with self._router().outcomes.counting(self.name):
            return _reply(request, await self._ask(request, since_ms), since_ms)

    async def _ask(self, request: Request, since_ms: float) -> Answer:
        router = self._router()
        try:
            return await router.infer(request, since_ms)
        except TaskError as error:
            raise _as_raised(error, router) from None


def _as_raised(error: TaskError, router: Router) -> Exception:
    if router.is_closed and error.code == "lost":
        return Unreachable(CLOSED)
    return error


def _checked(name: object) -> str:
    if not (isinstance(name, str) and is_name(name)):
        raise TaskError("invalid", f"the model's name {quoted(name)} must be {NAME_RULE}")
    return name


def _is_text(name: object) -> bool:
    """Lone surrogates cannot be sent."""
    return isinstance(name, str) and (name.isascii() or name.encode(errors="replace").decode() == name)


def _deadline(deadline_ms: object) -> float | None:
    if deadline_ms is None:
        return None
    if isinstance(deadline_ms, numbers.Real) and not isinstance(deadline_ms, bool):
        given: Any = deadline_ms
        if 0 < given < math.inf:
            return float(min(given, _LONGEST_MS))
    raise TaskError("invalid", f"deadline_ms must be a positive number or None, not {quoted(deadline_ms)}")


def _tensor_request(model: str, inputs: object, deadline_ms: object, outputs: object) -> Request:
    if not isinstance(inputs, Mapping):
        raise TaskError("invalid", f"inputs must be a dict of name to array, not {type(inputs).__name__}")
    wanted: tuple[str, ...] = ()
    if outputs is not None:
        if isinstance(outputs, str | bytes) or not isinstance(outputs, Iterable):
            raise TaskError("invalid", f"outputs must be a list of names, not {quoted(outputs)}")
        if not (wanted := tuple(outputs)):
            raise TaskError("invalid", "outputs names none; leave it out to get them all")
    for name in (*inputs, *wanted):
        if not _is_text(name):
            raise TaskError("invalid", f"the name of an input or output must be text, not {quoted(name)}")
    tensors = tuple(to_tensor(str(name), value) for name, value in inputs.items())
    return Request(model, tensors, None, tuple(map(str, wanted)), _deadline(deadline_ms))


def _raw_request(model: str, raw: object, deadline_ms: object) -> Request:
    if not isinstance(raw, bytes | bytearray | memoryview):
        raise TaskError("invalid", f"`call` takes bytes, not {type(raw).__name__}; `infer` takes arrays")
    return Request(model, raw=bytes(raw), deadline_ms=_deadline(deadline_ms))


def _outputs(request: Request, answer: Answer, since_ms: float) -> Outputs:
    outputs = Outputs({tensor.name: from_tensor(tensor) for tensor in answer.outputs})
    return _stamped(outputs, request, answer, since_ms)


def _reply(request: Request, answer: Answer, since_ms: float) -> Reply:
    return _stamped(Reply(answer.raw or b""), request, answer, since_ms)


def _stamped(result: A, request: Request, answer: Answer, since_ms: float) -> A:
    total_ms = now_ms() - since_ms
    if request.deadline_ms is not None and total_ms > request.deadline_ms:  # this thread woke late
        raise missed(request)
    result.version, result.node, result.device = answer.version, answer.node, answer.device
    result.timings_ms = {"queue": answer.queue_ms, "run": answer.run_ms, "total": total_ms}
    return result
