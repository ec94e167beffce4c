"""What placement and fair share decide. They yield these one by one, and the lifecycle carries each out."""

from collections.abc import Sequence

from msgspec import Struct

from edgesched._protocol.wire import Demand
from edgesched_coordinator.state.nodes import Attempt, Slot
from edgesched_coordinator.tasks.state import TaskState

Place = tuple[Slot, Demand]


class StartTask(Struct, frozen=True):
    task: TaskState
    slot: Slot


class StartJob(Struct, frozen=True):
    task: TaskState
    places: Sequence[Place]  # one for each member of its gang


class Preassign(Struct, frozen=True):
    """Record now the attempt that a parked task will soon make there."""

    task: TaskState
    slot: Slot


class PreemptAttempt(Struct, frozen=True):
    attempt: Attempt


Decision = StartTask | StartJob | Preassign | PreemptAttempt
