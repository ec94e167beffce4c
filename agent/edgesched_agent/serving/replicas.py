"""Carries out what `NodeReplicas` decides for this node's replicas, and hands each its requests."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from itertools import product
from time import monotonic
from typing import Any

from edgesched._background import BackgroundTasks
from edgesched._errors import Failure, TaskError, failure_of
from edgesched._protocol.providers import providers_for
from edgesched._protocol.wire import Host, Hosting, Infer, Inferred, Message, Routes
from edgesched._spec.models import Replica, Traffic
from edgesched._text import quoted
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.capacity.providers import find_providers
from edgesched_agent.capacity.visibility import device_variables
from edgesched_agent.process.timer import Alarm, Timer
from edgesched_agent.serving.messages import Load
from edgesched_agent.serving.model_files import CACHE, FILES, laid_out
from edgesched_agent.serving.replica import HostedReplica
from edgesched_agent.serving.server import Server
from edgesched_agent.storage.blob_fetcher import BlobFetcher
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.workers.inference_priority import InferencePriority
from edgesched_coordinator.node.replicas import (
    Close,
    Effect,
    Fetch,
    Measured,
    NodeReplicas,
    Renumber,
    StartWorker,
    Stop,
)
from edgesched_coordinator.state.capacity import Reservations

log = logging.getLogger(__name__)

_REPORT_S = 1.0


class Replicas:
    def __init__(
        self,
        devices: Sequence[LocalDevice],
        functions: Mapping[str, str],
        store: BlobStore,
        fetcher: BlobFetcher,
        priority: InferencePriority,
        account: Reservations,
        make_room: Callable[[str], Coroutine[Any, Any, None]],
        on_served: Callable[[Infer, str, int, float], None],
        send: Callable[[Message], None],
    ) -> None:
        """`account` is the one that admits the node's tasks."""
        self.traffic_watchers: list[Callable[[str, Traffic], None]] = []  # each is given the model's name too
        self.set_devices(devices)
        self._functions = functions
        self._store = store
        self._fetcher = fetcher
        self._priority = priority
        self._make_room = make_room
        self._on_served = on_served
        self._send = send
        self._hosted: dict[str, HostedReplica] = {}  # from its fetch until it has stopped
        self._core = NodeReplicas(account, lambda replica: self._hosted[replica].server)
        self._stops = BackgroundTasks()
        self._loop = asyncio.get_running_loop()
        self._alarm = Alarm(lambda: self._carry_out(self._core.wake(monotonic())))
        self._report_timer = Timer(self._report_traffic)
        self._is_closed = False

    def set_devices(self, devices: Sequence[LocalDevice]) -> None:
        self._devices = {local.device.id: local for local in devices}

    @property
    def is_empty(self) -> bool:
        return self._core.is_empty

    def submit(
        self, request: Infer, caller_node: str | None, done: Callable[[Inferred], None]
    ) -> Callable[[], None]:
        """Returns how to withdraw it. Unless that happens before its turn, `done` is called once, later."""
        hosted = self._hosted.get(request.replica)
        worker = hosted and hosted.worker
        if request.budget_ms is not None and math.isnan(request.budget_ms):
            failure = Failure("invalid", "the deadline is not a number")
        elif hosted and worker and not (worker.ended.done() or hosted.is_closed):
            return hosted.server.submit(request, caller_node, done)
        else:
            failure = Failure("lost", f"the node has no replica {quoted(request.replica)} ready")
        return self._loop.call_soon(done, Inferred(request.number, 0, failure=failure)).cancel

    def host(self, host: Host) -> None:
        local = self._devices.get(host.device)
        self._carry_out(self._core.host(host, local.device if local else None))

    def retire(self, replica: str) -> None:
        self._report_traffic()  # while its last traffic can still be put down to its model
        self._carry_out(self._core.retire(replica, monotonic()))

    def renumber(self, routes: Routes) -> None:
        self._carry_out(self._core.renumber(routes))

    def reports(self) -> tuple[Replica, ...]:
        return self._core.reports()

    async def close(self) -> None:
        self._is_closed = True
        self._alarm.cancel()
        await self._stops.close()
        await asyncio.gather(*(hosted.stop() for hosted in self._hosted.values()))
        self._report_timer.cancel()

    def _carry_out(self, effects: list[Effect]) -> None:
        if self._is_closed:
            return
        for effect in effects:
            match effect:
                case Fetch(host):
                    self._hosted[host.replica] = self._new_replica(host)
                    self._start(host.replica, self._fetch)
                case StartWorker(replica, threads):
                    self._start(replica, partial(self._run_worker, threads))
                case Renumber(replica, version):
                    self._hosted[replica].server.version = version
                case Close(replica):
                    self._hosted[replica].is_closed = True
                case Stop(replica):
                    self._stops.start(self._stop(replica))
                case Hosting():
                    self._send(effect)
                    self._priority.set_hosts({hosted.host.device for hosted in self._hosted.values()})
        self._alarm.set(self._core.wake_at)

    def _new_replica(self, host: Host) -> HostedReplica:
        def on_served(request: Infer, busy_s: float) -> None:
            self._on_served(request, host.device, hosted.threads, busy_s)

        def environment() -> dict[str, str]:
            return device_variables([self._devices[host.device]], self._devices.values())

        is_on_cpu = self._devices[host.device].device.type == "cpu"
        on_busy = partial(self._priority.set_busy, host.device, host.replica)
        server = Server(host.version, is_on_cpu, self._on_traffic, on_busy, on_served)
        hosted = HostedReplica(host, server, environment)
        return hosted

    def _start(self, replica: str, step: Callable[[HostedReplica], Coroutine[Any, Any, None]]) -> None:
        async def run(hosted: HostedReplica) -> None:
            try:
                return await step(hosted)
            except TaskError as error:
                failure = failure_of(error)
            except Exception as error:
                log.exception("a replica failed inside the agent")
                failure = Failure("crashed", f"the agent failed: {error!r}")
            log.warning("%s did not load: %s", quoted(hosted.host.model), quoted(failure.message))
            return self._carry_out(self._core.failed(replica, failure, monotonic()))

        self._hosted[replica].steps.start(run(self._hosted[replica]))

    async def _fetch(self, hosted: HostedReplica) -> None:
        host = hosted.host
        hosted.folder = await hosted.files.enter_async_context(laid_out(host, self._store, self._fetcher))
        await self._make_room(host.device)
        self._carry_out(self._core.fetched(host.replica))

    async def _run_worker(self, threads: int, hosted: HostedReplica) -> None:
        def died(why: Failure) -> None:
            log.warning("a worker of %s ended: %s", quoted(host.model), why.message)
            self._carry_out(self._core.died(host.replica, why, monotonic()))

        host = hosted.host
        loaded = await hosted.load(self._load_for(hosted, threads))
        found = Measured(loaded.signature, loaded.provider, loaded.memory_bytes, loaded.device_memory_bytes)
        self._carry_out(self._core.loaded(host.replica, found, monotonic()))
        hosted.steps.start(self._make_room(host.device))  # it may be larger than its estimate
        await hosted.serve(died)
        self._carry_out(self._core.exited(host.replica))

    async def _stop(self, replica: str) -> None:
        await self._hosted[replica].stop()
        del self._hosted[replica]
        self._carry_out(self._core.stopped(replica))

    def _load_for(self, hosted: HostedReplica, threads: int) -> Load:
        host, local = hosted.host, self._devices[hosted.host.device]
        if not (providers := providers_for(local.device, find_providers())):
            raise TaskError("unplaceable", f"this node's onnxruntime has no provider for {host.device}")
        return Load(
            model=host.model,
            path=str(hosted.folder / FILES / host.version.files[0].path),
            device=local.device,
            providers=providers,
            cache=str(hosted.folder / CACHE),
            threads=threads,
            pre=self._function(host.version.pre),
            post=self._function(host.version.post),
            batch=host.version.batch,
        )

    def _function(self, name: str | None) -> str | None:
        if name is not None and name not in self._functions:
            raise TaskError("unplaceable", f"this node has no function {quoted(name)}")
        return name and self._functions[name]

    def _on_traffic(self) -> None:
        if not self._report_timer.is_set:
            self._report_timer.set(_REPORT_S)

    def _report_traffic(self) -> None:
        self._report_timer.cancel()
        reported, traffic = {replica.id for replica in self.reports()}, []
        for replica, hosted in self._hosted.items():
            if hosted.server.meter and replica in reported:
                traffic.append(hosted.server.meter.traffic(replica))
            hosted.server.meter = None
        if traffic:
            self._send(self._core.hosting(tuple(traffic)))
            for watcher, one in product(self.traffic_watchers, traffic):
                watcher(self._hosted[one.replica].host.model, one)
