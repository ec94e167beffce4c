"""A task's attempts: what became of each, the present one, and when the next may start."""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from edgesched._errors import STOPPED
from edgesched._protocol.advert import Device
from edgesched._protocol.attempts import AttemptRecord, Fate, Voters
from edgesched._protocol.commands import NO_HISTORY, AttemptHistory, AttemptNodes, Checkpoint
from edgesched._protocol.wire import Claim, Finished
from edgesched._spec import limits

# Coordinators number attempts upwards from random starts, which are further apart than this.
TERM_SPAN = 1 << 40
_SPENT = frozenset({Fate.SENT, Fate.ENDED, Fate.STOPPED, Fate.FAILED})
_UNSTARTED_KEPT = 16  # a node may refuse many. One that is forgotten here can be asked about again


def is_unstarted(finished: Finished) -> bool:
    if finished.exit is None or finished.exit.code is not None:
        return finished.refused
    return (
        finished.refused or finished.preempted or (finished.failure == STOPPED and not finished.timings.run)
    )


class Preassignment(Struct, eq=False):
    """A first attempt that is recorded while its task still waits."""

    node: str
    number: int
    dispatches: int  # the task's, with this one
    era: int  # in a later one, its node may have restarted, or told another coordinator that it never got it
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
    records: tuple[AttemptRecord, ...] = ()  # of every attempt that any coordinator is known to have made
    dispatches: int = 0  # never falls, and so ranks the task's rows
    history: AttemptHistory = NO_HISTORY
    voters: Voters | None = None  # see lifecycle/votes.py
    device: Device | None = None  # while it is running
    preassignment: Preassignment | None = None
    queued_at: float = 0.0  # when it first could have started
    held_until: float = 0.0  # for cleaner or cheaper power
    fits_by: float = 0.0  # until then, the node that it was accepted for may be one that is not known yet
    restores_by: float = 0.0  # once its checkpoint could not be fetched: until when that is tried again
    given_up: tuple[Checkpoint | None, ...] = ()  # by rank: the newest that it had when it last fell back
    ranks_by: float = 0.0  # until when it waits for the members of its last gang to end

    # While an attempt is in doubt: since when, and until when even a task with a try left waits for its node.
    missed_at: float = 0.0
    rerun_at: float = 0.0
    poll: Literal["due", "open", "done"] = "due"  # of its voters, before it is called lost
    waits_for: str | None = None  # why its earlier attempts or its voters keep it blocked

    @property
    def count(self) -> int:
        """The tries that it has spent, or may have. Of rivals for one vote, only one can have started."""
        if len(self.records) == 1:  # by far the most common
            return int(self.records[0].fate in _SPENT)
        spent, rivals = 0, set()
        for one in self.records:
            if one.fate in _SPENT:
                if one.serial:
                    rivals.add(one.serial)
                else:
                    spent += 1
        return spent + len(rivals)

    @property
    def starts(self) -> int:
        return self.count + self.history.preemptions

    def in_doubt(self) -> list[AttemptRecord]:
        return [one for one in self.records if one.fate <= Fate.SENT]

    def record(self, number: int) -> AttemptRecord | None:
        for one in self.records:
            if one.number == number:
                return one
        return None

    def claim(self) -> Claim:
        """Of the attempt that has just been made."""
        return Claim(self.records[-1], self.records[:-1], self.history, self.dispatches)

    def note(self, record: AttemptRecord) -> None:
        """This coordinator makes or adopts the attempt."""
        others = self.records and tuple([one for one in self.records if one.number != record.number])
        self.records = (*others, record)

    def set_fate(self, number: int, fate: Fate) -> None:
        self.records = tuple(
            [replace(one, fate=fate) if one.number == number else one for one in self.records]
        )
        if fate >= Fate.PREEMPTED:
            self._tidy()

    def merge(
        self, records: Iterable[AttemptRecord], history: AttemptHistory = NO_HISTORY, dispatches: int = 0
    ) -> bool:
        """With another account of the task's attempts. Returns whether that told of any anew."""
        known = {one.number: one for one in self.records}
        news = [one for one in records if one.number not in known or one.fate > known[one.number].fate]
        self.records = tuple((known | {one.number: one for one in news}).values())
        ours = self.history
        is_later = (history.preemptions, dispatches) > (ours.preemptions, self.dispatches)
        older, newer = (ours, history) if is_later and not self.device else (history, ours)
        runs = (*[run for run in older.runs if run not in newer.runs], *newer.runs)[-limits.LOGGED_ATTEMPTS :]
        self.history = replace(newer, runs=runs, checkpoints=ours.checkpoints, copied=ours.copied)
        self.note_copied(history.copied)
        if is_later:
            self.note_checkpoints(history.checkpoints)
        self.dispatches = max(self.dispatches, dispatches)
        self._tidy()
        if news and self.poll == "done":
            self.poll = "due"
        return bool(news)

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
        self.history = replace(self.history, checkpoints=_newer(by_rank, self.history.checkpoints))

    def note_copied(self, by_rank: Sequence[Checkpoint | None]) -> None:
        """These have two copies."""
        if any(by_rank):
            self.history = replace(self.history, copied=_newer(by_rank, self.history.copied))
            self.note_checkpoints(by_rank)

    def _tidy(self) -> None:
        """Brings the history into line with the records."""
        unstarted = [one.number for one in self.records if one.fate == Fate.UNSTARTED]
        preemptions = sum(one.fate == Fate.PREEMPTED for one in self.records)
        runs = tuple([run for run in self.history.runs if run.attempt not in unstarted])
        devices = self.history.devices if runs[-1:] == self.history.runs[-1:] else ()
        self.history = replace(self.history, preemptions=preemptions, runs=runs, devices=devices)
        if forgotten := unstarted[:-_UNSTARTED_KEPT]:
            self.records = tuple([one for one in self.records if one.number not in forgotten])


def _newer(
    new: Iterable[Checkpoint | None], old: Iterable[Checkpoint | None]
) -> tuple[Checkpoint | None, ...]:
    """Of each rank."""
    pairs = zip_longest(new, old)
    return tuple([one if one and not (had and had.order > one.order) else had for one, had in pairs])
