"""Who is looking at the status page or the metrics, and what the coordinator has for them."""

import asyncio
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

import msgspec
from aiohttp import web

from edgesched._errors import TaskError, Unreachable
from edgesched._protocol.overview import Overview
from edgesched._protocol.records import Service
from edgesched._protocol.wire import GetOverview
from edgesched._sdk.connection import Connection
from edgesched._sdk.target import Target
from edgesched._security.credential import Credential
from edgesched_agent.http.logins import Logins
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.serving.node_serving import NodeServing
from edgesched_coordinator.cluster.registry import Registry

_FRESH_S = 1.0  # however many look, the coordinator is asked this often for each service and filter
_PATIENCE_S = 3.0  # well within a scrape's default timeout


class _Answer(NamedTuple):
    at: float
    overview: Overview | None


@dataclass
class Viewers:
    _node: LocalNode
    _operator: Credential
    _uplink: Uplink
    _registry: Registry
    _serving: NodeServing
    _logins: Logins

    def __post_init__(self) -> None:
        self._answers: dict[tuple[Service, bool, str], _Answer] = {}
        self._asking = asyncio.Lock()

    async def service(self, request: web.Request) -> Service:
        """Raises TaskError."""
        authorization = request.headers.get("Authorization", "")
        try:
            return await self._logins.service(authorization, request.remote)
        except TaskError:
            if self._serving.is_briefed or not authorization:
                raise
            raise TaskError("lost", "this agent has not reached a coordinator since it started") from None

    async def overview(
        self, viewer: Service, words: str = "", *, as_reporter: bool = False
    ) -> Overview | None:
        """With the tasks that have these `words`. Raises TaskError.

        None only `as_reporter`, if another node gives the mesh's metrics.
        """
        if as_reporter and self._coordinator_reports():
            return None
        key = (viewer, as_reporter, words)
        try:
            async with asyncio.timeout(_PATIENCE_S), self._asking:
                self._answers = {
                    k: one for k, one in self._answers.items() if monotonic() - one.at < _FRESH_S
                }
                if key not in self._answers:
                    request = GetOverview(
                        viewer.name, self._node.profile.name if as_reporter else None, words
                    )
                    overview = await self._ask(request)
                    self._answers[key] = _Answer(monotonic(), overview)
                return self._answers[key].overview
        except (TimeoutError, Unreachable):
            raise TaskError("lost", "the coordinator does not answer") from None

    def _coordinator_reports(self) -> bool:
        """Spares the coordinator a call from every node that is scraped."""
        coordinator = self._uplink.coordinator
        return coordinator != self._node.profile.addresses and any(
            profile.http_port and profile.addresses == coordinator for profile in self._registry.profiles()
        )

    async def _ask(self, request: GetOverview) -> Overview | None:
        """On a connection of its own, so that an agent which nobody looks at holds none."""
        if not self._uplink.coordinator:
            raise TaskError("lost", "this agent has no coordinator")
        async with Connection(Target(self._operator, (self._uplink.coordinator,)), _PATIENCE_S) as connection:
            answer = await connection.call(request, object, _PATIENCE_S)
        return None if answer is None else msgspec.convert(answer, Overview)
