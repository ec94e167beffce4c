"""A task's attempts: those that are over, the present one, and when the next may start."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import zip_longest

from msgspec import Struct, field
from msgspec.structs import replace

from edgesched._protocol.advert import Device
from edgesched._protocol.commands import NO_HISTORY, AttemptHistory, AttemptNodes, Checkpoint
from edgesched._spec import limits
from edgesched_coordinator.tasks.dispatch_history import DispatchHistory, Mark

# Coordinators number attempts upwards from random starts, which are further apart than this.
TERM_SPAN = 1 << 40


@dataclass(slots=True, eq=False)
class Preassignment:
    """A first attempt that is recorded while its task still waits."""

    node: str
    mark: Mark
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


class TaskAttempts(Struct, eq=False):
    count: int = 0  # but for those that were preempted
    dispatches: int = 0  # never falls, as `count` does when one turns out not to have started
    sent: DispatchHistory = field(default_factory=DispatchHistory)
    history: AttemptHistory = NO_HISTORY
    device: Device | None = None  # while it is running
    preassignment: Preassignment | None = None
    queued_at: float = 0.0  # when it first could have started
    held_until: float = 0.0  # for cleaner or cheaper power
    fits_by: float = 0.0  # until then, the node that it was accepted for may be one that is not known yet
    restores_by: float = 0.0  # once its checkpoint could not be fetched: until when that is tried again

    @property
    def starts(self) -> int:
        return self.count + self.history.preemptions

    def preassigned(self) -> Preassignment | None:
        """None if a row from another coordinator has overtaken it."""
        made = self.preassignment
        return made if made and made.dispatches == self.dispatches else None

    def preassigned_to(self, node: str, era: int) -> Preassignment | None:
        made = self.preassigned()
        return made if made and made.node == node and made.era == era else None

    def note_run(self, attempt: int, nodes: Iterable[str], devices: Iterable[str]) -> None:
        """Where a batch job's attempt runs, and so where its logs are."""
        if (run := AttemptNodes(attempt, tuple(nodes))) not in self.history.runs:
            runs = (*self.history.runs, run)[-limits.LOGGED_ATTEMPTS :]
            self.history = replace(self.history, runs=runs, devices=())
        self.note_devices(attempt, devices)

    def note_devices(self, attempt: int, devices: Iterable[str]) -> None:
        """Some that an attempt holds. Those of any but the latest are not kept."""
        if self.history.runs and (run := self.history.runs[-1]).attempt == attempt:
            ranks = {node: rank for rank, node in enumerate(run.nodes)}
            held = list(dict.fromkeys((*self.history.devices, *devices)))
            held.sort(key=lambda device: ranks.get(device.partition("/")[0], 0))
            self.history = replace(self.history, devices=tuple(held))

    def note_checkpoints(self, by_rank: Iterable[Checkpoint | None]) -> None:
        """A rank with None keeps the one that it had."""
        pairs = zip_longest(by_rank, self.history.checkpoints)
        self.history = replace(self.history, checkpoints=tuple([new or old for new, old in pairs]))

    def note_preemption(self, *, has_begun: bool) -> None:
        """It spends no retry. Once the task has begun here, no rival's start matters."""
        self.count, self.restores_by = self.count - 1, 0.0
        self.history = replace(self.history, preemptions=self.history.preemptions + 1)
        self.sent.close()
        if has_begun:
            self.sent = DispatchHistory.from_row(None, None, self.dispatches)

    def undo(self) -> None:
        """The last one turns out never to have started."""
        self.count -= 1
        self.sent.close()
        if self.history.runs:
            self.history = replace(self.history, runs=self.history.runs[:-1], devices=())
