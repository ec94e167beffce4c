"""Whether the mesh has what a task needs: its data, its kernel's file, its checkpoint and a device."""

from edgesched._errors import TaskError
from edgesched._protocol.data import Holding
from edgesched._protocol.records import Service
from edgesched._text import quoted
from edgesched_coordinator.lifecycle import checkpoints
from edgesched_coordinator.placement import binding
from edgesched_coordinator.placement.placement import Placement
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.tasks.state import TaskState

_CHECKPOINT_PAUSE_S = 5.0
_OTHER_RANKS_S = 30.0


class _NotYet(Exception):
    """The data is missing, but a node that may hold it could still return."""


def look_up(cluster: ClusterState, service: Service, ref: str) -> Holding:
    """Another account's data is as absent as data that never was."""
    holding = cluster.catalog.holding(ref)
    if holding and service.reaches(holding.account):
        return holding
    known = cluster.catalog.known(ref, 0.0)
    if (known is None or service.reaches(known.account)) and (down := _may_hold(cluster, ref)):
        names = ", ".join(down[:8])
        raise TaskError("data_lost", f"no node that is up holds {quoted(ref)}; down: {names}")
    raise TaskError("not_found", f"there is no data {quoted(ref)}; it may have expired or been deleted")


def data_awaited_until(cluster: ClusterState, ref: str) -> float:
    """Until when a node that is restarting may bring the ref back. 0 if there is no need to wait."""
    catalog = cluster.catalog
    if catalog.holding(ref):
        return 0.0
    waits = map(cluster.data_awaited_until, _may_hold(cluster, ref))
    is_deleted = catalog.spread(ref) is None and catalog.deleted_up_to(ref) >= 0
    return max([0.0 if is_deleted else cluster.expects_nodes_until(), *waits])


def _may_hold(cluster: ClusterState, ref: str) -> list[str]:
    """The nodes that are down, and held the ref when they left or have not been seen by this coordinator."""
    catalog = cluster.catalog
    if spread := catalog.spread(ref):
        return sorted(spread.holders)
    if catalog.deleted_up_to(ref) >= 0:
        return []
    return sorted(name for name, node in cluster.nodes.items() if not node.up and name not in catalog.seen)


def check(
    cluster: ClusterState, placement: Placement, task: TaskState, now: float, *, accepted: bool = False
) -> bool:
    """Whether a blocked task can be queued. Raises TaskError if it never could."""

    def find(ref: str) -> Holding:
        if now < data_awaited_until(cluster, ref):
            raise _NotYet
        return look_up(cluster, task.service, ref)

    ready = not task.graph.awaited
    if ready:
        try:
            binding.bind_data(task, find)
        except _NotYet:
            ready = False
        except TaskError as error:
            if accepted and error.code == "not_found":  # it was accepted with that data
                raise TaskError("data_lost", error.message) from None
            raise
    binding.measure(task)
    binding.rule_out(task, cluster)
    if refusal := placement.refusal(task):
        raise refusal
    if ready and placement.lacks_file(task):
        if now < cluster.expects_nodes_until():
            return False
        name = quoted(task.spec.entry)
        raise TaskError("data_lost", f"no node that is up holds the file of the kernel {name}; add it again")
    if ready and checkpoints.is_lacking(cluster, task):
        if now < awaited_until(cluster, task):
            return False
        if checkpoints.fall_back(cluster, task):
            return True
        # Both its holders may be well, beyond a partition, and a failure here would stop the task there too.
        if any(task.attempts.history.copied) and not all(node.up for node in cluster.nodes.values()):
            task.attempts.fits_by = now + _CHECKPOINT_PAUSE_S
            return False
        raise TaskError("data_lost", "no node that is up holds the task's checkpoint")
    return ready


def awaited_until(cluster: ClusterState, task: TaskState) -> float:
    """How long a task that is not ready waits for a node to come back with what it lacks."""
    data = (data_awaited_until(cluster, arg.ref) for arg in task.spec.args if arg.ref)
    return max(cluster.expects_nodes_until(), checkpoints.awaited_until(cluster, task), *data)


def awaits_other_ranks(cluster: ClusterState, task: TaskState, now: float) -> bool:
    """Whether members of its last gang, which may have lost rank 0, could still be saving checkpoints."""
    attempts = task.attempts
    nodes = (cluster.nodes.get(name) for run in attempts.history.runs[-1:] for name in run.nodes[1:])
    if any(one.task is task for node in nodes if node for one in node.attempts.values()):
        attempts.ranks_by = attempts.ranks_by or now + _OTHER_RANKS_S
        if now < attempts.ranks_by:
            return True
    attempts.ranks_by = 0.0
    return False
