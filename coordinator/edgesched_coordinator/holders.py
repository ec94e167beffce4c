"""Which nodes new data goes to, and where a client should read data or logs from."""

from edgesched._data import Holding
from edgesched._errors import TaskError
from edgesched._task import Report
from edgesched._text import quoted, suggestion
from edgesched._wire import ChooseHolders, Holder, Located, LogPlace, LogPlaces
from edgesched_coordinator.entry import Entry
from edgesched_coordinator.score import Facts


def choose_holders(facts: Facts, request: ChooseHolders, client_node: str | None) -> list[Holder]:
    """The named node or else the client's, then those with the most room. Draining nodes come last."""
    up = [node for node in facts.nodes.values() if node.up]
    if request.node is not None:
        if request.node not in facts.nodes:
            hint = suggestion(request.node, facts.nodes)
            raise TaskError("not_found", f"there is no node {quoted(request.node)}{hint}")
        if not facts.nodes[request.node].up:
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


def locate(facts: Facts, holding: Holding, client_node: str | None) -> Located:
    """Only holders, not caches: a cache cannot tell whose data it has."""
    reader = client_node or facts.links.coordinator
    names = facts.catalog.holders(holding.ref)
    names.sort(key=lambda name: facts.links.fetch_ms(name, reader, holding.size_bytes))
    return Located(holding, tuple(facts.nodes[name].holder() for name in names))


def log_places(facts: Facts, entry: Entry, report: Report) -> LogPlaces:
    task = entry.task
    if task.kind != "command":
        raise TaskError("invalid", f"{quoted(task.id)} is of kind {task.kind}, and only commands have logs")

    def holder(name: str) -> Holder:
        node = facts.nodes.get(name)
        return node.holder() if node and node.up else Holder(name, ())

    places = tuple(LogPlace(stint.attempt, tuple(map(holder, stint.nodes))) for stint in entry.career.stints)
    return LogPlaces(entry.service.name, report, task.gang_size, places, entry.career.preemptions)
