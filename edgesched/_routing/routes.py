"""Keeps the routes, and a connection to each node that serves a model in use."""

import asyncio
import random
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field

from edgesched._background import BackgroundTasks
from edgesched._errors import TaskError, error_of
from edgesched._protocol.wire import Routes
from edgesched._routing.choice import Choice, ReplicaEstimate
from edgesched._routing.connections import NodeConnection, RemoteConnection
from edgesched._routing.request import Request, now_ms
from edgesched._spec.models import Routing, usable_routings
from edgesched._text import quoted, suggestion

_UNUSED_MS = 600_000.0
_REJOIN_MS = 3000.0  # for a new coordinator to hear of the replicas
_SWEEP_S = 30.0


@dataclass(slots=True, eq=False)
class ModelInUse:
    """A model that this caller has used lately, with an estimate for each replica."""

    version: int
    choice: Choice
    used_at: float = 0.0
    estimates: list[ReplicaEstimate] = field(default_factory=list)


class RouteTable:
    def __init__(self, context: ssl.SSLContext, node: str | None) -> None:
        self.connections: dict[str, NodeConnection] = {}
        self.waiting: dict[Callable[[], None], None] = {}  # called, in order, when a route may have opened
        self._context = context
        self._node = node
        self._routings: dict[str, Routing] | None = None
        self._unrouted_since: dict[str, float] = {}  # by model: the coordinator knows of no replica
        self._in_use: dict[str, ModelInUse] = {}
        self._background = BackgroundTasks()
        self._dialers: dict[str, asyncio.Task[None]] = {}
        self._sweeper: asyncio.TimerHandle | None = None

    async def close(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        await self._background.close()

    def update(self, routes: Routes) -> None:
        self._routings = usable_routings(routes.models, (self._routings or {}).values())
        self._unrouted_since = {
            one.model: self._unrouted_since.get(one.model, now_ms())
            for one in routes.models
            if not one.routes
        }
        for name, in_use in list(self._in_use.items()):
            if name in self._routings:
                self._follow(in_use, self._routings[name])
            else:
                self._in_use.pop(name).estimates = []
        self._drop_connections()
        self._wake()

    def routing(self, model: str) -> Routing | None:
        return self._routings.get(model) if self._routings else None

    def has_replica(self, model: str) -> bool:
        """The last routes are tried for as long as there are no others, but are soon no longer believed."""
        routing, now = self.routing(model), now_ms()
        return bool(routing and routing.routes) and now - self._unrouted_since.get(model, now) < _REJOIN_MS

    def find(self, request: Request) -> ModelInUse | None:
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
        return self.use(routing)

    def usable(
        self, in_use: ModelInUse, request: Request, size_bytes: int, now: float
    ) -> list[ReplicaEstimate]:
        if request.version not in (None, in_use.version):
            return []
        connections, node, devices = self.connections, request.node, request.devices
        return [
            estimate
            for estimate in in_use.estimates
            if now < estimate.usable_until
            and connections[estimate.route.node].takes(size_bytes)
            and node in (None, estimate.route.node)
            and (devices is None or estimate.route.device in devices)
        ]

    def problem(self, in_use: ModelInUse, request: Request) -> str:
        """Why the request cannot be sent. Raises TaskError if every node refuses this caller."""
        routes = [one.route for one in in_use.estimates if request.node in (None, one.route.node)]
        nodes = {one.node for one in routes if request.devices is None or one.device in request.devices}
        if not nodes:
            return f"no replica is ready{f' on {request.node}' if request.node else ''}"
        shut = {
            node: self.connections[node].problem
            for node in sorted(nodes)
            if not self.connections[node].is_open
        }
        if len(shut) == len(nodes) and not any(problem.retryable for problem in shut.values()):
            raise error_of(next(iter(shut.values())))
        return "; ".join(f"{node}: {problem.message}" for node, problem in list(shut.items())[:4])

    def use(self, routing: Routing) -> ModelInUse:
        """Connects to its nodes, unless the model is in use already."""
        if (in_use := self._in_use.get(routing.model)) is None:
            in_use = self._in_use[routing.model] = ModelInUse(routing.version, Choice(random.Random().random))
            self._follow(in_use, routing)
            self._sweeper = self._sweeper or asyncio.get_running_loop().call_later(_SWEEP_S, self._sweep)
        in_use.used_at = now_ms()
        return in_use

    def _follow(self, in_use: ModelInUse, routing: Routing) -> None:
        now, is_same = now_ms(), in_use.version == routing.version
        known = {estimate.route.replica: estimate for estimate in in_use.estimates if is_same}
        in_use.version, in_use.estimates = routing.version, []
        for route in routing.routes:
            if (connection := self.connections.get(route.node)) is None:
                connection = self.connections[route.node] = RemoteConnection(
                    self._context, self._node, self._wake
                )
                self._dialers[route.node] = self._background.start(connection.run())
            connection.set_addresses(route.addresses)
            estimate = known.pop(route.replica, None) or ReplicaEstimate(route, connection.path, now)
            estimate.listed(route)
            in_use.estimates.append(estimate)
        for estimate in known.values():
            estimate.unlisted(now)
            if now < estimate.usable_until and self.connections[estimate.route.node].is_open:
                in_use.estimates.append(estimate)

    def _wake(self) -> None:
        for go in list(self.waiting):
            if go in self.waiting:
                go()

    def _sweep(self) -> None:
        for name, in_use in list(self._in_use.items()):
            in_use.estimates = [estimate for estimate in in_use.estimates if now_ms() < estimate.usable_until]
            if now_ms() - in_use.used_at > _UNUSED_MS:
                self._in_use.pop(name).estimates = []
        self._drop_connections()
        self._sweeper = None
        if self._in_use or self._dialers:
            self._sweeper = asyncio.get_running_loop().call_later(_SWEEP_S, self._sweep)

    def _drop_connections(self) -> None:
        wanted = {estimate.route.node for in_use in self._in_use.values() for estimate in in_use.estimates}
        for node in self._dialers.keys() - wanted:
            if self.connections[node].is_idle:  # else a retired replica still owes answers
                del self.connections[node]
                self._dialers.pop(node).cancel()
