"""Runs what the coordinator assigns: admits it, gathers its inputs, and stores its large outputs."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from edgesched._background import BackgroundTasks
from edgesched._errors import Failure, TaskError, failure_of
from edgesched._protocol.advert import DeviceState, Profile
from edgesched._protocol.data import Holding, make_ref
from edgesched._protocol.wire import Assign, Finished, JoinGang, Message, Served, Warmth
from edgesched._spec import limits
from edgesched._spec.dtypes import size_bytes
from edgesched._spec.task import Output, Timings
from edgesched._transport.link import Link
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.child.job import Job, Outcome, Produced
from edgesched_agent.node import task_log
from edgesched_agent.runner.metering import NodeMeter
from edgesched_agent.staging.device_cache import DeviceCache
from edgesched_agent.staging.prefetch import Prefetcher
from edgesched_agent.staging.staged_job import STOPPED, StagedJob, delete_files
from edgesched_agent.staging.writeback import Writeback
from edgesched_agent.storage.blob_fetcher import BlobFetcher
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.lineage import Order
from edgesched_agent.workers.pool import WorkerPool
from edgesched_agent.workers.run import Run
from edgesched_coordinator.node.attempts import Attempts

if TYPE_CHECKING:
    from edgesched_agent.cluster.node import Node
    from edgesched_agent.drivers.command.driver import CommandDriver

log = logging.getLogger(__name__)

_LAST_SAVES_S = 10.0  # what is still unsaved after this has its recipe


@dataclass(slots=True, eq=False)
class _Attempt:
    assign: Assign
    chore: asyncio.Task[Any] | None = None  # None once it is too late to stop
    run: Run | None = None
    gathered_ms: float = 0.0
    stopped: bool = False
    preempted: bool = False
    served: Served | None = None
    queue_ms: float = 0.0  # at a replica


class Runner:
    def __init__(
        self,
        profile: Profile,
        devices: Sequence[LocalDevice],
        functions: Mapping[str, str],
        store: BlobStore,
        fetcher: BlobFetcher,
        meter: NodeMeter,
        send: Callable[[Message], None],
    ) -> None:
        self.pool = WorkerPool(devices, functions, store.spool, self._report_warmth)
        self.attempts = Attempts(profile)
        self.device_cache = self.pool.tracker = DeviceCache(
            profile.devices, store, self._reserved_bytes, send
        )
        self.prefetcher = Prefetcher(self.pool, store, fetcher, self.device_cache)
        self._unsaved = Writeback(self.pool, store, self.device_cache, self._report_warmth)
        self._store = store
        self._fetcher = fetcher
        self._meter = meter
        self._send = send
        self._active: dict[int, _Attempt] = {}
        self._background = BackgroundTasks()
        self._command_driver: CommandDriver | None = None

    @property
    def node(self) -> "Node":
        """Set by the node, as soon as it has made this."""
        return self._node

    @node.setter
    def node(self, node: "Node") -> None:
        self._node = node
        self.pool.heed(node.records.registry.policy())
        node.records.watchers.append(lambda news: self.pool.heed(node.records.registry.policy()))
        if any(node.settings.state_dir.glob("commands/*")):
            self._commands().sweep()

    @property
    def is_busy(self) -> bool:
        return bool(self._active)

    def set_devices(self, devices: Sequence[LocalDevice]) -> None:
        self.pool.set_devices(devices)
        for part in (self.attempts.reservations, self.device_cache, self._meter):
            part.set_devices([local.device for local in devices])

    def assign(self, assign: Assign) -> None:
        if not self.attempts.admit(assign, time.monotonic()):
            self._send(Finished(assign.attempt, (), None, Timings(), refused=True))
            self._report_warmth()
            return
        attempt = self._active[assign.attempt] = _Attempt(assign)
        self._meter.began(assign)
        task_log.started(assign)
        if assign.task.kind == "model":
            self._chore(attempt, self._run_model(attempt))
        elif assign.launch is not None:
            self._commands().start(assign)
        elif assign.sources or self._touches_device_cache(assign):
            self._chore(attempt, self._run_with_blobs(attempt))
        else:
            job = Job(assign.task, assign.program, {}, assign.kernel)
            attempt.run = self.pool.run(
                job, assign.device, assign.account, lambda outcome: self._ran(attempt, outcome)
            )

    def stop(self, number: int) -> None:
        self.attempts.stop(number)
        if attempt := self._active.get(number):
            if attempt.assign.launch is None:
                self._halt(attempt)
            else:
                self._commands().stop(number)

    def preempt(self, number: int, grace_s: float, *, protected: bool = False) -> None:
        """Unlike after `stop`, its end is still news, to this coordinator or the next."""
        if attempt := self._active.get(number):
            if attempt.assign.launch is None:
                asyncio.get_running_loop().call_later(grace_s, self._end_grace, number)
            else:
                self._commands().preempt(number, grace_s, protected=protected)

    async def serve_muster(self, link: Link, opening: JoinGang) -> None:
        await self._commands().serve_muster(link, opening)

    def disown(self) -> None:
        """The coordinator is gone. Durable tasks run on, for the next one to adopt."""
        self.prefetcher.cancel()
        for number in self.attempts.coordinator_lost():
            self.stop(number)

    async def close(self) -> None:
        await self.prefetcher.close()
        if self._command_driver is not None:
            await self._command_driver.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_SAVES_S):
                await self.device_cache.save_all()
        await self.pool.close()
        await self._background.close()
        await self._unsaved.close()
        await self.device_cache.close()

    def states(self) -> dict[str, DeviceState]:
        states = {}
        for device, memory in self.device_cache.memories.items():
            board = self.pool.boards.get(device)
            states[device] = DeviceState(
                board.image() if board else None,
                board.reprogrammings if board else 0,
                memory.occupancy.total_bytes,
                memory.to_device_bytes,
                memory.from_device_bytes,
            )
        return states

    def _commands(self) -> "CommandDriver":
        """Made when first needed: an agent that runs no command loads none of it."""
        if self._command_driver is None:
            from edgesched_agent.drivers.command.driver import CommandDriver

            self._command_driver = CommandDriver(self.node, self.pool.devices, self._report)
        return self._command_driver

    def _halt(self, attempt: _Attempt) -> None:
        attempt.stopped = True
        if attempt.run:
            attempt.run.stop(STOPPED)
        elif attempt.chore:
            attempt.chore.cancel()
            attempt.chore = None

    def _end_grace(self, number: int) -> None:
        if (attempt := self._active.get(number)) and not attempt.stopped:
            attempt.preempted = True
            self._halt(attempt)

    def _reserved_bytes(self, device: str) -> int:
        assigns = (attempt.assign for attempt in self._active.values())
        return sum(assign.demand.device_memory_bytes for assign in assigns if assign.device == device)

    def _touches_device_cache(self, assign: Assign) -> bool:
        """Whether a task that reads no blob must still leave one on its device, or have room made."""
        return assign.device in self.device_cache.memories and (
            self.device_cache.is_crowded(assign.device)
            or assign.demand.device_memory_bytes > limits.INLINE_BYTES
            or any(arg.keep for arg in assign.task.args)
        )

    def _ran(self, attempt: _Attempt, outcome: Outcome) -> None:
        attempt.run = None
        if memory := self.device_cache.memories.get(attempt.assign.device):
            memory.count(outcome)
        if outcome.no_room and attempt.stopped:  # the stop came after the failure, and so did nothing
            self._finish(attempt, Outcome(failure=STOPPED))
        elif memory and outcome.no_room:
            self._chore(attempt, self._run_with_blobs(attempt, no_room=True))
        elif any(produced.path for produced in outcome.outputs):
            self._chore(attempt, self._store_and_finish(attempt, outcome))
            attempt.chore = None
        else:
            outputs = tuple([Output(made.dtype, made.shape, made.data) for made in outcome.outputs])
            self._finish(attempt, outcome, outputs)

    async def _run_with_blobs(self, attempt: _Attempt, *, no_room: bool = False) -> None:
        assign, began = attempt.assign, time.perf_counter()
        blobs = {ref: source.digest for ref, source in assign.sources.items()}
        order = Order(assign.account, assign.device, assign.task, assign.program, assign.kernel, blobs)
        visit = StagedJob(order, self.pool, self._store, self.device_cache)
        with self._store.pinned(*blobs.values()):
            for ref, source in assign.sources.items():
                if not self._store.is_unsaved(source.digest):
                    await self._fetcher.gather(ref, source)
            gathered_ms = (time.perf_counter() - began) * 1000
            async with self._unsaved.promised(order) as names:
                outcome = await (visit.run_plainly(math.inf) if no_room else visit.run(names))
                attempt.gathered_ms, attempt.chore = gathered_ms + visit.moving_ms, None
                outputs = await self._store_outputs(assign, outcome)
        self._finish(attempt, outcome, outputs)
        if assign.device in self.device_cache.memories and self.device_cache.is_crowded(assign.device):
            self._background.start(self.device_cache.make_room(assign.device))

    async def _run_model(self, attempt: _Attempt) -> None:
        from edgesched_agent.drivers.model.driver import ask_replica, outcome_of

        assign, began = attempt.assign, time.monotonic()
        due = None if assign.budget_ms is None else began + assign.budget_ms / 1000
        with self._store.pinned(*(source.digest for source in assign.sources.values())):
            paths = {ref: await self._fetcher.gather(ref, source) for ref, source in assign.sources.items()}
            attempt.gathered_ms = (time.monotonic() - began) * 1000
            try:
                answer = await ask_replica(assign, paths, self.node, due)
            except TaskError as error:
                return self._finish(attempt, Outcome(failure=failure_of(error)))
        attempt.chore, attempt.queue_ms = None, answer.queue_ms
        attempt.served = Served(answer.node, answer.device, answer.version)
        outcome = await outcome_of(answer, self._store.spool)
        outputs = tuple(
            replace(out, name=made.name, tensor=None if out.dtype == made.dtype else (made.dtype, made.shape))
            for out, made in zip(await self._store_outputs(assign, outcome), answer.outputs, strict=True)
        )
        return self._finish(attempt, outcome, outputs)

    async def _store_and_finish(self, attempt: _Attempt, outcome: Outcome) -> None:
        self._finish(attempt, outcome, await self._store_outputs(attempt.assign, outcome))

    async def _store_outputs(self, assign: Assign, outcome: Outcome) -> tuple[Output, ...]:
        try:
            await self._unsaved.save_if_costly(outcome)
            return tuple([await self._output(assign, i, made) for i, made in enumerate(outcome.outputs)])
        finally:
            delete_files(outcome)

    async def _output(self, assign: Assign, index: int, made: Produced) -> Output:
        if made.digest is None:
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
            ttl_s=limits.RETENTION_S,
        )
        with self._store.pinned(made.digest):
            if made.path is not None:
                await self._store.adopt(Path(made.path), made.digest)
            await self._store.hold(holding)
        return Output(made.dtype, made.shape, ref=holding.ref, kept=made.keep)

    def _finish(self, attempt: _Attempt, outcome: Outcome, outputs: tuple[Output, ...] = ()) -> None:
        number, failure = attempt.assign.attempt, outcome.failure
        transfer_ms = attempt.gathered_ms + outcome.transfer_ms
        timings = Timings(attempt.queue_ms, transfer_ms, outcome.warmup_ms, outcome.run_ms)
        bus_bytes = outcome.to_device_bytes + outcome.from_device_bytes
        bus_ms = outcome.transfer_ms if bus_bytes else 0.0
        preempted = attempt.preempted and failure == STOPPED  # or it ended by itself, at the last moment
        self._report(
            Finished(number, outputs, failure, timings, False, bus_bytes, bus_ms, attempt.served, preempted)
        )
        # The coordinator took the program to be warm from the moment that it assigned the task.
        if outcome.failure or outcome.warmup_ms:
            self._report_warmth()

    def _report(self, finished: Finished) -> None:
        assign = self._active.pop(finished.attempt).assign
        self._meter.ended(assign)
        if self.attempts.finish(finished, time.monotonic()):
            self._send(finished)
        task_log.ended(assign, finished)

    def _report_warmth(self) -> None:
        self._send(Warmth(tuple(self.pool.warm())))

    def _chore(self, attempt: _Attempt, work: Coroutine[Any, Any, None]) -> None:
        """Runs a step of the attempt in the background. If it does not get to the end, the attempt fails."""

        def on_done(chore: asyncio.Task[None]) -> None:
            if chore.cancelled():
                self._finish(attempt, Outcome(failure=STOPPED))
            elif isinstance(error := chore.exception(), TaskError):
                # A full disk is this node's trouble, not the task's: another node may run it.
                code = "overloaded" if error.code == "too_large" else error.code
                self._finish(attempt, Outcome(failure=Failure(code, error.message)))
            elif error:
                log.error(
                    "a task failed inside the agent", exc_info=error, extra=task_log.fields(attempt.assign)
                )
                self._finish(attempt, Outcome(failure=Failure("crashed", f"the agent failed: {error!r}")))

        attempt.chore = self._background.start(work, on_done)
