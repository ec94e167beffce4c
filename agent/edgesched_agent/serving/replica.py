"""One replica's files and worker processes."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from pathlib import Path

from msgspec.structs import replace

from edgesched._background import BackgroundTasks
from edgesched._errors import Failure, TaskError
from edgesched._protocol.wire import Host
from edgesched._text import quoted
from edgesched_agent.serving.messages import Load, Loaded
from edgesched_agent.serving.server import Server
from edgesched_agent.serving.worker import STOPPED, ReplicaWorker

log = logging.getLogger(__name__)


class HostedReplica:
    def __init__(self, host: Host, server: Server, environment: Callable[[], Mapping[str, str]]) -> None:
        self.host = host
        self.server = server
        self.steps = BackgroundTasks()  # its fetch, and each of its workers
        self.files = AsyncExitStack()
        self.folder = Path()  # once they are fetched
        self.threads = 0
        self.is_closed = False  # to new requests
        self.worker: ReplicaWorker | None = None  # the one that serves
        self._environment = environment
        self._workers: list[ReplicaWorker] = []  # all that may still run
        self._warm_up = True
        self._faulty: set[str] = set()  # providers that crashed or hung where the CPU did not

    async def load(self, load: Load) -> Loaded:
        """Starts a worker, which serves from the next turn on. Raises TaskError."""
        while True:
            providers = tuple(name for name in load.providers if name not in self._faulty)
            load = replace(load, providers=providers, warm_up=self._warm_up)
            worker = self._new_worker()
            try:
                loaded = await worker.load(load)
            except TaskError as error:
                await worker.close()
                if not worker.warming:
                    raise
                await self._after_fatal_warm_up(load, worker.warming, error.message)
            else:
                self.worker, self.threads = worker, load.threads
                self.server.attach(worker, loaded)
                return loaded

    async def serve(self, on_death: Callable[[Failure], None]) -> None:
        """Returns once the present worker has exited. One that has handed over to another has not died."""
        worker = self.worker
        assert worker is not None
        try:
            await asyncio.wait([worker.ended])
        finally:
            worker.kill(STOPPED)
            self.server.detach(worker, why := worker.ended.result())
            if self.worker is worker:
                self.worker = None
                on_death(why)
        await worker.close()

    async def stop(self) -> None:
        self.worker = None
        await self.steps.close()
        await asyncio.gather(*(worker.close() for worker in self._workers))
        await self.files.aclose()

    def _new_worker(self) -> ReplicaWorker:
        self._workers = [worker for worker in self._workers if not worker.reaped.done()]
        self._workers.append(ReplicaWorker(self._environment()))
        return self._workers[-1]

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
        worker = self._new_worker()
        try:
            return (await worker.load(replace(load, providers=("CPU",)))).run_ms is not None
        except TaskError:
            return False
        finally:
            await worker.close()
