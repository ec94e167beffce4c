"""A task's phases, and the one table of the steps between them."""

from typing import Literal

from edgesched._spec.task import Report
from edgesched_coordinator.tasks.state import Phase, TaskState

Step = Literal["ready", "adopt", "end", "start", "park", "strand", "requeue", "block"]

TRANSITIONS: dict[tuple[Phase, Step], Phase] = {
    # blocked: waits for other tasks, or for a node to return with its data or its attempt. It begins here.
    ("blocked", "ready"): "queued",  # it has all that it needs
    ("blocked", "adopt"): "running",  # a node reports an attempt that another coordinator sent
    ("blocked", "end"): "done",  # in any state; a task in another phase is blocked first
    # queued: waits for any device that fits.
    ("queued", "start"): "running",  # it is given a device
    ("queued", "park"): "parked",  # a busy device is its quickest way to a result
    ("queued", "strand"): "stranded",  # no node that could run it is up
    ("queued", "block"): "blocked",  # it must wait after all, or is about to end
    # parked: waits for one device in particular.
    ("parked", "requeue"): "queued",  # that device is free, or the choice is to be made again
    # stranded: waits for a node that is down or draining.
    ("stranded", "requeue"): "queued",  # the nodes have changed, or it is about to end
    # running: has an attempt, which is sent to its node once the ledger has it.
    ("running", "block"): "blocked",  # the attempt is over, lost or no longer wanted
    # done: has its report, and never changes again.
}


def take(task: TaskState, step: Step) -> None:
    """Raises KeyError for a step that the table does not allow."""
    task.phase = TRANSITIONS[task.phase, step]


def end(task: TaskState, report: Report, now: float) -> None:
    take(task, "end")
    task.report, task.ended_at = report, now
