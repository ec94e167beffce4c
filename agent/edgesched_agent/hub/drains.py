"""Drains a node, or ends that."""

from edgesched._errors import TaskError
from edgesched._records import Drain, Service
from edgesched._text import quoted, suggestion
from edgesched._wire import SetDrain
from edgesched_agent.hub.hub import Hub
from edgesched_coordinator.rights import require_operator


async def set_drain(hub: Hub, service: Service, request: SetDrain) -> str:
    require_operator(service, "drain or undrain a node")
    name, facts = request.node, hub.scheduler.facts
    await hub.gathered()
    if name not in facts.nodes and (request.draining or name not in facts.drains):
        raise TaskError("not_found", f"there is no node {quoted(name)}{suggestion(name, facts.nodes)}")
    # Written even if nothing changes here: a node that is away may have a record that says otherwise.
    await hub.publish(Drain(name, request.draining))
    hub.models.plan()
    return name
