"""Runs what the coordinator assigns: admits it, gathers its inputs, and stores its large outputs."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgesched import _limits
from edgesched._advert import DeviceState, Profile
from edgesched._chores import Chores
from edgesched._data import Holding, make_ref
from edgesched._dtypes import size_bytes
from edgesched._errors import Failure, TaskError
from edgesched._task import Output, Timings
from edgesched._wire import Assign, Finished, Message, Warmth
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.data.gather import Gatherer
from edgesched_agent.data.store import Store
from edgesched_agent.workers.job import Job, Outcome, Produced
from edgesched_agent.workers.pool import WorkerPool
from edgesched_agent.workers.run import Run
from edgesched_coordinator.attempts import Attempts

log = logging.getLogger(__name__)

_STOPPED = Failure("cancelled", "the attempt was stopped")


@dataclass(slots=True, eq=False)
class _Attempt:
    assign: Assign
    chore: asyncio.Task[Any] | None = None
    run: Run | None = None
    gathered_ms: float = 0.0


class Runner:
    def __init__(
        self,
        profile: Profile,
        devices: Sequence[LocalDevice],
        functions: Mapping[str, str],
        store: Store,
        gatherer: Gatherer,
        send: Callable[[Message], None],
    ) -> None:
        self.pool = WorkerPool(devices, functions, store.spool, self._report_warmth)
        self.attempts = Attempts(profile)
        self._store = store
        self._gatherer = gatherer
        self._send = send
        self._active: dict[int, _Attempt] = {}
        self._chores = Chores()

    def assign(self, assign: Assign) -> None:
        if not self.attempts.admit(assign, time.monotonic()):
            self._send(Finished(assign.attempt, (), None, Timings(), refused=True))
            self._report_warmth()
            return
        attempt = self._active[assign.attempt] = _Attempt(assign)
        if assign.sources:
            self._chore(attempt, self._run_with_blobs(attempt))
        else:
            self._run(attempt, {}, lambda outcome: self._ran(attempt, outcome))

    def stop(self, number: int) -> None:
        self.attempts.stop(number)
        if attempt := self._active.get(number):
            if attempt.run:
                attempt.run.stop(_STOPPED)
            elif attempt.chore:
                attempt.chore.cancel()

    def disown(self) -> None:
        """The coordinator is gone. Durable tasks run on, for the next one to adopt."""
        for number in self.attempts.coordinator_lost():
            self.stop(number)

    async def close(self) -> None:
        await self.pool.close()
        await self._chores.close()

    def states(self) -> dict[str, DeviceState]:
        return {
            id: DeviceState(board.image(), board.reprogrammings) for id, board in self.pool.boards.items()
        }

    def _run(self, attempt: _Attempt, paths: dict[str, str], done: Callable[[Outcome], None]) -> None:
        assign = attempt.assign
        attempt.run = self.pool.run(
            Job(assign.task, assign.program, paths, assign.kernel), assign.device, assign.account, done
        )

    async def _run_with_blobs(self, attempt: _Attempt) -> None:
        sources = attempt.assign.sources
        began = time.perf_counter()
        with self._store.pinned(*(source.digest for source in sources.values())):
            paths = {ref: str(await self._gatherer.gather(ref, source)) for ref, source in sources.items()}
            attempt.gathered_ms = (time.perf_counter() - began) * 1000
            ended: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
            self._run(attempt, paths, ended.set_result)
            outcome = await asyncio.shield(ended)
        self._ran(attempt, outcome)

    def _ran(self, attempt: _Attempt, outcome: Outcome) -> None:
        if any(produced.path for produced in outcome.outputs):
            self._chore(attempt, self._store_outputs(attempt, outcome))
        else:
            outputs = tuple([Output(made.dtype, made.shape, made.data) for made in outcome.outputs])
            self._finish(attempt, outcome, outputs)

    async def _store_outputs(self, attempt: _Attempt, outcome: Outcome) -> None:
        try:
            outputs = [await self._output(attempt.assign, i, made) for i, made in enumerate(outcome.outputs)]
        finally:
            for made in outcome.outputs:
                if made.path:
                    Path(made.path).unlink(missing_ok=True)
        self._finish(attempt, outcome, tuple(outputs))

    async def _output(self, assign: Assign, index: int, made: Produced) -> Output:
        if made.path is None or made.digest is None:
            return Output(made.dtype, made.shape, made.data)
        salt = f"output/{assign.service}/{assign.task.id}/{index}"
        holding = Holding(
            ref=make_ref(assign.account, made.digest, made.dtype, made.shape, salt),
            account=assign.account,
            digest=made.digest,
            size_bytes=size_bytes(made.dtype, made.shape),
            dtype=made.dtype,
            shape=made.shape,
            purpose="stored" if made.keep else "result" if assign.task.durable else "output",
            ttl_s=_limits.RETENTION_S,
        )
        with self._store.pinned(made.digest):
            await self._store.adopt(Path(made.path), made.digest)
            await self._store.hold(holding)
        return Output(made.dtype, made.shape, ref=holding.ref, kept=made.keep)

    def _finish(self, attempt: _Attempt, outcome: Outcome, outputs: tuple[Output, ...] = ()) -> None:
        number = attempt.assign.attempt
        del self._active[number]
        timings = Timings(0.0, attempt.gathered_ms + outcome.transfer_ms, outcome.warmup_ms, outcome.run_ms)
        finished = Finished(number, outputs, outcome.failure, timings)
        if self.attempts.finish(finished, time.monotonic()):
            self._send(finished)
        # The coordinator took the program to be warm from the moment that it assigned the task.
        if outcome.failure or outcome.warmup_ms:
            self._report_warmth()

    def _report_warmth(self) -> None:
        self._send(Warmth(tuple(self.pool.warm())))

    def _chore(self, attempt: _Attempt, work: Coroutine[Any, Any, None]) -> None:
        """Runs a step of the attempt in the background. If it does not get to the end, the attempt fails."""

        def on_done(chore: asyncio.Task[None]) -> None:
            if chore.cancelled():
                self._finish(attempt, Outcome(failure=_STOPPED))
            elif isinstance(error := chore.exception(), TaskError):
                # A full disk is this node's trouble, not the task's: another node may run it.
                code = "overloaded" if error.code == "too_large" else error.code
                self._finish(attempt, Outcome(failure=Failure(code, error.message)))
            elif error:
                log.error("task %s failed inside the agent", attempt.assign.task.id, exc_info=error)
                self._finish(attempt, Outcome(failure=Failure("crashed", f"the agent failed: {error!r}")))

        attempt.chore = self._chores.start(work, on_done)
