"""The life of a node's replicas: admitted, loaded, started again when they die, and retired.

Requests do not pass through here. What they have done is read from each replica's `Activity`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace

from edgesched._errors import Failure
from edgesched._protocol.advert import Device
from edgesched._protocol.wire import Hold, Host, Hosting, Routes
from edgesched._spec.models import Replica, Signature, Traffic
from edgesched_coordinator.deployments.candidates import estimated_hold
from edgesched_coordinator.state.capacity import Reservations

DEATHS = 3  # in a row, with no answer between them
IDLE_S, STRAGGLERS_S = 2.0, 30.0  # once retired
RETHREAD_S = 30.0  # for which another number of threads must have been right
_FORGIVEN_S = 600.0  # a worker that lived this long did not die of its model
_BUSY_S = 0.1  # between looks at a retired replica that still has requests


class Fetch(Struct, frozen=True):
    """Get its files, and evict cached data from the room that it holds. Then call `fetched` or `failed`."""

    host: Host


class StartWorker(Struct, frozen=True):
    """Call `loaded` or `failed`. Once loaded, it takes over from the worker that serves, if one does."""

    replica: str
    threads: int


class Renumber(Struct, frozen=True):
    replica: str
    version: int


class Close(Struct, frozen=True):
    """Answer the requests that it has, and refuse any more."""

    replica: str


class Stop(Struct, frozen=True):
    """End its workers and delete its files. Then call `stopped`."""

    replica: str


Effect = Fetch | StartWorker | Renumber | Close | Stop | Hosting  # the last is for the coordinator


class Activity(Protocol):
    """What a replica's requests have done."""

    run_ms: float | None
    largest_batch: int
    unbatchable: str | None
    has_answered: bool  # with its present worker
    active_at: float

    @property
    def is_idle(self) -> bool: ...


class Measured(NamedTuple):
    """What a worker found once it had loaded. None where it could not tell."""

    signature: Signature
    provider: str
    memory_bytes: int | None
    device_memory_bytes: int | None


@dataclass(slots=True)
class _Hosted:
    report: Replica
    is_on_cpu: bool
    hold: Hold | None = None  # from its admission until it has stopped
    starting: int = 0  # the threads of the worker that is loading, if one is
    ready_at: float = 0.0
    deaths: int = 0
    is_stopping: bool = False
    retired_at: float = math.inf
    look_at: float = math.inf  # at its threads; once it is retired, at whether it is idle
    threads_right_at: float = 0.0
    patience_s: float = 0.0  # with the wrong number of threads

    @property
    def is_retired(self) -> bool:
        return self.retired_at < math.inf


