"""Answers an agent that serves the status page or metrics."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from edgesched._errors import TaskError
from edgesched._overview import Overview
from edgesched._records import Service
from edgesched._text import quoted
from edgesched._views import StatusView
from edgesched._wire import GetOverview
from edgesched_agent.hub.hub import Hub
from edgesched_coordinator.overview import overview_for, reporter, search
from edgesched_coordinator.rights import require_operator

_SEARCHED_AT_ONCE = 256


async def overview(
    hub: Hub, asker: Service, request: GetOverview, get_status: Callable[[], Awaitable[object]]
) -> Overview | None:
    require_operator(asker, "see the mesh as another service does")
    await hub.gathered()  # or each failover would show nodes as down that are on their way
    viewer = hub.node.records.registry.service(request.viewer)
    if viewer is None or viewer.revoked:
        raise TaskError("not_found", f"the coordinator knows no service {quoted(request.viewer)}")
    if request.reporter not in (None, reporter(hub.scheduler.facts)):
        return None
    found = []
    if request.filter:
        for index, entry in enumerate(
            search(hub.scheduler, viewer, request.filter.lower(), time.monotonic())
        ):
            if entry:
                found.append(entry)
            if index % _SEARCHED_AT_ONCE == 0:
                await asyncio.sleep(0)
    status = await get_status()
    assert isinstance(status, StatusView)
    return overview_for(hub.scheduler, viewer, status, time.monotonic(), found)
