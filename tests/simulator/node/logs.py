"""A node's logs: only their names, which go where the real ring of nodes says."""

from __future__ import annotations

from typing import TYPE_CHECKING

from edgesched._protocol.wire import Neighbours
from edgesched_coordinator.node.log_copies import stands_in
from tests.simulator.timeline import Process

if TYPE_CHECKING:
    from tests.simulator.site import Site

Name = tuple[int, int]  # an attempt, and a rank
_RETRY_S = 1.0


class Logs:
    def __init__(self, site: Site, process: Process) -> None:
        self._site, self._process = site, process
        self._origins = site.disks[process.host].logs
        self._neighbours = Neighbours(None, None)

    def set_neighbours(self, neighbours: Neighbours) -> None:
        self._neighbours = neighbours
        self._send(neighbours, list(self._origins))

    def keep(self, name: Name, origin: str) -> None:
        """A log of its own that has ended, or a copy."""
        if name not in self._origins:
            self._origins[name] = origin
            if self._goes_on(origin):
                self._send(self._neighbours, [name])

    def _goes_on(self, origin: str) -> bool:
        before = self._neighbours.before
        return before is None or stands_in(self._process.host, before.node, origin)

    def _send(self, neighbours: Neighbours, names: list[Name]) -> None:
        if neighbours is not self._neighbours or neighbours.after is None:
            return
        site, unsent = self._site, []
        for name in names:
            to = neighbours.after if self._goes_on(origin := self._origins[name]) else neighbours.before
            agent = site.agents.get(to.node)
            if agent and agent.process.running and site.network.can_dial(self._process.host, to.node):
                agent.logs.keep(name, origin)
            else:
                unsent.append(name)
        if unsent:
            self._process.after(_RETRY_S, self._send, neighbours, unsent)
