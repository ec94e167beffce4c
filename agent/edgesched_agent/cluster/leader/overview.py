"""Answers an agent that serves the status page or metrics."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from edgesched._errors import TaskError
from edgesched._protocol.overview import Overview
from edgesched._protocol.records import Service
from edgesched._protocol.views import StatusView
from edgesched._protocol.wire import GetOverview
from edgesched._text import quoted
from edgesched_agent.cluster.leader.leader import Leader
from edgesched_coordinator.tasks.permissions import require_operator
from edgesched_coordinator.views.overview import overview_for, reporter, search

_SEARCHED_AT_ONCE = 256


async def overview(
    leader: Leader, asker: Service, request: GetOverview, get_status: Callable[[], Awaitable[object]]
) -> Overview | None:
    require_operator(asker, "see the mesh as another service does")
    await leader.gathered()  # or each failover would show nodes as down that are on their way
    viewer = leader.node.records.registry.service(request.viewer)
    if viewer is None or viewer.revoked:
        raise TaskError("not_found", f"the coordinator knows no service {quoted(request.viewer)}")
    if request.reporter not in (None, reporter(leader.scheduler.cluster)):
        return None
    found = []
    if request.filter:
        for index, task in enumerate(
            search(leader.scheduler, viewer, request.filter.lower(), time.monotonic())
        ):
            if task:
                found.append(task)
            if index % _SEARCHED_AT_ONCE == 0:
                await asyncio.sleep(0)
    status = await get_status()
    assert isinstance(status, StatusView)
    return overview_for(leader.scheduler, viewer, status, time.monotonic(), found)
