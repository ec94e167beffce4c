"""Asks the coordinator for what the status page and the metrics show."""

import asyncio
from dataclasses import dataclass

import msgspec

from edgesched._errors import TaskError, Unreachable
from edgesched._protocol.overview import Overview
from edgesched._protocol.records import Service
from edgesched._protocol.wire import GetOverview
from edgesched._sdk.connection import Connection
from edgesched._sdk.target import Target
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.uplink import Uplink
from edgesched_coordinator.cluster.registry import Registry

_FRESH_S = 1.0  # however many look, the coordinator is asked this often for each service and filter
_TIMEOUT_S = 3.0  # well within a scrape's default timeout


@dataclass
class Overviews:
    _node: LocalNode
    _uplink: Uplink
    _registry: Registry

    def __post_init__(self) -> None:
        self._answers: dict[tuple[Service, GetOverview], Overview | None] = {}
        self._asking = asyncio.Lock()

    async def get(self, viewer: Service, words: str = "", *, as_reporter: bool = False) -> Overview | None:
        """With the tasks that have these `words`. Raises TaskError.

        None only `as_reporter`, if another node gives the mesh's metrics.
        """
        if as_reporter and self._coordinator_reports():
            return None
        request = GetOverview(viewer.name, self._node.profile.name if as_reporter else None, words)
        try:
            async with asyncio.timeout(_TIMEOUT_S), self._asking:
                if (key := (viewer, request)) not in self._answers:
                    self._answers[key] = await self._ask(request)
                    asyncio.get_running_loop().call_later(_FRESH_S, self._answers.pop, key)
                return self._answers[key]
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
        async with Connection(
            Target(self._node.operator, (self._uplink.coordinator,)), _TIMEOUT_S
        ) as connection:
            answer = await connection.call(request, object, _TIMEOUT_S)
        return None if answer is None else msgspec.convert(answer, Overview)
