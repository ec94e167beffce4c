"""What a node is sent, to run an attempt."""

from itertools import zip_longest

from msgspec.structs import replace

from edgesched._protocol.wire import Assign, Launch
from edgesched_coordinator.fairshare.conversion import limit_s
from edgesched_coordinator.lifecycle import checkpoints
from edgesched_coordinator.placement.score import send_for
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Attempt


def assignments(leader: Attempt, cluster: ClusterState, now: float) -> list[Assign]:
    """One for each member, by rank."""
    if not leader.task.traits.batch:
        return [_assignment(leader, None, cluster, now)]
    task, members = leader.task, (leader, *leader.followers)
    holders, assigns = tuple(member.slot.node.holder() for member in members), []
    for rank, (member, packed) in enumerate(zip_longest(members, checkpoints.newest(cluster, task))):
        checkpoint = send_for(packed, member.slot.node, cluster, now) if packed else None
        fell_back = checkpoints.has_fallen_back(task, rank, packed)
        launch = Launch(rank, holders, task.attempts.starts, checkpoint, packed, fell_back)
        assigns.append(_assignment(member, launch, cluster, now))
    return assigns


def _assignment(attempt: Attempt, launch: Launch | None, cluster: ClusterState, now: float) -> Assign:
    task, node, device = attempt.task, attempt.slot.node, attempt.slot.device
    spec = task.spec
    if spec.debug:
        spec = replace(spec, timeout_s=limit_s(spec, cluster.tariffs.policy))
    found = {ref: send_for(held, node, cluster, now) for ref, held in task.bound.blobs.items()}
    if pick := cluster.programs.pick(task, device):
        found[pick.variant.digest] = send_for(pick.variant, node, cluster, now)
    budget_ms = None
    if task.traits.forwarded and task.spec.deadline_ms is not None:
        budget_ms = task.spec.deadline_ms - (now - task.submitted_at) * 1000
    return Assign(
        attempt.number,
        task.service.name,
        task.account,
        device.id,
        attempt.demand,
        attempt.program,
        spec,
        found,
        task.service.account,
        task.ledger.fingerprint,
        task.attempts.dispatches,
        task.attempts.count,
        pick.choice if pick else None,
        budget_ms,
        attempt.terms,
        launch,
        attempt.waited_ms,
        task.attempts.claim() if task.attempts.voters or len(task.attempts.records) > 1 else None,
        task.attempts.voters,
    )
