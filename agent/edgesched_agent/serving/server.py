"""Feeds a replica's worker from its queue, and answers the callers."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic

from edgesched._errors import Failure
from edgesched._protocol.wire import Infer, Inferred
from edgesched._spec import limits
from edgesched._spec.models import Version
from edgesched_agent.process.timer import Timer
from edgesched_agent.serving.batching import Turn, next_turn
from edgesched_agent.serving.messages import Done, Loaded, Ran, Run, Work
from edgesched_agent.serving.meter import Meter
from edgesched_agent.serving.queue import Queue, Refusal
from edgesched_agent.serving.request import QueuedRequest
from edgesched_agent.serving.run_times import RunTimes
from edgesched_agent.serving.worker import BUILD_S, STOPPED, ReplicaWorker

log = logging.getLogger(__name__)

RUN_S = limits.DEFAULT_TIMEOUT_S
# While others wait, a run is ended once it is this far past its deadline, and this many times its usual time.
HUNG_S, _HUNG_TIMES = 2.0, 20
_HUNG_IF_NEW_S = 30.0  # for a shape that has never run
_WATCH_S = 0.25
# These compile within a run, for minutes, when a shape is new to them, even one inside the graph.
_COMPILERS = ("TensorRT", "MIGraphX")


class Server:
    def __init__(
        self,
        version: Version,
        is_on_cpu: bool,
        on_traffic: Callable[[], None],
        on_busy: Callable[[bool], None],
        on_served: Callable[[Infer, float], None],
    ) -> None:
        """`on_served` is given a request, and the seconds that it held the worker."""
        self.meter: Meter | None = None  # None until there is something to report
        self.largest_batch = 1
        self.unbatchable: str | None = None  # why it stopped joining requests
        self.run_ms: float | None = None
        self.has_answered = False  # with its present worker
        self.active_at = 0.0
        self.version = version.number
        self._may_join = version.batch
        self._is_on_cpu = is_on_cpu
        self._may_compile = False
        self._on_traffic = on_traffic
        self._on_busy = on_busy
        self._on_served = on_served
        self._queue = Queue()
        self._run_times = RunTimes()
        self._worker: ReplicaWorker | None = None
        self._running: tuple[ReplicaWorker, Turn, float] | None = None
        self._measure_at = 0.0
        self._is_measuring = False
        self._alarm = Timer(self._watch)
        self._call_soon = asyncio.get_running_loop().call_soon

    @property
    def is_idle(self) -> bool:
        return self._queue.is_idle

    def attach(self, worker: ReplicaWorker, loaded: Loaded) -> None:
        """It takes over from the next turn on. The one before is stopped once it runs nothing."""
        if self._worker and not (self._running and self._running[0] is self._worker):
            self._worker.kill(STOPPED)
        self._worker, self.has_answered = worker, False
        self._may_compile = loaded.provider in _COMPILERS
        worker.on_ran = partial(self._on_ran, worker)
        if self.run_ms is None and loaded.run_ms is not None:
            self.run_ms, self._run_times.warm_up_s = loaded.run_ms, loaded.run_ms / 1000

    def detach(self, worker: ReplicaWorker, why: Failure) -> None:
        """The worker has ended. What it ran fails, and if none takes over, the rest may go elsewhere."""
        now, refusals = monotonic(), []
        if self._running and self._running[0] is worker:
            turn, failure = self._running[1], why
            if turn.is_bundle and why.code == "timeout":  # only one of them hung: each is sent again, alone
                failure = Failure("crashed", why.message)
            refusals = [(queued, failure) for queued in turn.requests]
            for queued, _ in refusals:
                self._on_served(queued.request, (now - self._running[2]) / len(refusals))
            self._running, self._is_measuring = None, False
            self._queue.finish()
        if worker is self._worker:
            self._worker = None
            lost = Failure("lost", f"the replica stopped before this request's turn: {why.message}")
            refusals += [(queued, lost) for queued in self._queue.clear()]
        if self._running is None:
            self._alarm.cancel()
            self._advance(now)
        self._refuse(refusals)

    def submit(
        self, request: Infer, caller: str | None, done: Callable[[Inferred], None]
    ) -> Callable[[], None]:
        now = self.active_at = monotonic()
        queued = QueuedRequest(request, caller, done, self._run_times, now)
        if refusals := self._queue.add(queued, now):
            self._call_soon(self._refuse, refusals)
        if self._running is None and self._queue:
            self._advance(now)
        elif self._running is None:
            self._measure_again(queued, now)
        return partial(self._withdraw, queued)

    def started_meter(self) -> Meter:
        if self.meter is None:
            self.meter = Meter()
            self._on_traffic()
        return self.meter

    def _withdraw(self, queued: QueuedRequest) -> None:
        if queued.is_queued:
            self._queue.remove(queued)
            queued.done = None
            if (now := monotonic()) >= queued.deadline:
                self.started_meter().count(queued, Failure("deadline_missed", "its caller gave up"), now)

    def _measure_again(self, refused: QueuedRequest, now: float) -> None:
        """Now and then, an idle replica runs a request that it has refused, only to time it."""
        budget_s = refused.deadline - now
        if budget_s > 0 and now >= self._measure_at and refused.timing.is_in_doubt(budget_s, now):
            self._is_measuring = True
            queued = QueuedRequest(refused.request, None, None, self._run_times, now)
            self._start(Turn((queued,), queued.cost_s), now)

    def _advance(self, now: float) -> None:
        first, dropped = self._queue.take(now)
        if dropped:
            self._call_soon(self._refuse, dropped)
        if first is None:
            self._on_busy(False)
        else:
            self._start(next_turn(first, self._queue, now, self._may_join), now)

    def _start(self, turn: Turn, now: float) -> None:
        assert self._worker is not None
        self._running = (self._worker, turn, now)
        self._queue.start(turn.cost_s, now)
        works = [Work(one.request.inputs, one.request.raw, one.request.outputs) for one in turn.requests]
        self._worker.run(Run(tuple(works), turn.is_batch))
        self._alarm.set(HUNG_S)
        self._on_busy(True)

    def _on_ran(self, worker: ReplicaWorker, ran: Ran) -> None:
        running = self._running
        if running is None or running[0] is not worker or len(ran.results) != len(running[1].requests):
            worker.kill(Failure("crashed", "the worker sent an answer that nobody asked for"))
            return
        _, turn, started = running
        now = self.active_at = monotonic()
        self._running, self.has_answered = None, True
        self._queue.finish()
        self._learn(turn, ran, now - started, now)
        self._advance(now)  # first, so that the worker need not wait for the callers
        busy_s = (now - started) / len(turn.requests)
        # Of a bundle, each spends the others' time waiting.
        run_ms = ran.run_ms if turn.is_batch else ran.run_ms / len(turn.requests)
        started += (ran.run_ms - run_ms) / 1000
        for queued, result in zip(turn.requests, ran.results, strict=True):
            self._answer(queued, result, started, run_ms, now)
            self._on_served(queued.request, busy_s)
        if worker is not self._worker:
            worker.kill(STOPPED)

    def _learn(self, turn: Turn, ran: Ran, held_s: float, now: float) -> None:
        was_measuring, self._is_measuring = self._is_measuring, False
        if was_measuring:
            self._measure_at = now + 4 * held_s
        if ran.unbatchable:
            self.unbatchable, self._may_join = ran.unbatchable, False
        if ran.was_joined:
            self.largest_batch = max(self.largest_batch, len(turn.requests))
        if not turn.is_batch and not any(result.failure for result in ran.results):
            timing, held_s = turn.requests[0].timing, held_s / len(turn.requests)
            has_run, timing.has_run = timing.has_run, True
            if not (has_run or self._is_on_cpu):
                return  # a GPU compiles or tunes for a new shape, which says nothing of later runs
            timing.add(held_s, now, afresh=was_measuring and held_s < timing.usual_s / 1.5)
            usual_ms = timing.usual_s * 1000
            self.run_ms = usual_ms if self.run_ms is None else self.run_ms + (usual_ms - self.run_ms) / 8

    def _refuse(self, refusals: Iterable[Refusal]) -> None:
        now = monotonic()
        for queued, failure in refusals:
            self._answer(queued, Done(failure=failure), now, 0.0, now)

    def _answer(self, queued: QueuedRequest, result: Done, started: float, run_ms: float, now: float) -> None:
        done, queued.done = queued.done, None
        if done is None:
            return
        self.started_meter().count(queued, result.failure, now)
        answer = Inferred(
            queued.request.number,
            self.version,
            result.outputs,
            result.raw,
            result.failure,
            (started - queued.arrived) * 1000,
            run_ms,
            self._queue.backlog_s(now) * 1000,
            queued.short_s * 1000,
        )
        try:
            done(answer)
        except Exception:  # the others of its batch are still owed theirs
            log.exception("failed to pass on a model's answer")

    def _watch(self) -> None:
        if self._running is None:
            return
        (worker, turn, started), now = self._running, monotonic()
        is_known = not turn.is_batch and all(queued.timing.is_measured for queued in turn.requests)
        hung_at = max(
            started + max(_HUNG_TIMES * turn.cost_s, 0.0 if is_known else _HUNG_IF_NEW_S),
            (min if turn.is_bundle else max)(queued.deadline for queued in turn.requests) + HUNG_S,
        )
        others_wait = turn.is_bundle or bool(self._queue) or self.active_at > started  # or came, and gave up
        if worker.ended.done():
            return
        stop_at = min(started + RUN_S, hung_at if others_wait else math.inf)
        if now < (started + BUILD_S if self._may_compile else stop_at) or worker.has_unread_answer:
            self._alarm.set(_WATCH_S)
            return
        usual = f", where {turn.cost_s * 1000:.1f} ms is usual" if is_known else ""
        worker.kill(Failure("timeout", f"the model was stopped after {now - started:.1f} s{usual}"))
