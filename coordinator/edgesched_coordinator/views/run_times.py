"""How long each device would take over a task that is only sketched: what the SDK splits an array by."""

from collections.abc import Callable

from edgesched._protocol.data import Holding
from edgesched._protocol.records import Service
from edgesched._protocol.views import ForecastView
from edgesched._spec.dtypes import size_bytes
from edgesched._spec.task import Task, program_key
from edgesched_coordinator.lifecycle import binding
from edgesched_coordinator.placement import feasibility
from edgesched_coordinator.placement.score import score
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.tasks.permissions import account_for
from edgesched_coordinator.tasks.state import TaskState

_MOST_DEVICES = 64


def forecast(
    cluster: ClusterState,
    service: Service,
    task: Task,
    look_up: Callable[[str], Holding],
    client_node: str | None,
    now: float,
) -> list[ForecastView]:
    """The quickest first. A ref with a shape stands for an array that the client has yet to send."""
    account = account_for(service, task)
    entry = TaskState(service, account, task, b"", 0, (0, 0), now, client_node, program_key(task))
    unsent: dict[str, Holding] = {}
    for arg in task.args:
        if arg.ref and arg.dtype and arg.shape is not None and cluster.catalog.holding(arg.ref) is None:
            size = size_bytes(arg.dtype, arg.shape)
            unsent[arg.ref] = Holding(arg.ref, account, arg.ref, size, arg.dtype, arg.shape)
    unsent_bytes = sum(held.size_bytes for held in unsent.values())
    binding.bind_data(entry, lambda ref: unsent.get(ref) or look_up(ref))
    binding.measure(entry)
    entry.needs_card = feasibility.needs_card(entry, cluster.nodes.values())
    cluster.programs.rule_out(entry)
    slots = [
        slot
        for node in cluster.nodes.values()
        for slot in feasibility.slots_for(entry, node)
        if feasibility.mismatch(entry, slot, cluster.programs) is None
        and feasibility.shortfall(entry, slot) is None
    ]
    if not slots:
        raise feasibility.refusal(entry, cluster.nodes.values(), cluster.programs)
    views = []
    for slot in slots:
        if slot.node.up and not slot.node.draining and not slot.quarantine.is_aside(now):
            predicted = score(entry, slot, cluster, now)
            # A build is paid once, and would keep a device out of every call. An image may be paid each time.
            total_ms = predicted.total_ms - (0.0 if slot.device.is_board else predicted.term("warmup"))
            total_ms += cluster.links.carry_ms(
                client_node or cluster.links.coordinator, slot.node.name, unsent_bytes
            )
            needs = {"node": slot.node.name} if slot.host else {"device_id": slot.device.id}
            views.append(
                ForecastView(slot.device.id, needs, total_ms, cluster.costs.is_measured(entry, slot.device))
            )
    return sorted(views, key=lambda view: view.total_ms)[:_MOST_DEVICES]
