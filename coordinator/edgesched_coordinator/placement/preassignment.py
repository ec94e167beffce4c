"""Which waiting tasks have their first attempt recorded early, so that no device idles through a commit.

A preassigned task keeps its turn, and may still start elsewhere, with a commit of its own. To the
next coordinator, the preassignment spends a try only if its node says that it was sent.
"""

import math

from edgesched._protocol.advert import Device
from edgesched._spec import limits
from edgesched_coordinator.costs.model import Costs
from edgesched_coordinator.state.nodes import Slot
from edgesched_coordinator.tasks.state import TaskState

AHEAD = 16  # tasks of one service, at one slot
SOON_MS = 100.0
_SHORT_MS = 5.0


def may_choose_early(task: TaskState) -> bool:
    """It is on its first attempt, and no data comes to it or from it that another device would suit."""
    is_tied = task.attempts.dispatches or task.bound.blobs or task.graph.dependents
    return not is_tied and task.traits.preassignable


def may_preassign(task: TaskState) -> bool:
    """If the node is lost with the coordinator, it may have run uncounted. So the task must bear reruns."""
    return task.ledger.durable and task.spec.retries >= limits.DEFAULT_RETRIES and may_choose_early(task)


def is_short(task: TaskState, device: Device, costs: Costs) -> bool:
    """For a longer task, a commit is little, and choosing late is worth more."""
    return costs.run_ms(task, device, unmeasured_ms=math.inf) <= _SHORT_MS and not device.is_board


def is_flowing(slot: Slot, now: float) -> bool:
    """Whether those that wait there still have reason to."""
    for attempt in slot.node.attempts.values():
        if attempt.slot is slot and (now - attempt.started_at) * 1000 < SOON_MS:
            return True
    return False
