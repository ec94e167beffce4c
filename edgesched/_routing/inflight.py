"""One request, from its first try to its one outcome."""

import asyncio
import itertools
import math
from collections.abc import Callable

from edgesched._errors import Failure, TaskError, error_of
from edgesched._protocol.wire import Infer, Inferred
from edgesched._routing.choice import ReplicaEstimate, budget_ms, slow_after_ms
from edgesched._routing.request import Answer, Request, missed, now_ms, payload_bytes
from edgesched._routing.routes import ModelInUse, RouteTable

Done = Callable[[Answer | TaskError], None]

_TIMEOUT_MS = 10_000.0  # without a deadline, for a usable route
_AGAIN_MS = 50.0
_CRASHES = 2  # the request itself may be what kills them
_next_number = itertools.count().__next__


class Try:
    """A request at one replica. With no `inflight`, its answer only tells how fast the replica is."""

    __slots__ = (
        "budget_ms",
        "connection",
        "estimate",
        "inflight",
        "is_out",
        "is_retry",
        "number",
        "sent_at",
        "size_bytes",
    )

    def __init__(
        self,
        routes: RouteTable,
        estimate: ReplicaEstimate,
        inflight: "InFlightRequest",
        now: float,
        is_retry: bool,
    ) -> None:
        request = inflight.request
        self.inflight = None if is_retry else inflight
        self.is_retry = is_retry
        self.estimate = estimate
        self.connection = routes.connections[estimate.route.node]
        self.number = _next_number()
        self.size_bytes = inflight.size_bytes
        self.sent_at = now
        self.budget_ms = None
        if request.deadline_ms is not None and not is_retry:
            self.budget_ms = budget_ms(inflight.deadline - now, estimate.trip_ms(self.size_bytes))
        what = (
            request.inputs,
            request.raw,
            request.outputs,
            request.service,
            request.account,
            inflight.crashes > 0,
        )
        self.connection.send(Infer(self.number, estimate.route.replica, self.budget_ms, *what), self)
        self.is_out = True
        estimate.sent(now)

    def withdraw(self, now: float) -> None:
        self.inflight, self.is_out = None, False
        self.connection.withdraw(self.number)
        self.estimate.left()
        self.estimate.outlasted(now - self.sent_at)

    def on_answer(self, answer: Inferred) -> None:
        now, estimate, failure = now_ms(), self.estimate, answer.failure
        if self.is_out:
            self.is_out = False
            estimate.left()
        if failure is None:
            estimate.answer_bytes = payload_bytes(answer.outputs, answer.raw)
            trip_ms = now - self.sent_at - answer.queue_ms - answer.run_ms
            estimate.path.note(trip_ms, self.size_bytes + estimate.answer_bytes)
            estimate.ran(answer.run_ms, answer.backlog_ms, now, afresh=self.is_retry)
        elif failure.code == "deadline_missed":
            estimate.refused(self.budget_ms or 0.0, answer.backlog_ms, now)
            if answer.short_ms and (inflight := self.inflight):
                estimate.was_full(inflight.kind, inflight.deadline, answer.short_ms, failure, now)
            if not answer.run_ms and now - self.sent_at < estimate.trip_ms(self.size_bytes):
                estimate.path.note(
                    now - self.sent_at, self.size_bytes
                )  # or one stall would starve all budgets
        elif failure.code in ("lost", "crashed", "overloaded"):
            estimate.failed(now)
        if self.inflight:
            self.inflight.on_answer(self, answer, now)

    def on_silence(self) -> None:
        if self.inflight:
            self.inflight.on_silence()


