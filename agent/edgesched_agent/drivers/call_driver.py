"""What the kinds that take inputs and return outputs share: stopping an attempt, and storing its outputs."""

import asyncio
import logging
from abc import abstractmethod
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgesched._background import BackgroundTasks
from edgesched._errors import STOPPED, Failure, TaskError
from edgesched._protocol.data import Holding, make_ref
from edgesched._protocol.wire import Assign, Finished, Served
from edgesched._spec import limits
from edgesched._spec.dtypes import size_bytes
from edgesched._spec.task import Output, Timings
from edgesched._transport.blob_fetch import HolderAway
from edgesched_agent.child.job import Outcome, Produced
from edgesched_agent.drivers.base import Driver, DriverContext, Workers
from edgesched_agent.node import task_log
from edgesched_agent.staging.staged_job import delete_files

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Call:
    """One attempt."""

    assign: Assign
    cancel: Callable[[], object] | None = None  # stops its present step; None once it is too late
    gathered_ms: float = 0.0  # fetching its inputs
    queue_ms: float = 0.0  # at a replica
    served: Served | None = None
    stopped: bool = False
    lacked_input: bool = False


class CallDriver(Driver):
    def __init__(self, context: DriverContext, workers: Workers, report: Callable[[Finished], None]) -> None:
        super().__init__(context, workers, report)
        self.background = BackgroundTasks()
        self._calls: dict[int, Call] = {}

    @abstractmethod
    def run(self, call: Call) -> None:
        """Sets it going, towards one call of `finish`."""

    def start(self, assign: Assign) -> None:
        call = self._calls[assign.attempt] = Call(assign)
        self.run(call)

    def stop(self, number: int) -> None:
        if call := self._calls.get(number):  # it may have ended with another that was just stopped
            cancel, call.cancel, call.stopped = call.cancel, None, True
            if cancel:
                cancel()

    async def close(self) -> None:
        await self.background.close()

    def start_step(self, call: Call, work: Coroutine[Any, Any, None]) -> None:
        """Runs a step of the attempt in the background. If it does not get to the end, the attempt fails."""

        def on_done(step: asyncio.Task[None]) -> None:
            if step.cancelled():
                self.finish(call, Outcome(failure=STOPPED))
            elif isinstance(error := step.exception(), TaskError):
                call.lacked_input = isinstance(error, HolderAway)
                # A full disk is this node's trouble, not the task's: another node may run it.
                code = "overloaded" if error.code == "too_large" else error.code
                self.finish(call, Outcome(failure=Failure(code, error.message)))
            elif error:
                fields = task_log.fields(call.assign)
                log.error("a task failed inside the agent", exc_info=error, extra=fields)
                self.finish(call, Outcome(failure=Failure("crashed", f"the agent failed: {error!r}")))

        call.cancel = self.background.start(work, on_done).cancel

    def finish(self, call: Call, outcome: Outcome, outputs: tuple[Output, ...] = ()) -> None:
        number, failure = call.assign.attempt, outcome.failure
        del self._calls[number]
        call.cancel = None  # or the two would be a cycle, for the collector to find
        transfer_ms = call.gathered_ms + outcome.transfer_ms
        timings = Timings(call.queue_ms, transfer_ms, outcome.warmup_ms, outcome.run_ms)
        bus_bytes = outcome.to_device_bytes + outcome.from_device_bytes
        bus_ms = outcome.transfer_ms if bus_bytes else 0.0
        served, lacked = call.served, call.lacked_input
        self.report(
            Finished(number, outputs, failure, timings, False, bus_bytes, bus_ms, served, lacked_input=lacked)
        )

    async def store_outputs(self, assign: Assign, outcome: Outcome) -> tuple[Output, ...]:
        """Those that are not inline become blobs."""
        try:
            if any(made.digest is None or made.path for made in outcome.outputs):
                await self.context.store.observe(source.digest for source in assign.sources.values())
            await self.workers.writeback.save_if_costly(outcome)
            return tuple([await self._output(assign, i, made) for i, made in enumerate(outcome.outputs)])
        finally:
            delete_files(outcome)

    async def _output(self, assign: Assign, index: int, made: Produced) -> Output:
        if made.digest is None:
            return Output(made.dtype, made.shape, made.data)
        store, salt = self.context.store, f"output/{assign.service}/{assign.task.id}/{assign.attempt}/{index}"
        holding = Holding(
            ref=make_ref(assign.account, made.digest, made.dtype, made.shape, salt),
            account=assign.account,
            digest=made.digest,
            size_bytes=size_bytes(made.dtype, made.shape),
            dtype=made.dtype,
            shape=made.shape,
            purpose="stored" if made.keep else "result" if assign.task.durable else "output",
            ttl_s=limits.RETENTION_S,
        )
        with store.pinned(made.digest):
            if made.path is not None:
                store.make_room(holding.size_bytes, holding.size_bytes)
                await store.adopt(Path(made.path), made.digest)
            await store.hold(holding)
        return Output(made.dtype, made.shape, ref=holding.ref, kept=made.keep)
