"""A node's replicas: the real `NodeReplicas`, over made-up files, workers and requests."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from edgesched._errors import Failure
from edgesched._protocol.advert import Device, Profile
from edgesched._protocol.wire import Host, Hosting, Message, Routes
from edgesched._spec.models import Replica, Signature
from edgesched_coordinator.node import replicas as core
from tests.simulator.timeline import Alarm, Process, Violation

if TYPE_CHECKING:
    from tests.simulator.node.runner import Runner
    from tests.simulator.site import Site

_LOAD_S = (0.01, 0.05, 0.3, 1.0, 3.0)
_EXIT_S = (0.001, 0.05, 1.0)
_REQUEST_S = (0.01, 0.5, 3.0)
_DIED = Failure("crashed", "the worker died")


@dataclass(frozen=True)
class Build:
    """What a version of a model is really like, which no node knows until it tries."""

    gpu_bytes: int
    frailty: float  # the chance that a worker dies soon, in a storm
    fails_on: tuple[str, ...] = ()  # types of device


@dataclass(eq=False)
class FakeReplica:
    """Its files and processes, and the `Activity` of its requests."""

    host: Host
    device: Device
    build: Build
    version: int
    workers: int = 0  # processes that exist, whether they load, serve or die
    serving: object | None = None  # stands for the worker that serves
    requests: list[object] = field(default_factory=list)
    is_measured: bool = False
    is_closed: bool = False
    is_stopping: bool = False
    run_ms: float | None = 5.0
    largest_batch: int = 1
    unbatchable: str | None = None
    has_answered: bool = False
    active_at: float = 0.0

    @property
    def is_idle(self) -> bool:
        return not self.requests

    @property
    def takes_requests(self) -> bool:
        return self.serving is not None and not self.is_closed

    @property
    def gpu_bytes(self) -> int:
        return self.workers * self.build.gpu_bytes if self.device.type == "gpu" else 0


class Serving:
    def __init__(
        self, site: Site, process: Process, profile: Profile, runner: Runner, send: Callable[[Message], None]
    ) -> None:
        self.replicas: dict[str, FakeReplica] = {}
        self.routes = Routes(())
        self.core = core.NodeReplicas(runner.attempts.reservations, self.replicas.__getitem__)
        self.reports: Callable[[], tuple[Replica, ...]] = self.core.reports
        self._site = site
        self._process = process
        self._devices = {device.id: device for device in profile.devices}
        self._store = runner.store
        self._send = send
        self._choice = site.timeline.random.choice
        self._alarm = Alarm(process, lambda: self._carry_out(self.core.wake(process.now)))

    def host(self, host: Host) -> None:
        self._carry_out(effects := self.core.host(host, self._devices.get(host.device)))
        if effects and host.replica not in self.replicas:
            self._site.checker.replica_refused(self._process.name, host)

    def retire(self, replica: str) -> None:
        if (one := self.replicas.get(replica)) and self._site.timeline.chance(0.4):
            self._request(one, again=self._site.timeline.chance(0.05))  # of a caller that has not heard
        self._carry_out(self.core.retire(replica, self._process.now))

    def take_routes(self, routes: Routes) -> None:
        self.routes = routes
        self._carry_out(self.core.renumber(routes))
        self._site.processes_changed(self._process.name)

    def _carry_out(self, effects: list[core.Effect]) -> None:
        for effect in effects:
            match effect:
                case core.Fetch(host):
                    build, number = self._site.builds[host.version.files[0].digest], host.version.number
                    one = FakeReplica(host, self._devices[host.device], build, number)
                    self.replicas[host.replica] = one
                    self._store.cache.pin({source.digest for source in host.sources})
                    self._after(one, 3 * self._site.network.delay_s(), self._fetch)
                case core.StartWorker(replica, _):
                    self._start_worker(self.replicas[replica])
                case core.Renumber(replica, version):
                    if self.replicas[replica].version != version:
                        self._note("replica renumbered", self.replicas[replica])
                    self.replicas[replica].version = version
                case core.Close(replica):
                    self._note("stragglers refused", self.replicas[replica])
                    self.replicas[replica].is_closed = True
                case core.Stop(replica):
                    self._stop(self.replicas[replica])
                case Hosting():
                    self._send(effect)
        self._alarm.set(self.core.wake_at)

    def _after(self, one: FakeReplica, delay_s: float, step: Callable[..., None], *args: object) -> None:
        """A step may still end while its replica stops, but not later."""
        self._process.after(delay_s, lambda: one.host.replica in self.replicas and step(one, *args))

    def _note(self, what: str, one: FakeReplica) -> None:
        self._site.timeline.note(what, one.device.id, f"{one.host.version.token} {one.host.replica[-4:]}")

    def _is_unlucky(self, probability: float) -> bool:
        return self._site.is_stormy and self._site.timeline.chance(probability)

    def _fetch(self, one: FakeReplica) -> None:
        if self._store.gather(one.host.sources, one.host.model):
            self._carry_out(self.core.fetched(one.host.replica))
        else:
            self._fail(one, "fetch failed", Failure("data_lost", "no holder answers"))

    def _fail(self, one: FakeReplica, what: str, failure: Failure) -> None:
        self._note(what, one)
        self._carry_out(self.core.failed(one.host.replica, failure, self._process.now))

    def _start_worker(self, one: FakeReplica) -> None:
        self._note(
            "second worker for other threads" if one.serving else f"replica on a {one.device.type}", one
        )
        one.workers += 1
        self._site.processes_changed(self._process.name)
        self._after(one, self._choice(_LOAD_S), self._loaded)

    def _loaded(self, one: FakeReplica) -> None:
        if one.device.type in one.build.fails_on or self._is_unlucky(0.08):
            one.workers -= 1
            self._fail(one, "load failed", Failure("invalid", "the model does not load"))
            return
        if one.serving:
            one.workers -= 1
        if not one.is_stopping:
            one.serving, one.has_answered = object(), False
            self._note("replica ready", one)
        one.is_measured |= self._site.timeline.chance(0.7)  # NVML may not say
        found = core.Measured(Signature(), "CUDA", None, one.gpu_bytes if one.is_measured else None)
        self._carry_out(self.core.loaded(one.host.replica, found, self._process.now))
        if self._site.timeline.chance(0.3):
            self._request(one)
        if not self._site.checker.is_calm and self._is_unlucky(one.build.frailty):
            self._after(one, self._choice((0.01, 0.2, 2.0)), self._die, one.serving)

    def _die(self, one: FakeReplica, worker: object) -> None:
        if worker is not None and one.serving is worker:
            self._note("replica's worker died", one)
            one.serving, one.requests = None, []
            self._carry_out(self.core.died(one.host.replica, _DIED, self._process.now))
            if one.is_stopping and not one.has_answered and self._is_reported(one):
                self._note("replica died too often", one)
            self._after(one, self._choice(_EXIT_S), self._exited)

    def _exited(self, one: FakeReplica) -> None:
        one.workers -= 1
        self._carry_out(self.core.exited(one.host.replica))

    def _is_reported(self, one: FakeReplica) -> bool:
        return any(report.id == one.host.replica for report in self.reports())

    def _request(self, one: FakeReplica, *, again: bool = False) -> None:
        """With `again`, its caller sends another for as long as it is answered."""
        if one.takes_requests:
            one.requests.append(request := object())
            one.active_at = self._process.now
            self._after(one, self._choice(_REQUEST_S), self._answer, request, again)

    def _answer(self, one: FakeReplica, request: object, again: bool) -> None:
        if request in one.requests:
            one.requests.remove(request)
            one.has_answered, one.active_at = True, self._process.now
            if not self._is_reported(one):
                self._note("answered after retiring", one)
            if again:
                self._request(one, again=True)

    def _stop(self, one: FakeReplica) -> None:
        if one.requests:
            raise Violation("requests answered", f"a replica on {one.device.id} stops with requests open")
        one.serving, one.is_stopping = None, True
        self._site.processes_changed(self._process.name)
        self._after(one, self._choice(_EXIT_S), self._stopped)

    def _stopped(self, one: FakeReplica) -> None:
        self._note("replica stopped", one)
        del self.replicas[one.host.replica]
        self._store.cache.unpin({source.digest for source in one.host.sources}, self._process.now)
        self._carry_out(self.core.stopped(one.host.replica))
