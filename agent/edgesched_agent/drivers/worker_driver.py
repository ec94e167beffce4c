"""The driver of any kind that runs in warm worker processes."""

import math
import time
from functools import partial

from edgesched._errors import STOPPED
from edgesched._protocol.wire import Assign
from edgesched._spec import limits
from edgesched._spec.task import Output
from edgesched_agent.child.job import Job, Outcome
from edgesched_agent.drivers.call_driver import Call, CallDriver
from edgesched_agent.staging.staged_job import StagedJob
from edgesched_agent.storage.lineage import Order
from edgesched_agent.workers.runtime import Runtime
from edgesched_coordinator.tasks.permissions import is_confined


class WorkerDriver(CallDriver, Runtime):
    """A subclass need only name its `executor`. A task with small data takes no asyncio task here."""

    def run(self, call: Call) -> None:
        assign = call.assign
        if assign.sources or self._touches_device_cache(assign):
            self.start_step(call, self._run_staged(call))
        else:
            job = Job(assign.task, assign.program, {}, assign.kernel)
            done, confined = partial(self._ran, call), is_confined(assign.service, assign.task)
            run = self.workers.pool.run(job, assign.device, assign.account, done, is_confined=confined)
            call.cancel = run.stop

    def _touches_device_cache(self, assign: Assign) -> bool:
        """Whether a task that reads no blob must still leave one on its device, or have room made."""
        cache = self.workers.device_cache
        return assign.device in cache.memories and (
            cache.is_crowded(assign.device)
            or assign.demand.device_memory_bytes > limits.INLINE_BYTES
            or any(arg.keep for arg in assign.task.args)
        )

    def _ran(self, call: Call, outcome: Outcome) -> None:
        if memory := self.workers.device_cache.memories.get(call.assign.device):
            memory.count(outcome)
        if outcome.no_room and call.stopped:  # the stop came after the failure, and so did nothing
            self.finish(call, Outcome(failure=STOPPED))
        elif memory and outcome.no_room:
            self.start_step(call, self._run_staged(call, no_room=True))
        elif any(produced.path for produced in outcome.outputs):
            self.start_step(call, self._store_and_finish(call, outcome))
            call.cancel = None
        else:
            outputs = tuple([Output(made.dtype, made.shape, made.data) for made in outcome.outputs])
            self.finish(call, outcome, outputs)

    async def _run_staged(self, call: Call, *, no_room: bool = False) -> None:
        assign, began, store = call.assign, time.perf_counter(), self.context.store
        pool, cache, writeback = self.workers
        blobs = {ref: source.digest for ref, source in assign.sources.items()}
        confined = is_confined(assign.service, assign.task)
        order = Order(
            assign.account, assign.device, assign.task, assign.program, assign.kernel, blobs, confined
        )
        staged = StagedJob(order, pool, store, cache)
        for ref, source in assign.sources.items():
            if not store.is_unsaved(source.digest):
                await self.context.fetcher.gather(ref, source)
        gathered_ms = (time.perf_counter() - began) * 1000
        async with writeback.promised(order) as names:
            outcome = await (staged.run_plainly(math.inf) if no_room else staged.run(names))
            call.gathered_ms, call.cancel = gathered_ms + staged.moving_ms, None
            outputs = await self.store_outputs(assign, outcome)
        self.finish(call, outcome, outputs)
        if assign.device in cache.memories and cache.is_crowded(assign.device):
            self.background.start(cache.make_room(assign.device))

    async def _store_and_finish(self, call: Call, outcome: Outcome) -> None:
        self.finish(call, outcome, await self.store_outputs(call.assign, outcome))
