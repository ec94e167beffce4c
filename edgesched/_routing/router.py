"""Keeps the routes, and a line to each node that serves a model in use."""

import asyncio
import itertools
import random
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field

from edgesched._background import BackgroundTasks, Chore
from edgesched._errors import TaskError, error_of
from edgesched._protocol.wire import Routes
from edgesched._routing.choice import Choice, ReplicaEstimate
from edgesched._routing.connections import LocalConnection, NodeConnection, RemoteConnection, Submit
from edgesched._routing.inflight import Done, InFlightRequest, now_ms
from edgesched._routing.outcomes import OutcomeCounter
from edgesched._routing.request import Answer, Request, payload_bytes
from edgesched._spec import limits
from edgesched._spec.models import Routing, standing
from edgesched._text import quoted, size_text, suggestion
from edgesched._transport.multipart import too_large

OPEN_REQUESTS = 10_000
OPEN_BYTES = 4 * limits.INFERENCE_BYTES
_UNUSED_MS = 600_000.0
_REJOIN_MS = 3000.0  # for a new coordinator to hear of the replicas
_SWEEP_S = 30.0


@dataclass(slots=True, eq=False)
class Served:
    """A model in use."""

    version: int
    choice: Choice
    used_at: float = 0.0
    outlooks: list[ReplicaEstimate] = field(default_factory=list)


