"""Answers a scrape."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import ProcessCollector
from prometheus_client.exposition import generate_latest

from edgesched._errors import TaskError
from edgesched._protocol.overview import Overview
from edgesched_agent.http.logins import Logins
from edgesched_agent.http.metrics.mesh import add_mesh
from edgesched_agent.http.metrics.scrape import Scrape
from edgesched_agent.http.metrics.totals import Totals
from edgesched_agent.http.overviews import Overviews

_HEADERS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8", "Cache-Control": "no-store"}
_PROCESS = ProcessCollector(registry=None)


@dataclass
class Metrics:
    _name: str
    _add_node: Callable[[Scrape], None]
    _totals: Totals
    _logins: Logins
    _overviews: Overviews

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/metrics", self._scrape)]

    async def _scrape(self, request: web.Request) -> web.Response:
        viewer = await self._logins.caller(request)
        try:
            overview = await self._overviews.get(viewer, as_reporter=True)
        except TaskError:  # the node's own figures are wanted most when the mesh is in trouble
            overview = None
        scrape = Scrape()
        self._add_node(scrape)
        self._totals.add_to(scrape, viewer)
        reports = "Whether this scrape includes the mesh's metrics. One node's does."
        scrape.gauge("node_reports_mesh", reports, overview is not None, node=self._name)
        return web.Response(body=await asyncio.to_thread(self._text, scrape, overview), headers=_HEADERS)

    def _text(self, scrape: Scrape, overview: Overview | None) -> bytes:
        """Off the loop: a large mesh has thousands of series."""
        if overview:
            add_mesh(scrape, overview)
        return generate_latest(scrape) + generate_latest(_PROCESS)
