"""First attempts that are recorded while their tasks still wait, so that no device idles through a commit.

A booking binds nothing: its task keeps its turn, and may start elsewhere, with a commit of its own. To the
next coordinator it is an attempt that was recorded and perhaps never sent.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from edgesched._spec import limits

if TYPE_CHECKING:
    from edgesched._protocol.advert import Device
    from edgesched_coordinator.costs.model import Costs
    from edgesched_coordinator.state.nodes import Node, Slot
    from edgesched_coordinator.tasks.state import TaskState

AHEAD = 16  # tasks of one service, at one slot
SOON_MS = 100.0
_SHORT_MS = 5.0


@dataclass(slots=True, eq=False)
class Preassignment:
    node: Node
    number: int  # of the attempt
    dispatches: int  # the task's, with this one
    era: int  # in a later one, its row may have fewer copies than are due
    _copies: int | None = None
    _then: Callable[[int], None] | None = None

    def recorded(self, copies: int) -> None:
        self._copies = copies
        if self._then:
            self._then(copies)

    def once_recorded(self, then: Callable[[int], None]) -> None:
        if self._copies is None:
            self._then = then
        else:
            then(self._copies)


def standing_preassignment(task: TaskState) -> Preassignment | None:
    """A row from another coordinator may have overtaken it."""
    return (
        task.preassignment
        if task.preassignment and task.preassignment.dispatches == task.dispatches
        else None
    )


def usable_preassignment(task: TaskState, node: Node, era: int) -> Preassignment | None:
    preassignment = standing_preassignment(task)
    return (
        preassignment if preassignment and preassignment.node is node and preassignment.era == era else None
    )


def may_book(task: TaskState) -> bool:
    """If the node is lost with the coordinator, the booking counts as a try. So the task must have some."""
    spec = task.spec
    return (
        task.durable
        and not (task.dispatches or task.blobs or task.dependents)
        and spec.retries >= limits.DEFAULT_RETRIES
        and spec.kind != "model"
    )


def is_short(task: TaskState, device: Device, costs: Costs) -> bool:
    """For a longer task, a commit is little, and choosing late is worth more."""
    return not device.is_board and costs.is_measured(task, device) and costs.run_ms(task, device) <= _SHORT_MS


def is_flowing(slot: Slot, now: float) -> bool:
    """Whether those that wait there still have reason to."""
    attempts = slot.node.attempts.values()
    return any(one.slot is slot and (now - one.started_at) * 1000 < SOON_MS for one in attempts)