class NodeReplicas:
    def __init__(self, account: Reservations, activity: Callable[[str], Activity]) -> None:
        """`account` also admits the node's tasks. `activity` is asked from `Fetch` until `stopped`."""
        self._account = account
        self._activity = activity
        self._hosted: dict[str, _Hosted] = {}

    @property
    def wake_at(self) -> float:
        return min((hosted.look_at for hosted in self._hosted.values()), default=math.inf)

    @property
    def is_empty(self) -> bool:
        """A retired replica counts, until it has answered its last request."""
        return not self._hosted

    def reports(self) -> tuple[Replica, ...]:
        return tuple(self._report(hosted) for hosted in self._hosted.values() if not hosted.is_retired)

    def hosting(self, traffic: tuple[Traffic, ...] = ()) -> Hosting:
        return Hosting(self.reports(), traffic, dict(self._account.holds))

    # From the coordinator

    def host(self, host: Host, device: Device | None) -> list[Effect]:
        """`device` is the one that it names, if this node has that."""
        if host.replica in self._hosted:
            return []
        report = Replica(
            id=host.replica, model=host.model, token=host.version.token, device=host.device, state="loading"
        )
        hosted = self._hosted[host.replica] = _Hosted(report, device is not None and device.type == "cpu")
        if device is None:
            failure = Failure("unplaceable", f"this node has no device {host.device}")
        elif self._account.can_hold(hold := estimated_hold(host.model, host.version, device)):
            self._set_hold(hosted, hold)
            return [Fetch(host), self.hosting()]
        else:
            failure = Failure("overloaded", f"{host.device} has no room now")
        hosted.report = replace(report, state="failed", failure=failure, refused=device is not None)
        return [self.hosting()]

    def retire(self, replica: str, now: float) -> list[Effect]:
        if (hosted := self._hosted.get(replica)) is None or hosted.is_retired:
            return []
        hosted.retired_at = now
        if hosted.hold is None:
            return self.stopped(replica)
        self._set_hold(hosted, replace(hosted.hold, stopping=True))
        return [*self._stop_if_idle(hosted, now), self.hosting()]

    def renumber(self, routes: Routes) -> list[Effect]:
        """Another deploy may have taken the number that a version had while it loaded."""
        return [
            Renumber(route.replica, routing.version)
            for routing in routes.models
            for route in routing.routes
            if (hosted := self._hosted.get(route.replica)) and hosted.hold
        ]

    # From the node

    def fetched(self, replica: str) -> list[Effect]:
        return self._start(self._hosted[replica])

    def loaded(self, replica: str, found: Measured, now: float) -> list[Effect]:
        hosted = self._hosted[replica]
        if hosted.is_stopping or hosted.hold is None:
            return []
        hold = replace(hosted.hold, memory_bytes=found.memory_bytes or hosted.hold.memory_bytes)
        self._set_hold(
            hosted, replace(hold, device_memory_bytes=found.device_memory_bytes or hold.device_memory_bytes)
        )
        ready = replace(hosted.report, state="ready", signature=found.signature, provider=found.provider)
        hosted.report, hosted.starting = replace(ready, threads=hosted.starting), 0
        hosted.ready_at, hosted.threads_right_at, hosted.patience_s = now, now, RETHREAD_S
        if hosted.is_on_cpu:  # on a GPU, threads matter little, and a second worker may not fit
            hosted.look_at = min(hosted.look_at, now + RETHREAD_S / 10)
        return [self.hosting()]

    def failed(self, replica: str, failure: Failure, now: float) -> list[Effect]:
        """Its files could not be had, or a worker did not load and has exited."""
        hosted = self._hosted[replica]
        hosted.starting = 0
        if hosted.report.state != "ready":
            return self._stop(hosted, failure)
        hosted.threads_right_at, hosted.patience_s = now, 4 * hosted.patience_s  # the first worker serves on
        return []

    def died(self, replica: str, why: Failure, now: float) -> list[Effect]:
        """The worker that served is of no more use. Call `exited` once its memory is free."""
        hosted = self._hosted[replica]
        hosted.report, hosted.look_at = replace(hosted.report, state="loading"), math.inf
        was_well = self._activity(replica).has_answered or now - hosted.ready_at > _FORGIVEN_S
        hosted.deaths = 1 if was_well else hosted.deaths + 1
        if hosted.deaths < DEATHS and not hosted.is_retired:
            return [self.hosting()]
        failure = Failure(why.code, f"its worker ended {hosted.deaths} times in a row; last, {why.message}")
        return [*self._stop(hosted, failure), self.hosting()]

    def exited(self, replica: str) -> list[Effect]:
        """A second worker that was loading meanwhile takes its place."""
        hosted = self._hosted[replica]
        return [] if hosted.report.state == "ready" else self._start(hosted)

    def stopped(self, replica: str) -> list[Effect]:
        hosted = self._hosted[replica]
        self._set_hold(hosted, None)
        hosted.report = replace(hosted.report, state="failed")
        if hosted.is_retired:
            del self._hosted[replica]
        return [self.hosting()]

    def wake(self, now: float) -> list[Effect]:
        effects: list[Effect] = []
        for hosted in self._hosted.values():
            if now >= hosted.look_at:
                effects += (self._stop_if_idle if hosted.is_retired else self._follow_threads)(hosted, now)
        return effects

    def _start(self, hosted: _Hosted) -> list[Effect]:
        if hosted.starting or hosted.is_stopping:
            return []
        hosted.starting = self._threads_for(hosted)
        return [StartWorker(hosted.report.id, hosted.starting)]

    def _stop(self, hosted: _Hosted, failure: Failure | None = None) -> list[Effect]:
        if hosted.is_stopping:
            return []
        hosted.is_stopping, hosted.look_at = True, math.inf
        hosted.report = replace(hosted.report, state="loading", failure=failure)
        return [Stop(hosted.report.id)]

    def _stop_if_idle(self, hosted: _Hosted, now: float) -> list[Effect]:
        """A retired replica answers the callers that have not heard yet."""
        activity = self._activity(hosted.report.id)
        close_at = hosted.retired_at + STRAGGLERS_S
        stop_at = min(max(activity.active_at, hosted.retired_at) + IDLE_S, close_at)
        if hosted.report.state != "ready" or (activity.is_idle and now >= stop_at):
            return self._stop(hosted)
        hosted.look_at = max(stop_at, now + _BUSY_S)
        return [Close(hosted.report.id)] if now >= close_at else []

    def _follow_threads(self, hosted: _Hosted, now: float) -> list[Effect]:
        """A second worker loads while the first one serves."""
        hosted.look_at = now + RETHREAD_S / 10
        if self._threads_for(hosted) == hosted.report.threads:
            hosted.threads_right_at = now
        return self._start(hosted) if now - hosted.threads_right_at >= hosted.patience_s else []

    def _threads_for(self, hosted: _Hosted) -> int:
        """Another version of its own model is about to go, or to take its place."""
        own = hosted.report
        others = sum(
            other.report.model != own.model or other.report.token == own.token
            for other in self._hosted.values()
            if other is not hosted and other.is_on_cpu and other.hold and not other.is_retired
        )
        return max(1, int(self._account.free_cpus / (others + 1)))

    def _set_hold(self, hosted: _Hosted, hold: Hold | None) -> None:
        hosted.hold, own = hold, hosted.report.id
        others = {id_: one for id_, one in self._account.holds.items() if id_ != own}
        self._account.set_holds(others | {own: hold} if hold else others)

    def _report(self, hosted: _Hosted) -> Replica:
        if hosted.hold is None or hosted.report.signature is None:  # it has failed, or has never served
            return hosted.report
        seen = self._activity(hosted.report.id)
        return replace(
            hosted.report, run_ms=seen.run_ms, largest_batch=seen.largest_batch, unbatchable=seen.unbatchable
        )
