"""The coordinator's record of one task, in parts that each have one owner.

Any module may read any part. Only the owner that `TaskState` names may write it, and
`tests/coordinator/tasks/test_ownership.py` checks that. Nothing here points at a node:
`ClusterState` knows on which slot a task waits or runs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from msgspec import Struct

from edgesched._errors import Failure
from edgesched._protocol.advert import Device
from edgesched._protocol.data import Holding
from edgesched._protocol.records import Service
from edgesched._protocol.wire import Demand
from edgesched._spec.kinds import Traits
from edgesched._spec.task import Report, State, Task, Timings, program_key
from edgesched_coordinator.events import Key
from edgesched_coordinator.tasks.attempts import TaskAttempts

Phase = Literal["blocked", "queued", "parked", "stranded", "running", "done"]  # see transitions.py
# Why a task did not simply wait its turn for the device with the best score.
Basis = Literal["warm_up", "trial", "recheck", "same_image", "fair_share"]
AccountOrder = tuple[tuple[float, ...], str]  # the lowest goes first; and the account's name


@dataclass(slots=True, eq=False)
class Share:
    """A service's turns at the devices. Of those that are level, the one with the fewest is next."""

    LEVEL: ClassVar[AccountOrder] = ((0,), "")

    turns: int = 0
    account_order: Callable[[float], AccountOrder] | None = None  # of its account, at a time; None is level


class Score(Struct, frozen=True, order=True, gc=False):
    """A task's predicted time on one device."""

    total_ms: float
    device: str
    terms_ms: dict[str, float]  # by their names in `placement.score.TERMS`


class Binding(Struct, eq=False):
    """What a task reads and how large it is, known once its refs are bound to data."""

    blobs: dict[str, Holding] = {}
    demand: Demand = Demand(0, 0, 0, 0)
    inline_bytes: int = 0
    output_bytes: int = 0  # but for those that it keeps
    kept_bytes: int = 0
    inline_buffer_bytes: int = 0
    largest_bytes: int = 0
    work: int = 1
    exceeded: dict[int, str] = {}  # the variants that cannot take it, and why
    needs_card: bool = False  # a program that asks for a GPU, where a card could run it: no integrated one


class Graph(Struct, eq=False):
    """Its dependencies, both ways."""

    awaited: set[str] = set()  # ids of unfinished tasks that it needs
    fingerprints: dict[str, bytes] = {}  # by id: how those of the tasks that it was accepted against begin
    earlier: list[TaskState] = []  # those that were unfinished, for as long as it waits
    dependents: list[TaskState] = []


class Queueing(Struct, eq=False):
    """Its place in line, and the last decision on where it should run."""

    order: tuple[float, ...]  # within its service, the lowest first: -priority, a time, a unique number
    own_ms: float = 0.0  # in a graph: its typical time,
    path_ms: float = 0.0  # and that of the longest chain that starts with it
    key: Hashable = None  # of its queue, once worked out
    ticket: int = 0  # tells its place in that queue from those that it has left
    share: Share = Share()
    parked_on: Device | None = None
    parked_ms: float = 0.0  # how long it will keep that device from the tasks behind it
    scores: Sequence[Score] = ()  # the best first
    basis: Basis | None = None
    weighed: bool = False  # whether it has counted towards a warm-up or a trial
    passed_at: float | None = None  # when a later task first took a board ahead of it


class Durability(Struct, eq=False):
    """How the ledger holds it, and so what its service may be told."""

    fingerprint: bytes  # of the task as submitted
    size_bytes: int
    durable: bool = True
    is_fresh: bool = False  # its id was drawn at random, so no other task has it
    recovered: bool = False  # from another coordinator, which may have accepted it
    copies: int | None = None  # set once its service may be told that it is accepted
    told: bool = False  # set once its service may be told how it ended
    confirming: bool = False  # an announcement has been asked for


@dataclass(slots=True, eq=False)
class TaskState:
    # As submitted. These never change.
    service: Service
    account: str
    submitted_at: float
    client_node: str | None
    key: Key = field(init=False)
    traits: Traits = field(init=False)
    program: str = field(init=False)

    # Owned by placement/binding.py, which also puts data into the spec, and drops it at the end.
    spec: Task
    bound: Binding = field(default_factory=Binding, kw_only=True)

    queue: Queueing  # owned by placement/
    ledger: Durability  # owned by ledger/

    # Owned by lifecycle/.
    graph: Graph = field(default_factory=Graph)
    attempts: TaskAttempts = field(default_factory=TaskAttempts)

    # Owned by tasks/transitions.py.
    phase: Phase = "blocked"
    report: Report | None = None
    ended_at: float = 0.0

    def __post_init__(self) -> None:
        self.key = self.service.name, self.spec.id
        self.traits, self.program = self.spec.traits, program_key(self.spec)

    @property
    def device(self) -> Device | None:
        """Where it runs or is parked."""
        return self.attempts.device or self.queue.parked_on

    def report_as(self, state: State, error: Failure | None = None, timings: Timings | None = None) -> Report:
        """With the node and device of its attempt, if it has one."""
        device = self.attempts.device.id if self.attempts.device else None
        node = device and device.partition("/")[0]
        return Report(self.spec.id, state, node, device, self.attempts.starts, (), timings, error)


def waiting_reason(task: TaskState) -> str | None:
    """Why it is not running, in words for its service."""
    if task.phase in ("running", "done"):
        return None
    if task.graph.awaited:
        return f"waiting for {', '.join(sorted(task.graph.awaited)[:4])} to succeed"
    if task.phase == "blocked" and task.attempts.waits_for:
        return task.attempts.waits_for
    if task.phase == "blocked" and task.attempts.held_until:
        return "held until power is cleaner or cheaper"
    if task.phase == "blocked":
        return "waiting for a node to come back with its data, or to make room"
    if task.traits.batch:
        return (
            "preempted, and waiting for another turn"
            if task.attempts.history.preemptions
            else "waiting for its turn"
        )
    if task.traits.forwarded:
        if task.phase == "stranded":
            return f"waiting for a replica of {task.spec.entry} that it may use"
        return f"every node with a replica of {task.spec.entry} has its fill of model tasks"
    if task.phase == "stranded":
        return "every node that could run it is down or draining"
    if (device := task.queue.parked_on) and device.is_board and task.queue.passed_at is not None:
        return f"waiting for {device.id}, which first runs the tasks that want the image it holds"
    if device:
        return f"waiting for {device.id}, which is busy but the quickest way to a result"
    return "every device that could run it is busy"
