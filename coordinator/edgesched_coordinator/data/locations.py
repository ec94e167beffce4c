"""Which nodes new data goes to, and where a client should read data or logs from."""

from edgesched._errors import TaskError
from edgesched._protocol.data import Holding
from edgesched._protocol.wire import ChooseHolders, Holder, Located, LogPlace, LogPlaces
from edgesched._spec.task import Report
from edgesched._text import quoted, suggestion
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.tasks.state import TaskState


def choose_holders(cluster: ClusterState, request: ChooseHolders, client_node: str | None) -> list[Holder]:
    """The named node or else the client's, then those with the most room. Draining nodes come last."""
    up = [node for node in cluster.nodes.values() if node.up]
    if request.node is not None:
        if request.node not in cluster.nodes:
            hint = suggestion(request.node, cluster.nodes)
            raise TaskError("not_found", f"there is no node {quoted(request.node)}{hint}")
        if not cluster.nodes[request.node].up:
            raise TaskError("unplaceable", f"the node {request.node} is down")
    if request.copies < 1:
        raise TaskError("invalid", f"copies must be at least 1, not {request.copies}")
    if request.copies > len(up) and not request.or_fewer:
        raise TaskError("unplaceable", f"{request.copies} copies need as many nodes, and {len(up)} are up")
    up.sort(
        key=lambda node: (
            node.name != request.node,
            node.load.disk_free_bytes < request.size_bytes,
            node.draining,
            node.name != client_node,
            -node.load.disk_free_bytes,
            node.name,
        )
    )
    return [node.holder() for node in up[: request.copies]]


def locate(cluster: ClusterState, holding: Holding, client_node: str | None) -> Located:
    """Only holders, not caches: a cache cannot tell whose data it has."""
    reader = client_node or cluster.links.coordinator
    names = cluster.catalog.holders(holding.ref)
    names.sort(key=lambda name: cluster.links.fetch_ms(name, reader, holding.size_bytes))
    return Located(holding, tuple(cluster.nodes[name].holder() for name in names))


def log_places(cluster: ClusterState, task: TaskState, report: Report) -> LogPlaces:
    spec = task.spec
    if not spec.traits.batch:
        raise TaskError("invalid", f"{quoted(spec.id)} is of kind {spec.kind}, and only commands have logs")

    def holder(name: str) -> Holder:
        node = cluster.nodes.get(name)
        return node.holder() if node and node.up else Holder(name, ())

    places = tuple(LogPlace(run.attempt, tuple(map(holder, run.nodes))) for run in task.attempts.history.runs)
    return LogPlaces(task.service.name, report, spec.gang_size, places, task.attempts.history.preemptions)