class Router:
    """For one event loop. `local` is this agent's name, and the way to its own replicas."""

    loop: asyncio.AbstractEventLoop  # from the first request

    def __init__(
        self, context: ssl.SSLContext, node: str | None, local: tuple[str, Submit] | None = None
    ) -> None:
        self.lines: dict[str, NodeConnection] = {local[0]: LocalConnection(*local)} if local else {}
        self.waiting: dict[InFlightRequest, None] = {}  # for a route
        self.next_number = itertools.count().__next__
        self.outcomes = OutcomeCounter()  # for whoever gives a request's outcome to its caller
        self._context = context
        self._node = node
        self._routings: dict[str, Routing] | None = None
        self._unrouted_since: dict[str, float] = {}  # by model: the coordinator knows of no replica
        self._served: dict[str, Served] = {}
        self._flights: set[InFlightRequest] = set()
        self._bytes = 0
        self._background = BackgroundTasks()
        self._keepers: dict[str, Chore] = {}
        self._sweeper: asyncio.TimerHandle | None = None
        self.is_closed = False

    def update(self, routes: Routes) -> None:
        self._routings = standing(routes.models, (self._routings or {}).values())
        self.outcomes.follow(self._routings)
        self._unrouted_since = {
            one.model: self._unrouted_since.get(one.model, now_ms())
            for one in routes.models
            if not one.routes
        }
        for name, served in list(self._served.items()):
            if name in self._routings:
                self._follow(served, self._routings[name])
            else:
                self._served.pop(name).outlooks = []
        self._drop_lines()
        self._wake()

    def routing(self, model: str) -> Routing | None:
        return self._routings.get(model) if self._routings else None

    def has_replica(self, model: str) -> bool:
        """The last routes are tried for as long as there are no others, but are soon no longer believed."""
        routing, now = self.routing(model), now_ms()
        return bool(routing and routing.routes) and now - self._unrouted_since.get(model, now) < _REJOIN_MS

    def prepare(self, model: str) -> None:
        """Opens the lines that the model's first request would otherwise wait for."""
        if not self.is_closed and (routing := self.routing(model)):
            self._use(routing)

    def start(self, request: Request, done: Done, since_ms: float | None = None) -> Callable[[], None]:
        """Calls `done` once, after it has returned, unless what it returns is called first.

        The deadline counts from now, or from `since_ms` on the clock of `now_ms`.
        """
        self.loop = asyncio.get_running_loop()
        size_bytes = payload_bytes(request.inputs, request.raw)
        flight = InFlightRequest(self, request, size_bytes, done, now_ms() if since_ms is None else since_ms)
        if error := self._refusal(size_bytes):
            self.loop.call_soon(flight.end, error)
        else:
            self._flights.add(flight)
            self._bytes += size_bytes
            flight.go(at_once=False)
        return flight.cancel

    async def infer(self, request: Request, since_ms: float | None = None) -> Answer:
        ended: asyncio.Future[Answer | TaskError] = asyncio.get_running_loop().create_future()

        def done(outcome: Answer | TaskError) -> None:
            if not ended.cancelled():
                ended.set_result(outcome)

        cancel = self.start(request, done, since_ms)
        try:
            outcome = await ended
        finally:
            cancel()
        if isinstance(outcome, TaskError):
            try:
                raise outcome
            finally:
                del outcome, ended  # or they make a cycle with the traceback, which holds the payload
        return outcome

    async def close(self) -> None:
        """Open requests fail as `lost`."""
        self.is_closed = True
        if self._sweeper:
            self._sweeper.cancel()
        for flight in list(self._flights):
            flight.end(_closed())
        self.outcomes.report()
        await self._background.close()

    # For flights

    def find(self, request: Request) -> Served | None:
        """None until the first routes come. Raises TaskError for what is not deployed."""
        if self._routings is None:
            return None
        name = request.model
        if (routing := self._routings.get(name)) is None:
            raise TaskError(
                "not_found", f"no model is named {quoted(name)}{suggestion(name, self._routings)}"
            )
        if request.version not in (None, routing.version):
            message = f"model {name!r} serves version {routing.version}, not {request.version}"
            raise TaskError("not_found", message)
        return self._use(routing)

    def usable(self, served: Served, request: Request, size_bytes: int, now: float) -> list[ReplicaEstimate]:
        if request.version not in (None, served.version):
            return []
        lines, node, devices = self.lines, request.node, request.devices
        return [
            outlook
            for outlook in served.outlooks
            if now < outlook.usable_until
            and lines[outlook.route.node].takes(size_bytes)
            and node in (None, outlook.route.node)
            and (devices is None or outlook.route.device in devices)
        ]

    def problem(self, served: Served, request: Request) -> str:
        """Why the request cannot be sent. Raises TaskError if every node refuses this caller."""
        routes = [one.route for one in served.outlooks if request.node in (None, one.route.node)]
        nodes = {one.node for one in routes if request.devices is None or one.device in request.devices}
        if not nodes:
            return f"no replica is ready{f' on {request.node}' if request.node else ''}"
        shut = {node: self.lines[node].problem for node in sorted(nodes) if not self.lines[node].is_open}
        if len(shut) == len(nodes) and not any(problem.retryable for problem in shut.values()):
            raise error_of(next(iter(shut.values())))
        return "; ".join(f"{node}: {problem.message}" for node, problem in list(shut.items())[:4])

    def forget(self, flight: InFlightRequest) -> None:
        if flight in self._flights:
            self._flights.remove(flight)
            self._bytes -= flight.size_bytes
            self.waiting.pop(flight, None)

    def _refusal(self, size_bytes: int) -> TaskError | None:
        if self.is_closed:
            return _closed()
        if size_bytes > limits.INFERENCE_BYTES:
            return too_large("the request", size_bytes)
        if len(self._flights) >= OPEN_REQUESTS or self._bytes + size_bytes > OPEN_BYTES:
            held = f"{len(self._flights):,} requests of {size_text(self._bytes)}"
            return TaskError("overloaded", f"this caller already waits for {held}")
        return None

    def _use(self, routing: Routing) -> Served:
        if (served := self._served.get(routing.model)) is None:
            served = self._served[routing.model] = Served(routing.version, Choice(random.Random().random))
            self._follow(served, routing)
            self._sweeper = self._sweeper or asyncio.get_running_loop().call_later(_SWEEP_S, self._sweep)
        served.used_at = now_ms()
        return served

    def _follow(self, served: Served, routing: Routing) -> None:
        now, is_same = now_ms(), served.version == routing.version
        known = {outlook.route.replica: outlook for outlook in served.outlooks if is_same}
        served.version, served.outlooks = routing.version, []
        for route in routing.routes:
            if (line := self.lines.get(route.node)) is None:
                line = self.lines[route.node] = RemoteConnection(self._context, self._node, self._wake)
                self._keepers[route.node] = self._background.start(line.run())
            line.lead_to(route.addresses)
            outlook = known.pop(route.replica, None) or ReplicaEstimate(route, line.way, now)
            outlook.listed(route)
            served.outlooks.append(outlook)
        for outlook in known.values():
            outlook.unlisted(now)
            if now < outlook.usable_until and self.lines[outlook.route.node].is_open:
                served.outlooks.append(outlook)

    def _wake(self) -> None:
        for flight in list(self.waiting):
            if flight in self.waiting:
                flight.go()

    def _sweep(self) -> None:
        in_use = {flight.request.model for flight in self._flights}
        for name, served in list(self._served.items()):
            served.outlooks = [outlook for outlook in served.outlooks if now_ms() < outlook.usable_until]
            if name not in in_use and now_ms() - served.used_at > _UNUSED_MS:
                del self._served[name]
        self._drop_lines()
        self._sweeper = None
        if self._served or self._keepers:
            self._sweeper = asyncio.get_running_loop().call_later(_SWEEP_S, self._sweep)

    def _drop_lines(self) -> None:
        wanted = {outlook.route.node for served in self._served.values() for outlook in served.outlooks}
        for node in self._keepers.keys() - wanted:
            if self.lines[node].is_idle:  # else a retired replica still owes answers
                del self.lines[node]
                self._keepers.pop(node).cancel()


def _closed() -> TaskError:
    return TaskError("lost", "the caller is shutting down")
