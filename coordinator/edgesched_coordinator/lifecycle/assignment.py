"""What a node is sent, to run an attempt."""

from itertools import zip_longest

from msgspec.structs import replace

from edgesched._protocol.wire import Assign, Launch
from edgesched_coordinator.fairshare.conversion import limit_s
from edgesched_coordinator.placement.score import send_for
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Attempt


def assignments(leader: Attempt, cluster: ClusterState, now: float) -> list[Assign]:
    """One for each member, by rank."""
    if not leader.is_command:
        return [_assignment(leader, None, cluster, now)]
    entry, members = leader.entry, (leader, *leader.followers)
    holders, assigns = tuple(member.slot.node.holder() for member in members), []
    for rank, (member, packed) in enumerate(zip_longest(members, entry.career.checkpoints)):
        checkpoint = (
            send_for(packed.digest, packed.size_bytes, member.slot.node, cluster, now) if packed else None
        )
        assigns.append(_assignment(member, Launch(rank, holders, entry.starts, checkpoint), cluster, now))
    return assigns


def _assignment(attempt: Attempt, launch: Launch | None, cluster: ClusterState, now: float) -> Assign:
    entry, node, device = attempt.entry, attempt.slot.node, attempt.slot.device
    task = entry.task
    if task.debug:
        task = replace(task, timeout_s=limit_s(task, cluster.tariffs.policy))
    found = {
        ref: send_for(held.digest, held.size_bytes, node, cluster, now) for ref, held in entry.blobs.items()
    }
    if pick := cluster.programs.pick(entry, device):
        found[pick.variant.digest] = send_for(
            pick.variant.digest, pick.variant.size_bytes, node, cluster, now
        )
    budget_ms = None
    if entry.task.kind == "model" and entry.task.deadline_ms is not None:
        budget_ms = entry.task.deadline_ms - (now - entry.submitted_at) * 1000
    return Assign(
        attempt.number,
        entry.service.name,
        entry.account,
        device.id,
        attempt.demand,
        attempt.program,
        task,
        found,
        entry.service.account,
        entry.fingerprint,
        entry.dispatches,
        entry.attempts,
        pick.choice if pick else None,
        budget_ms,
        attempt.terms,
        launch,
    )
