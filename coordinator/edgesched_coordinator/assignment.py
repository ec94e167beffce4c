"""What a node is sent, to run an attempt."""

from edgesched._wire import Assign
from edgesched_coordinator.nodes import Attempt
from edgesched_coordinator.score import Facts, send_for


def assignment(attempt: Attempt, facts: Facts, now: float) -> Assign:
    entry, node, device = attempt.entry, attempt.slot.node, attempt.slot.device
    found = {
        ref: send_for(held.digest, held.size_bytes, node, facts, now) for ref, held in entry.blobs.items()
    }
    if pick := facts.programs.pick(entry, device):
        found[pick.variant.digest] = send_for(pick.variant.digest, pick.variant.size_bytes, node, facts, now)
    budget_ms = None
    if entry.task.kind == "model" and entry.task.deadline_ms is not None:
        budget_ms = entry.task.deadline_ms - (now - entry.submitted_at) * 1000
    return Assign(
        attempt.number,
        entry.service.name,
        entry.account,
        device.id,
        entry.demand,
        attempt.program,
        entry.task,
        found,
        entry.service.account,
        entry.fingerprint,
        entry.dispatches,
        entry.attempts,
        pick.choice if pick else None,
        budget_ms,
    )
