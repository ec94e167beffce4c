"""How long each device would take over a task that is only sketched: what the SDK splits an array by."""

from edgesched._protocol.data import Holding
from edgesched._protocol.records import Service
from edgesched._protocol.views import ForecastView
from edgesched._spec.dtypes import size_bytes
from edgesched._spec.task import Task
from edgesched_coordinator.deployments.candidates import is_open
from edgesched_coordinator.lifecycle.inputs import look_up
from edgesched_coordinator.placement import binding, feasibility
from edgesched_coordinator.placement.score import score
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.tasks.permissions import account_for
from edgesched_coordinator.tasks.state import Durability, Queueing, TaskState

_MOST_DEVICES = 64


def forecast(
    cluster: ClusterState, service: Service, spec: Task, client_node: str | None, now: float
) -> list[ForecastView]:
    """The quickest first. A ref with a shape stands for an array that the client has yet to send."""
    account = account_for(service, spec)
    task = TaskState(service, account, now, client_node, spec, Queueing((0, 0)), Durability(b"", 0))
    unsent: dict[str, Holding] = {}
    for arg in spec.args:
        if arg.ref and arg.dtype and arg.shape is not None and cluster.catalog.holding(arg.ref) is None:
            size = size_bytes(arg.dtype, arg.shape)
            unsent[arg.ref] = Holding(arg.ref, account, arg.ref, size, arg.dtype, arg.shape)
    unsent_bytes = sum(held.size_bytes for held in unsent.values())
    binding.bind_data(task, lambda ref: unsent.get(ref) or look_up(cluster, service, ref))
    binding.measure(task)
    binding.rule_out(task, cluster)
    slots = [slot for node in cluster.nodes.values() for slot in feasibility.slots_for(task, node)]
    slots = [slot for slot in slots if not feasibility.why_unfit(task, slot, cluster.programs)]
    if not slots:
        raise feasibility.refusal(task, cluster.nodes.values(), cluster.programs)
    views, sender = [], client_node or cluster.links.coordinator
    for slot in (slot for slot in slots if is_open(slot.node) and not slot.quarantine.is_aside(now)):
        predicted, device = score(task, slot, cluster, now), slot.device
        # A build is paid once, and would keep a device out of every call. An image may be paid each time.
        total_ms = predicted.total_ms - (0.0 if device.is_board else predicted.terms_ms["warmup"])
        total_ms += cluster.links.carry_ms(sender, slot.node.name, unsent_bytes)
        needs = {"node": slot.node.name} if slot.host else {"device_id": device.id}
        views.append(ForecastView(device.id, needs, total_ms, cluster.costs.is_measured(task, device)))
    return sorted(views, key=lambda view: view.total_ms)[:_MOST_DEVICES]