class InFlightRequest:
    """Tries the best replica, and another if that one fails or is slow. The first answer wins."""

    def __init__(
        self,
        routes: RouteTable,
        request: Request,
        done: Done,
        on_end: Callable[["InFlightRequest"], None],
        since: float,
    ) -> None:
        """`on_end` is called even if it is cancelled."""
        self.request = request
        self.size_bytes = size_bytes = payload_bytes(request.inputs, request.raw)
        self.deadline = math.inf if request.deadline_ms is None else since + request.deadline_ms
        self.kind = (request.service, request.outputs, size_bytes)  # such requests take about as long
        self.crashes = 0
        self._routes = routes
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._done: Done | None = done
        self._in_use: ModelInUse | None = None
        self._tries: list[Try] = []  # that are out
        self._failed_at: dict[ReplicaEstimate, Failure] = {}  # replicas that have failed it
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
            in_use, self._in_use = self._in_use, self._routes.find(self.request)
            if self._in_use and not in_use:
                self._in_use.choice.count_request()
            if best := self._best(now):
                self._send(*best, now)
            else:
                self._wait(now)
        except TaskError as error:
            if at_once:
                self.end(error)
            else:
                self._loop.call_soon(self.end, error)

    def cancel(self) -> None:
        if self._done:
            self._done = None
            if self._timer:
                self._timer.cancel()
            for one in self._tries:
                one.withdraw(now_ms())
            self._tries.clear()
            self._routes.waiting.pop(self.go, None)
            self._on_end(self)

    def end(self, outcome: Answer | TaskError) -> None:
        if done := self._done:
            self.cancel()
            done(outcome)

    def on_answer(self, one: Try, answer: Inferred, now: float) -> None:
        self._tries.remove(one)
        route, failure = one.estimate.route, answer.failure
        if failure:
            self._on_failure(one.estimate, failure, now)
        elif now > self.deadline:
            self.end(missed(self.request))
        else:
            where = (answer.version, route.node, route.device)
            self.end(Answer(answer.outputs, answer.raw, *where, answer.queue_ms, answer.run_ms))
            self._retry_another(now)

    def on_silence(self) -> None:
        now = now_ms()
        if now < self.deadline and all(one.connection.is_quiet for one in self._tries):
            best = self._best(now)
            if best and not self._routes.connections[best[0].route.node].is_quiet:
                self._send(*best, now)

    def _on_failure(self, estimate: ReplicaEstimate, failure: Failure, now: float) -> None:
        self._failed_at[estimate] = failure
        self._problem = f"on {estimate.route.node}, {failure.message}"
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
        if not (in_use := self._in_use):
            return None
        estimates = self._routes.usable(in_use, self.request, self.size_bytes, now)
        if self._failed_at or self._tries:
            taken = {*self._failed_at, *(one.estimate for one in self._tries)}
            estimates = [estimate for estimate in estimates if estimate not in taken]
        connections = self._routes.connections
        heard = [estimate for estimate in estimates if not connections[estimate.route.node].is_quiet]
        return in_use.choice.best(heard or estimates, self.size_bytes, now)

    def _send(self, estimate: ReplicaEstimate, finish_ms: float, now: float) -> None:
        assert self._in_use
        route, refusal = estimate.route, estimate.refusal(self.kind, self.deadline, now)
        if refusal and not self._tries and self._routes.connections[route.node].is_remote:
            self._routes.waiting.pop(self.go, None)
            if self._timer:
                self._timer.cancel()
            self._loop.call_soon(self._on_known_refusal, estimate, refusal)
            return
        try:
            self._tries.append(Try(self._routes, estimate, self, now, is_retry=False))
        except TaskError as error:
            self._loop.call_soon(self.end, error)
            return
        self._routes.waiting.pop(self.go, None)
        may_copy = len(self._tries) == 1 and len(self._in_use.estimates) > 1 and not self.crashes
        self._wake_at(now + slow_after_ms(finish_ms, self.deadline - now) if may_copy else math.inf, now)

    def _on_known_refusal(self, estimate: ReplicaEstimate, refusal: Failure) -> None:
        if self._done:
            self._on_failure(estimate, refusal, now_ms())

    def _wait(self, now: float) -> None:
        if self._in_use:
            self._problem = self._routes.problem(self._in_use, self.request) or self._problem
        else:
            self._problem = "no coordinator has said where it runs"
        if self.deadline == math.inf:
            self._give_up_at = min(self._give_up_at, now + _TIMEOUT_MS)
        if now >= self._give_up_at:
            raise TaskError("lost", f"no replica of model {self.request.model!r} answers: {self._problem}")
        self._routes.waiting[self.go] = None
        self._wake_at(now + _AGAIN_MS, now)

    def _wake_at(self, when: float, now: float) -> None:
        if self._timer:
            self._timer.cancel()
        when = min(when, self.deadline)
        if when < math.inf:  # uvloop rounds to whole ms
            self._timer = self._loop.call_later(math.ceil(when - now) / 1000, self._on_timer)

    def _on_timer(self) -> None:
        now = now_ms()
        if not self._tries:
            self._failed_at.clear()  # a replica that was lost may be back
            self.go()
        elif now >= self.deadline:
            self.end(missed(self.request, self._problem))
        elif len(self._tries) > 1 or self.crashes:
            self._wake_at(math.inf, now)
        else:
            self._on_slow(self._tries[0], now)

    def _on_slow(self, one: Try, now: float) -> None:
        assert self._in_use
        waited_ms, best = now - one.sent_at, self._best(now)
        # Without a deadline there is no telling a frozen worker from a long run, and no hurry.
        stuck_at = math.inf if self.deadline == math.inf else one.estimate.stuck_at()
        # A request that is this late is expected to take as long again. Under overload no other is quicker.
        if best and (
            now >= stuck_at
            or (best[1] < min(waited_ms, self.deadline - now) and self._in_use.choice.take_extra())
        ):
            self._send(*best, now)
        else:
            self._wake_at(min(now + max(waited_ms / 2, 1.0), stuck_at if stuck_at > now else math.inf), now)

    def _retry_another(self, now: float) -> None:
        """After the answer, so that the request pays nothing, and its input is known to be harmless."""
        in_use, routes = self._in_use, self._routes
        if in_use and len(in_use.estimates) > 1:
            usable = routes.usable(in_use, self.request, self.size_bytes, now)
            if estimate := in_use.choice.to_retry(usable, now):
                Try(routes, estimate, self, now, is_retry=True)
