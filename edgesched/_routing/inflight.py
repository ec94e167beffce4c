"""One request, from its first try to its one outcome."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from edgesched._errors import Failure, TaskError, error_of
from edgesched._protocol.wire import Infer, Inferred
from edgesched._routing.choice import ReplicaEstimate, budget_ms, slow_after_ms
from edgesched._routing.request import Answer, Request, payload_bytes

if TYPE_CHECKING:
    from edgesched._routing.router import Router, Served

Done = Callable[[Answer | TaskError], None]

_PATIENCE_MS = 10_000.0  # without a deadline, for a usable route
_AGAIN_MS = 50.0
_CRASHES = 2  # the request itself may be what kills them


def now_ms() -> float:
    return time.monotonic() * 1000


def missed(request: Request, why: str = "") -> TaskError:
    message = f"model {request.model!r} gave no answer within {request.deadline_ms:g} ms"
    return TaskError("deadline_missed", f"{message}: {why}" if why else message)


class Try:
    """A request at one replica. With no `flight`, its answer only tells how fast the replica is."""

    __slots__ = (
        "budget_ms",
        "flight",
        "is_out",
        "is_retry",
        "line",
        "number",
        "outlook",
        "sent_at",
        "size_bytes",
    )

    def __init__(
        self, router: Router, outlook: ReplicaEstimate, flight: InFlightRequest, now: float, is_retry: bool
    ) -> None:
        request = flight.request
        self.flight = None if is_retry else flight
        self.is_retry = is_retry
        self.outlook = outlook
        self.line = router.lines[outlook.route.node]
        self.number = router.next_number()
        self.size_bytes = flight.size_bytes
        self.sent_at = now
        self.budget_ms = None
        if request.deadline_ms is not None and not is_retry:
            self.budget_ms = budget_ms(flight.deadline - now, outlook.trip_ms(self.size_bytes))
        what = (
            request.inputs,
            request.raw,
            request.outputs,
            request.service,
            request.account,
            flight.crashes > 0,
        )
        self.line.send(Infer(self.number, outlook.route.replica, self.budget_ms, *what), self)
        self.is_out = True
        outlook.sent(now)

    def withdraw(self, now: float) -> None:
        self.flight, self.is_out = None, False
        self.line.withdraw(self.number)
        self.outlook.left()
        self.outlook.outlasted(now - self.sent_at)

    def on_answer(self, answer: Inferred) -> None:
        now, outlook, failure = now_ms(), self.outlook, answer.failure
        if self.is_out:
            self.is_out = False
            outlook.left()
        if failure is None:
            outlook.answer_bytes = payload_bytes(answer.outputs, answer.raw)
            trip_ms = now - self.sent_at - answer.queue_ms - answer.run_ms
            outlook.way.note(trip_ms, self.size_bytes + outlook.answer_bytes)
            outlook.ran(answer.run_ms, answer.backlog_ms, now, afresh=self.is_retry)
        elif failure.code == "deadline_missed":
            outlook.refused(self.budget_ms or 0.0, answer.backlog_ms, now)
            if answer.short_ms and (flight := self.flight):
                outlook.was_full(flight.kind, flight.deadline, answer.short_ms, failure, now)
            if not answer.run_ms and now - self.sent_at < outlook.trip_ms(self.size_bytes):
                outlook.way.note(now - self.sent_at, self.size_bytes)  # or one stall would starve all budgets
        elif failure.code in ("lost", "crashed", "overloaded"):
            outlook.failed(now)
        if self.flight:
            self.flight.on_answer(self, answer, now)

    def on_silence(self) -> None:
        if self.flight:
            self.flight.on_silence()


class InFlightRequest:
    def __init__(self, router: Router, request: Request, size_bytes: int, done: Done, since: float) -> None:
        self.request = request
        self.size_bytes = size_bytes
        self.deadline = math.inf if request.deadline_ms is None else since + request.deadline_ms
        self.kind = (request.service, request.outputs, size_bytes)  # such requests take about as long
        self.crashes = 0
        self._router = router
        self._done: Done | None = done
        self._served: Served | None = None
        self._tries: list[Try] = []  # that are out
        self._spent: dict[ReplicaEstimate, Failure] = {}  # replicas that have failed it
        self._problem = ""
        self._refusals = 0
        self._give_up_at = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def go(self, *, at_once: bool = True) -> None:
        """Sends a try, or waits for a route. Unless `at_once`, a failure comes a turn later."""
        now = now_ms()
        try:
            if now >= self.deadline:
                raise missed(self.request, self._problem)
            served, self._served = self._served, self._router.find(self.request)
            if self._served and not served:
                self._served.choice.count_request()
            if best := self._best(now):
                self._send(*best, now)
            else:
                self._wait(now)
        except TaskError as error:
            if at_once:
                self.end(error)
            else:
                self._router.loop.call_soon(self.end, error)

    def cancel(self) -> None:
        if self._done:
            self._done = None
            if self._timer:
                self._timer.cancel()
            for one in self._tries:
                one.withdraw(now_ms())
            self._tries.clear()
            self._router.forget(self)

    def end(self, outcome: Answer | TaskError) -> None:
        if done := self._done:
            self.cancel()
            done(outcome)

    def on_answer(self, one: Try, answer: Inferred, now: float) -> None:
        self._tries.remove(one)
        route, failure = one.outlook.route, answer.failure
        if failure:
            self._on_failure(one.outlook, failure, now)
        elif now > self.deadline:
            self.end(missed(self.request))
        else:
            where = (answer.version, route.node, route.device)
            self.end(Answer(answer.outputs, answer.raw, *where, answer.queue_ms, answer.run_ms))
            self._retry_another(now)

    def on_silence(self) -> None:
        now = now_ms()
        if now < self.deadline and all(one.line.is_quiet for one in self._tries):
            best = self._best(now)
            if best and not self._router.lines[best[0].route.node].is_quiet:
                self._send(*best, now)

    def _on_failure(self, outlook: ReplicaEstimate, failure: Failure, now: float) -> None:
        self._spent[outlook] = failure
        self._problem = f"on {outlook.route.node}, {failure.message}"
        code = failure.code
        self.crashes += code == "crashed"
        self._refusals += code == "deadline_missed"
        if code not in ("lost", "crashed", "overloaded", "deadline_missed") or self.crashes >= _CRASHES:
            self.end(error_of(failure))
        elif self._tries:
            self._wake_at(now + _AGAIN_MS, now)  # the other may still answer, or need another copy
        elif code in ("lost", "crashed"):
            self.go()
        elif (
            (best := self._best(now))
            and now < self.deadline
            and (code == "overloaded" or (self._refusals == 1 and now + best[1] < self.deadline))
        ):
            self._send(*best, now)
        else:
            self.end(error_of(failure))

    def _best(self, now: float) -> tuple[ReplicaEstimate, float] | None:
        """Of the replicas that do not have it and have not failed it."""
        if not (served := self._served):
            return None
        outlooks = self._router.usable(served, self.request, self.size_bytes, now)
        if self._spent or self._tries:
            taken = {*self._spent, *(one.outlook for one in self._tries)}
            outlooks = [outlook for outlook in outlooks if outlook not in taken]
        lines = self._router.lines
        heard = [outlook for outlook in outlooks if not lines[outlook.route.node].is_quiet]
        return served.choice.best(heard or outlooks, self.size_bytes, now)

    def _send(self, outlook: ReplicaEstimate, finish_ms: float, now: float) -> None:
        assert self._served
        route, refusal = outlook.route, outlook.refusal(self.kind, self.deadline, now)
        if refusal and not self._tries and self._router.lines[route.node].is_remote:
            self._router.waiting.pop(self, None)
            if self._timer:
                self._timer.cancel()
            self._router.loop.call_soon(self._on_spared, outlook, refusal)
            return
        try:
            self._tries.append(Try(self._router, outlook, self, now, is_retry=False))
        except TaskError as error:
            self._router.loop.call_soon(self.end, error)
            return
        self._router.waiting.pop(self, None)
        may_copy = len(self._tries) == 1 and len(self._served.outlooks) > 1 and not self.crashes
        self._wake_at(now + slow_after_ms(finish_ms, self.deadline - now) if may_copy else math.inf, now)

    def _on_spared(self, outlook: ReplicaEstimate, refusal: Failure) -> None:
        if self._done:
            self._on_failure(outlook, refusal, now_ms())

    def _wait(self, now: float) -> None:
        if self._served:
            self._problem = self._router.problem(self._served, self.request) or self._problem
        else:
            self._problem = "no coordinator has said where it runs"
        if self.deadline == math.inf:
            self._give_up_at = min(self._give_up_at, now + _PATIENCE_MS)
        if now >= self._give_up_at:
            raise TaskError("lost", f"no replica of model {self.request.model!r} answers: {self._problem}")
        self._router.waiting[self] = None
        self._wake_at(now + _AGAIN_MS, now)

    def _wake_at(self, when: float, now: float) -> None:
        if self._timer:
            self._timer.cancel()
        when = min(when, self.deadline)
        if when < math.inf:  # uvloop rounds to whole ms
            self._timer = self._router.loop.call_later(math.ceil(when - now) / 1000, self._on_timer)

    def _on_timer(self) -> None:
        now = now_ms()
        if not self._tries:
            self._spent.clear()  # a replica that was lost may be back
            self.go()
        elif now >= self.deadline:
            self.end(missed(self.request, self._problem))
        elif len(self._tries) > 1 or self.crashes:
            self._wake_at(math.inf, now)
        else:
            self._on_slow(self._tries[0], now)

    def _on_slow(self, one: Try, now: float) -> None:
        assert self._served
        waited_ms, best = now - one.sent_at, self._best(now)
        # Without a deadline there is no telling a frozen worker from a long run, and no hurry.
        stuck_at = math.inf if self.deadline == math.inf else one.outlook.stuck_at()
        # A request that is this late is expected to take as long again. Under overload no other is quicker.
        if best and (
            now >= stuck_at
            or (best[1] < min(waited_ms, self.deadline - now) and self._served.choice.take_extra())
        ):
            self._send(*best, now)
        else:
            self._wake_at(min(now + max(waited_ms / 2, 1.0), stuck_at if stuck_at > now else math.inf), now)

    def _retry_another(self, now: float) -> None:
        """After the answer, so that the request pays nothing, and its input is known to be harmless."""
        served, router = self._served, self._router
        if served and len(served.outlooks) > 1:
            usable = router.usable(served, self.request, self.size_bytes, now)
            if outlook := served.choice.to_retry(usable, now):
                Try(router, outlook, self, now, is_retry=True)
