"""Drains a node, or ends that."""

from edgesched._errors import TaskError
from edgesched._protocol.records import Drain, Service
from edgesched._protocol.wire import SetDrain
from edgesched._text import quoted, suggestion
from edgesched_agent.cluster.leader.leader import Leader
from edgesched_coordinator.tasks.permissions import require_operator


async def set_drain(leader: Leader, service: Service, request: SetDrain) -> str:
    require_operator(service, "drain or undrain a node")
    name, cluster = request.node, leader.scheduler.cluster
    await leader.gathered()
    if name not in cluster.nodes and (request.draining or name not in cluster.drains):
        raise TaskError("not_found", f"there is no node {quoted(name)}{suggestion(name, cluster.nodes)}")
    # Written even if nothing changes here: a node that is away may have a record that says otherwise.
    await leader.publish(Drain(name, request.draining))
    return name
