"""The coordinator's record of one task, and the steps that it may take."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from msgspec.structs import replace

from edgesched._protocol.commands import NO_HISTORY, AttemptHistory, AttemptNodes
from edgesched._protocol.data import Holding
from edgesched._protocol.records import Service
from edgesched._protocol.wire import Demand
from edgesched._spec import limits
from edgesched._spec.task import Report, Task
from edgesched_coordinator.tasks.dispatch_history import DispatchHistory

if TYPE_CHECKING:
    from edgesched_coordinator.placement.score import Score
    from edgesched_coordinator.state.nodes import Attempt, Slot
    from edgesched_coordinator.tasks.preassignment import Preassignment

Phase = Literal["blocked", "queued", "parked", "stranded", "running", "done"]
# Why a task did not simply wait its turn for the device with the best score.
Motive = Literal["warming", "trial", "retrial", "grouped", "allotted"]
Standing = tuple[tuple[float, ...], str]  # the lowest goes first; and the account's name

_NEXT: dict[Phase, tuple[Phase, ...]] = {
    "blocked": ("queued", "done"),  # waits for other tasks, or for a node with its data or its attempt
    "queued": ("parked", "stranded", "running", "blocked", "done"),  # waits for any device that fits
    "parked": ("queued", "done"),  # waits for one device in particular
    "stranded": ("queued", "done"),  # fits only nodes that are down
    "running": ("blocked", "done"),
    "done": (),
}
_NOTHING = Demand(0, 0, 0, 0)


@dataclass(slots=True, eq=False)
class Share:
    """A service's turns at the devices. Of those that stand level, the one with the fewest is next."""

    LEVEL: ClassVar[Standing] = ((0,), "")

    turns: int = 0
    standing: Callable[[], Standing] | None = None  # of its account; None is level


_NO_SHARE = Share()


class Consumer(NamedTuple):
    """A task that will read another's outputs."""

    size_bytes: int
    places: list[
        tuple[Slot, float]
    ]  # each with how much longer it takes there than at the best, but for these


@dataclass(slots=True, eq=False)
class TaskState:
    service: Service
    account: str
    spec: Task  # its arguments and source are dropped when it ends
    fingerprint: bytes  # of the task as submitted
    size_bytes: int
    order: tuple[float, ...]  # within its service, the lowest first: -priority, a time, a unique number
    submitted_at: float
    client_node: str | None
    program: str
    phase: Phase = "blocked"
    awaited: set[str] = field(default_factory=set)  # ids of unfinished tasks that it needs
    dependents: list[TaskState] = field(default_factory=list)
    earlier: list[TaskState] = field(
        default_factory=list
    )  # those that were unfinished, for as long as it waits
    own_ms: float = 0.0  # in a graph: its typical time,
    path_ms: float = 0.0  # and that of the longest chain that starts with it
    heirs: tuple[Consumer, ...] = ()  # only while it is being scored

    # Known once its refs are bound.
    blobs: dict[str, Holding] = field(default_factory=dict)
    demand: Demand = _NOTHING
    inline_bytes: int = 0
    output_bytes: int = 0  # but for those that it keeps
    kept_bytes: int = 0
    inline_buffer_bytes: int = 0
    largest_bytes: int = 0
    work: int = 1
    exceeded: dict[int, str] = field(default_factory=dict)  # the variants that cannot take it, and why
    needs_card: bool = False  # a program that asks for a GPU, where a card could run it: no integrated one
    lane: Hashable = None  # fit.lane_key, once worked out

    queued_at: float = 0.0  # when it first could have started
    held_until: float = 0.0  # for cleaner or cheaper power
    share: Share = _NO_SHARE
    ticket: int = 0  # tells its place in a lane from those that it has left
    failed_on: tuple[Slot, ...] = ()
    slot: Slot | None = None  # where it is parked or runs
    parked_ms: float = 0.0
    scores: list[Score] = field(default_factory=list)  # of the last decision, the best first
    motive: Motive | None = None
    weighed: bool = False  # whether it has counted towards a warm-up or a trial
    passed_at: float | None = None  # when a later task first took a board ahead of it
    preassignment: Preassignment | None = None
    attempt: Attempt | None = None
    attempts: int = 0  # but for those that were preempted
    dispatches: int = 0  # never falls, as attempts does when one turns out not to have started
    dispatch_history: DispatchHistory = field(default_factory=DispatchHistory)
    history: AttemptHistory = NO_HISTORY
    report: Report | None = None
    ended_at: float = 0.0

    durable: bool = True
    inherited: bool = False  # from another coordinator, which may have accepted it
    fits_by: float = 0.0  # until then, the node that it was accepted for may be one that is not known yet
    restores_by: float = 0.0  # once its checkpoint could not be fetched: until when that is tried again
    copies: int | None = None  # set once its service may be told that it is accepted
    told: bool = False  # set once its service may be told how it ended
    confirming: bool = False

    @property
    def key(self) -> tuple[str, str]:
        return self.service.name, self.spec.id

    @property
    def starts(self) -> int:
        return self.attempts + self.history.preemptions

    def note_run(self, run: AttemptNodes) -> None:
        if run not in self.history.runs:
            runs = (*self.history.runs, run)[-limits.LOGGED_ATTEMPTS :]
            self.history = replace(self.history, runs=runs, devices=())

    def note_devices(self, attempt: int, devices: Iterable[str]) -> None:
        """Some that an attempt holds. Those of any but the latest are not kept."""
        if self.history.runs and (run := self.history.runs[-1]).attempt == attempt:
            ranks = {node: rank for rank, node in enumerate(run.nodes)}
            held = list(dict.fromkeys((*self.history.devices, *devices)))
            held.sort(key=lambda device: ranks.get(device.partition("/")[0], 0))
            self.history = replace(self.history, devices=tuple(held))

    def undo_attempt(self) -> None:
        """The last one turns out never to have started."""
        self.attempts -= 1
        self.dispatch_history.close()
        if self.history.runs:
            self.history = replace(self.history, runs=self.history.runs[:-1], devices=())

    def enter(self, phase: Phase) -> None:
        assert phase in _NEXT[self.phase], f"task {self.spec.id}: {self.phase} -> {phase}"
        self.phase = phase


def waiting_reason(task: TaskState) -> str | None:
    if task.phase in ("running", "done"):
        return None
    if task.awaited:
        return f"waiting for {', '.join(sorted(task.awaited)[:4])} to succeed"
    if task.phase == "blocked" and task.dispatch_history.node:
        return f"waiting for {task.dispatch_history.node}, which was running it, to come back"
    if task.phase == "blocked" and task.held_until:
        return "held until power is cleaner or cheaper"
    if task.phase == "blocked":
        return "waiting for a node to come back with its data, or to make room"
    if task.spec.kind == "command":
        return (
            "preempted, and waiting for another turn" if task.history.preemptions else "waiting for its turn"
        )
    if task.spec.kind == "model":
        if task.phase == "stranded":
            return f"waiting for a replica of {task.spec.entry} that it may use"
        return f"every node with a replica of {task.spec.entry} has its fill of model tasks"
    if task.phase == "stranded":
        return "every node that could run it is down or draining"
    if task.slot and task.slot.board and task.passed_at is not None:
        return f"waiting for {task.slot.device.id}, which first runs the tasks that want the image it holds"
    if task.slot:
        return f"waiting for {task.slot.device.id}, which is busy but the quickest way to a result"
    return "every device that could run it is busy"
