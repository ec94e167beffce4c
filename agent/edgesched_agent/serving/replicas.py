"""The replicas that this node hosts, and what the coordinator is told of them."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from time import monotonic
from typing import Any

from msgspec.structs import replace

from edgesched._background import BackgroundTasks
from edgesched._errors import Failure, TaskError
from edgesched._protocol.providers import providers_for
from edgesched._protocol.wire import Host, Hosting, Infer, Inferred, Message, Routes
from edgesched._spec.models import Replica, Traffic
from edgesched._text import quoted
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.capacity.providers import find_providers
from edgesched_agent.capacity.visibility import device_variables
from edgesched_agent.serving.messages import Load
from edgesched_agent.serving.meter import Meter
from edgesched_agent.serving.model_files import CACHE, FILES, laid_out
from edgesched_agent.serving.replica import HostedReplica
from edgesched_agent.storage.blob_fetcher import BlobFetcher
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.workers.inference_priority import InferencePriority
from edgesched_agent.workers.pool import working_directory
from edgesched_coordinator.deployments.candidates import estimated_hold
from edgesched_coordinator.state.capacity import Reservations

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
        self.on_served = on_served
        self.make_room = make_room
        self.traffic_watchers: list[Callable[[str, Traffic], None]] = []  # each is given the model's name too
        self.set_devices(devices)
        self._functions = functions
        self._store = store
        self._fetcher = fetcher
        self._priority = priority
        self._account = account
        self._send = send
        self._hosted: dict[str, HostedReplica] = {}
        self._lives: dict[str, asyncio.Task[None]] = {}
        self._background = BackgroundTasks()
        self._loop = asyncio.get_running_loop()
        self._report_timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    def set_devices(self, devices: Sequence[LocalDevice]) -> None:
        self._devices = {local.device.id: local for local in devices}

    @property
    def is_empty(self) -> bool:
        """A retired replica counts, until it has answered its last request."""
        return not self._hosted

    def submit(
        self, request: Infer, caller_node: str | None, done: Callable[[Inferred], None]
    ) -> Callable[[], None]:
        """Returns how to withdraw it. Unless that happens before its turn, `done` is called once, later."""
        hosted = self._hosted.get(request.replica)
        if request.budget_ms is not None and math.isnan(request.budget_ms):
            failure = Failure("invalid", "the deadline is not a number")
        elif hosted is None or not hosted.takes_requests:
            failure = Failure("lost", f"the node has no replica {quoted(request.replica)} ready")
        else:
            return hosted.server.submit(request, caller_node, done)
        return self._loop.call_soon(done, Inferred(request.number, 0, failure=failure)).cancel

    def host(self, host: Host) -> None:
        if host.replica in self._hosted or self._is_closed:
            return
        on_busy = partial(self._priority.set_busy, host.device, host.replica)
        device = local.device if (local := self._devices.get(host.device)) else None
        is_on_cpu = device is not None and device.type == "cpu"
        hosted = self._hosted[host.replica] = HostedReplica(host, is_on_cpu, self, on_busy)
        if device is None:
            hosted.fail(Failure("unplaceable", f"this node has no device {host.device}"))
        elif not self._account.can_hold(hold := estimated_hold(host.model, host.version, device)):
            hosted.fail(Failure("overloaded", f"{host.device} has no room now"), refused=True)
        else:
            hosted.hold = hold
            files = laid_out(host, self._store, self._fetcher)
            self._lives[host.replica] = self._background.start(hosted.live(files))
            self.on_change()

    def retire(self, replica: str) -> None:
        if (hosted := self._hosted.get(replica)) and not hosted.is_retired:
            self._report()  # while its last traffic can still be put down to its model
            hosted.retired_at = monotonic()
            self._background.start(self._stop(hosted))
            self.on_change()

    def renumber(self, routes: Routes) -> None:
        """Another deploy may have taken the number that a version had while it loaded."""
        for routing in routes.models:
            for route in routing.routes:
                if hosted := self._hosted.get(route.replica):
                    hosted.server.version = routing.version

    def reports(self) -> tuple[Replica, ...]:
        return tuple(hosted.report() for hosted in self._hosted.values() if not hosted.is_retired)

    async def close(self) -> None:
        self._is_closed = True
        await self._background.close()
        if self._report_timer:
            self._report_timer.cancel()

    # The rest is what replicas call, and what that needs.

    def on_change(self) -> None:
        self._update_account()
        if not self._is_closed:
            self._send(self._hosting())
            devices = {hosted.host.device for hosted in self._hosted.values() if hosted.state != "failed"}
            self._priority.set_hosts(devices)

    def on_traffic(self) -> None:
        if self._report_timer is None:
            self._report_timer = self._loop.call_later(_REPORT_S, self._report)

    def threads_for(self, hosted: HostedReplica) -> int:
        """Another version of its own model is about to go, or to take its place."""
        host = hosted.host
        others = sum(
            other is not hosted
            and not other.is_retired
            and other.state != "failed"
            and other.is_on_cpu
            and (other.host.model != host.model or other.host.version.token == host.version.token)
            for other in self._hosted.values()
        )
        return max(1, int(self._account.free_cpus / (others + 1)))

    def load_for(self, hosted: HostedReplica, folder: Path) -> Load:
        host, local = hosted.host, self._devices[hosted.host.device]
        if not (providers := providers_for(local.device, find_providers())):
            raise TaskError("unplaceable", f"this node's onnxruntime has no provider for {host.device}")
        return Load(
            model=host.model,
            path=str(folder / FILES / host.version.files[0].path),
            device=local.device,
            providers=providers,
            cache=str(folder / CACHE),
            threads=self.threads_for(hosted),
            pre=self._function(host.version.pre),
            post=self._function(host.version.post),
            working_directory=working_directory(),
            batch=host.version.batch,
        )

    def environment_for(self, hosted: HostedReplica) -> dict[str, str]:
        return device_variables([self._devices[hosted.host.device]], self._devices.values())

    def _function(self, name: str | None) -> str | None:
        if name is not None and name not in self._functions:
            raise TaskError("unplaceable", f"this node has no function {quoted(name)}")
        return name and self._functions[name]

    def _report(self) -> None:
        if self._report_timer:
            self._report_timer.cancel()
        self._report_timer = None
        meters: dict[str, Meter] = {}
        for replica, hosted in self._hosted.items():
            if hosted.server.meter and not hosted.is_retired:
                meters[replica] = hosted.server.meter
            hosted.server.meter = None
        if meters:
            traffic = tuple(one.traffic(id_) for id_, one in meters.items())
            self._send(self._hosting(traffic))
            for watcher, one in product(self.traffic_watchers, traffic):
                watcher(self._hosted[one.replica].host.model, one)

    async def _stop(self, hosted: HostedReplica) -> None:
        await hosted.drained()
        if life := self._lives.pop(hosted.host.replica, None):
            life.cancel()
            await asyncio.wait([life])
        hosted.hold = None
        self._update_account()
        del self._hosted[hosted.host.replica]
        self.on_change()

    def _update_account(self) -> None:
        others = {id_: hold for id_, hold in self._account.holds.items() if id_ not in self._hosted}
        own = {
            id_: replace(one.hold, stopping=one.is_retired) for id_, one in self._hosted.items() if one.hold
        }
        self._account.set_holds(others | own)

    def _hosting(self, traffic: tuple[Traffic, ...] = ()) -> Hosting:
        return Hosting(self.reports(), traffic, dict(self._account.holds))
