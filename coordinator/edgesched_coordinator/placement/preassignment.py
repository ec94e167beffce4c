"""Which waiting tasks have their first attempt recorded early, so that no device idles through a commit.

A preassigned task keeps its turn, and may still start elsewhere, with a commit of its own. To the
next coordinator, the preassignment spends a try only if its node says that it was sent.
"""

from edgesched._protocol.advert import Device
from edgesched._spec import limits
from edgesched_coordinator.costs.model import Costs
from edgesched_coordinator.state.nodes import Slot
from edgesched_coordinator.tasks.state import TaskState

AHEAD = 16  # tasks of one service, at one slot
SOON_MS = 100.0
_SHORT_MS = 5.0


def may_preassign(task: TaskState) -> bool:
    """If the node is lost with the coordinator, it may have run uncounted. So the task must bear reruns."""
    return (
        task.ledger.durable
        and not (task.attempts.dispatches or task.bound.blobs or task.graph.dependents)
        and task.spec.retries >= limits.DEFAULT_RETRIES
        and task.traits.preassignable
    )


def is_short(task: TaskState, device: Device, costs: Costs) -> bool:
    """For a longer task, a commit is little, and choosing late is worth more."""
    return not device.is_board and costs.is_measured(task, device) and costs.run_ms(task, device) <= _SHORT_MS


def is_flowing(slot: Slot, now: float) -> bool:
    """Whether those that wait there still have reason to."""
    for attempt in slot.node.attempts.values():
        if attempt.slot is slot and (now - attempt.started_at) * 1000 < SOON_MS:
            return True
    return False
