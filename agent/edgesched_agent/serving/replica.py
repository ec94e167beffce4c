"""The life of one replica on this node: loaded, started again when it dies, and retired."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from time import monotonic
from typing import Any, Protocol

from msgspec.structs import replace

from edgesched._background import BackgroundTasks
from edgesched._errors import Failure, TaskError, failure_of
from edgesched._protocol.wire import Hold, Host, Infer
from edgesched._spec.models import Replica
from edgesched._text import quoted
from edgesched_agent.serving.messages import Load, Loaded
from edgesched_agent.serving.server import Server
from edgesched_agent.serving.worker import ReplicaWorker

log = logging.getLogger(__name__)

DEATHS = 3  # in a row, with no answer between them
IDLE_S, STRAGGLERS_S = 2.0, 30.0  # once retired
RETHREAD_S = 30.0  # for which another number of threads must have been right
_FORGIVEN_S = 600.0  # a worker that lived this long did not die of its model
_POLL_S = 0.1
_STOPPED = Failure("lost", "the replica has stopped")


class Owner(Protocol):
    on_served: Callable[[Infer, str, int, float], None]  # a request, the device, threads, and seconds
    make_room: Callable[[str], Coroutine[Any, Any, None]]  # on a device, by evicting cached blobs

    def on_change(self) -> None: ...
    def on_traffic(self) -> None: ...
    def threads_for(self, hosted: "HostedReplica") -> int: ...
    def load_for(self, hosted: "HostedReplica", folder: Path) -> Load: ...
    def environment_for(self, hosted: "HostedReplica") -> dict[str, str]: ...


class HostedReplica:
    def __init__(self, host: Host, is_on_cpu: bool, owner: Owner, on_busy: Callable[[bool], None]) -> None:
        self.host = host
        self.is_on_cpu = is_on_cpu
        self.server = Server(host.version, is_on_cpu, owner.on_traffic, on_busy, self._on_served)
        self.retired_at = math.inf
        self.hold: Hold | None = None  # from its admission until its worker has ended for good
        self._replica = Replica(
            id=host.replica, model=host.model, token=host.version.token, device=host.device, state="loading"
        )
        self._owner = owner
        self._worker: ReplicaWorker | None = None
        self._warm_up = True
        self._faulty: set[str] = set()  # providers that crashed or hung where the CPU did not

    @property
    def state(self) -> str:
        return self._replica.state

    @property
    def is_retired(self) -> bool:
        return self.retired_at < math.inf

    @property
    def takes_requests(self) -> bool:
        return (
            self._worker is not None
            and not self._worker.ended.done()
            and monotonic() - self.retired_at < STRAGGLERS_S
        )

    def report(self) -> Replica:
        server = self.server
        return replace(
            self._replica,
            run_ms=server.run_ms,
            largest_batch=server.largest_batch,
            unbatchable=server.unbatchable,
        )

    async def live(self, files: AbstractAsyncContextManager[Path]) -> None:
        """Returns once it has failed. Cancel it to stop it."""
        try:
            async with files as folder:
                failure = await self._serve(folder)
        except TaskError as error:
            failure = failure_of(error)
        except Exception as error:
            log.exception("a replica failed inside the agent")
            failure = Failure("crashed", f"the agent failed: {error!r}")
        log.warning("the replica of %s failed: %s", quoted(self.host.model), quoted(failure.message))
        self.fail(failure)

    def fail(self, failure: Failure, *, refused: bool = False) -> None:
        self.hold = None
        self._become(replace(self._replica, state="failed", failure=failure, refused=refused))

    async def drained(self) -> None:
        """Returns once a retired replica has nothing left to do."""
        server = self.server
        while self._worker is not None:
            idle_s = monotonic() - max(server.active_at, self.retired_at)
            if server.is_idle and (idle_s >= IDLE_S or not self.takes_requests):
                return
            await asyncio.sleep(_POLL_S)

    async def _serve(self, folder: Path) -> Failure:
        await self._owner.make_room(self.host.device)
        deaths = 0
        while True:
            self._adopt(*await self._start(folder))
            began = monotonic()
            why = await self._until_death(folder)
            was_well = self.server.has_answered or monotonic() - began > _FORGIVEN_S
            deaths = 1 if was_well else deaths + 1
            if deaths >= DEATHS:
                return Failure(why.code, f"its worker ended {deaths} times in a row; last, {why.message}")
            log.warning("starting the replica of %s again: %s", quoted(self.host.model), why.message)

    async def _start(self, folder: Path) -> tuple[ReplicaWorker, Loaded, int]:
        while True:
            load = self._owner.load_for(self, folder)
            providers = tuple(name for name in load.providers if name not in self._faulty)
            load = replace(load, providers=providers, warm_up=self._warm_up)
            worker = ReplicaWorker(self._owner.environment_for(self))
            try:
                return worker, await worker.load(load), load.threads
            except BaseException as error:
                await worker.close()
                if not (isinstance(error, TaskError) and worker.warming):
                    raise
                await self._after_fatal_warm_up(load, worker.warming, error.message)

    async def _after_fatal_warm_up(self, load: Load, provider: str, cause: str) -> None:
        """The CPU tells whether the made-up inputs were at fault. Raises TaskError if no provider is left."""
        if provider != "CPU" and await self._warms_up_on_cpu(load):
            if provider == load.providers[-1]:
                raise TaskError("unplaceable", f"{provider} fails where the CPU does not: {cause}")
            self._faulty.add(provider)
            log.warning("loading %s again, without %s: %s", quoted(self.host.model), provider, cause)
        else:
            self._warm_up = False
            log.warning("loading %s again, with no warm-up: %s", quoted(self.host.model), cause)

    async def _warms_up_on_cpu(self, load: Load) -> bool:
        worker = ReplicaWorker(self._owner.environment_for(self))
        try:
            return (await worker.load(replace(load, providers=("CPU",)))).run_ms is not None
        except TaskError:
            return False
        finally:
            await worker.close()

    def _adopt(self, worker: ReplicaWorker, loaded: Loaded, threads: int) -> None:
        self._worker = worker
        self.server.attach(worker, loaded)
        self.hold = self.hold and replace(
            self.hold,
            memory_bytes=loaded.memory_bytes or self.hold.memory_bytes,
            device_memory_bytes=loaded.device_memory_bytes or self.hold.device_memory_bytes,
        )
        ready = replace(self._replica, state="ready", signature=loaded.signature)
        self._become(replace(ready, provider=loaded.provider, threads=threads))

    async def _until_death(self, folder: Path) -> Failure:
        background = BackgroundTasks()
        background.start(self._owner.make_room(self.host.device))  # it may be larger than its estimate
        if self.is_on_cpu:  # on a GPU, threads matter little, and a second worker may not fit
            background.start(self._follow_threads(folder))
        try:
            while (worker := self._worker) and not worker.ended.done():
                await asyncio.wait([worker.ended])
        finally:
            worker, self._worker = self._worker, None
            assert worker is not None
            worker.kill(_STOPPED)
            self.server.detach(worker, worker.ended.result())
            self._become(replace(self._replica, state="loading"))
            await background.close()
            await worker.close()
        return worker.ended.result()

    async def _follow_threads(self, folder: Path) -> None:
        """A second worker loads while the first one serves."""
        right_at, patience_s = monotonic(), RETHREAD_S
        while not self.is_retired:
            if self._owner.threads_for(self) == self._replica.threads:
                right_at = monotonic()
            elif monotonic() - right_at >= patience_s:
                try:
                    await self._change_worker(folder)
                    patience_s = RETHREAD_S
                except TaskError as error:
                    log.warning("%s keeps its threads: %s", quoted(self.host.model), quoted(error.message))
                    patience_s *= 4
                right_at = monotonic()
            await asyncio.sleep(RETHREAD_S / 10)

    async def _change_worker(self, folder: Path) -> None:
        old = self._worker
        assert old is not None
        self._adopt(*await self._start(folder))
        try:
            while self.server.is_using(old) and not old.ended.done():
                await asyncio.wait([old.ended], timeout=_POLL_S)
        finally:
            old.kill(_STOPPED)
            self.server.detach(old, old.ended.result())
            await old.close()

    def _on_served(self, request: Infer, busy_s: float) -> None:
        self._owner.on_served(request, self.host.device, self._replica.threads, busy_s)

    def _become(self, replica: Replica) -> None:
        self._replica = replica
        self._owner.on_change()
