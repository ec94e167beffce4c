"""The protocol by which the nodes of a command start together and stop together.

Each node's part is a `Member`. Rank 0 leads, and the coordinator takes its report for the whole gang's.
A command on one node is a gang of one. Every member goes down this table, and skips what does not apply:

    phase       rank 0 (`Leader`)                       the others (`Follower`)
    dialling                                            reach rank 0
    preparing   make folders, restore the checkpoint    the same, and then say Ready
    ready       wait until all are ready                wait for Begin
    starting    choose the address, and say Begin
    running     at any failure, say Stop or Preempt     stop when told, or when the link ends
    ended       wait for every Finished, and judge      say Finished, and wait for Ready or the link's end
    saving      unless it succeeded: say Ready, save    save
    flushing                                            then say Finished again, with the checkpoint
    saved       wait for every checkpoint               wait for the link's end
    done        report, and end the links               report

Each public method is an event, and notes what has happened. `_advance` then takes the member as far down the
table as it can go. `stop` means that the attempt is no longer wanted; `disconnected`, that a link has ended
or been silent for SILENCE_S.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal, NamedTuple

from edgesched._errors import STOPPED, Failure, TaskError
from edgesched._protocol.commands import Checkpoint, Exit
from edgesched._protocol.wire import Assign, Begin, Finished, Message, Preempt, Ready, Stop
from edgesched._spec.task import Timings
from edgesched_coordinator.data.blob_cache import BlobCache
from edgesched_coordinator.node import gang_effects as do
from edgesched_coordinator.node.gang_effects import Effect

RENDEZVOUS_S = 20.0  # for every member to reach rank 0. Getting ready may then take any time
SILENCE_S = 15.0  # on a link. Training loads nodes and network, and a false alarm costs hours
_REDIAL_S = 0.25
_LOADING_S = 0.1  # so that a program which runs for just its minimum runtime can finish
_CLOSING_GRACE_S = 3.0
_CLOSING_S = _CLOSING_GRACE_S + 2.0

# Why a gang was stopped. These are told apart by identity.
_CLOSING = Failure("lost", "the agent was stopped")
_PREEMPTED = Failure("cancelled", "the attempt was preempted")
_INCOMPLETE = Failure("lost", "the gang did not come together")

Phase = Literal[
    "dialling", "preparing", "ready", "starting", "running", "ended", "saving", "flushing", "saved", "done"
]


class End(NamedTuple):
    """How one member's processes ended."""

    failure: Failure | None  # STOPPED, if they did not end by themselves
    code: int | None = None  # None if they never ran


class Member(ABC):
    """What all ranks share: their own processes and checkpoint."""

    def __init__(self, assign: Assign, blobs: BlobCache) -> None:
        assert assign.launch is not None
        self._assign, self._launch, self._blobs = assign, assign.launch, blobs
        self._phase: Phase = "dialling"
        self._effects: list[Effect] = []
        self._timers: dict[Callable[[], None], float] = {}  # what to do, and when
        self._outcome = End(None)  # what it is to report, once that is known
        self._checkpoints: dict[int, Checkpoint | None] = {}  # by rank
        self._pinned: list[str] = []  # the checkpoint that it restores
        self._stopped_for: Failure | None = None  # the first reason to stop its own processes
        self._has_begun = False
        self._timed_from = self._prepare_ms = self._run_ms = 0.0
        self._protected_until = math.inf  # known once it runs
        self._preemptions: list[Callable[[], None]] = []  # that wait for that time

    @property
    def wake_at(self) -> float:
        return math.inf if self._phase == "done" else min(self._timers.values(), default=math.inf)

    def preempt(self, grace_s: float, protected: bool, now: float) -> list[Effect]:
        """A `protected` command first has its minimum runtime, counted from when it really began."""
        if protected:
            self._preemptions.append(preempt := partial(self._preempt, grace_s))
            self._timers[preempt] = self._protected_until
        else:
            self._preempt(grace_s)
        return self._step(now)

    def close(self, now: float) -> list[Effect]:
        """The agent is stopping, so it could tell nobody of a checkpoint, and cannot wait long."""
        self._timers[partial(self._report, End(_CLOSING))] = now + _CLOSING_S
        return self._step(now)

    def failed(self, failure: Failure, now: float) -> list[Effect]:
        """The agent could not carry out an effect, for a fault of its own."""
        self._report(End(failure))
        return self._step(now)

    def wake(self, now: float) -> list[Effect]:
        for action in [action for action, at in self._timers.items() if at <= now]:
            del self._timers[action]
            action()
        return self._step(now)

    def prepared(self, failure: Failure | None, now: float) -> list[Effect]:
        self._phase, self._prepare_ms = "ready", (now - self._timed_from) * 1000
        if failure:
            self._end(End(failure))
        elif self._launch.rank and not self._stopped_for:
            self._emit(do.Send(0, Ready()))
        return self._step(now)

    def started(self, now: float) -> list[Effect]:
        self._protected_until = now + self._assign.terms.protected_s + _LOADING_S
        self._timers |= dict.fromkeys(self._preemptions, self._protected_until)
        return self._step(now)

    def exited(self, end: End, now: float) -> list[Effect]:
        self._run_ms = (now - self._timed_from) * 1000 if self._has_begun else 0.0
        self._end(End(self._stopped_for, end.code) if end.failure == STOPPED else end)
        return self._step(now)

    def saved(self, packed: Checkpoint | None, now: float) -> list[Effect]:
        """None leaves the next attempt the checkpoint that this one had."""
        self._phase, self._checkpoints[self._launch.rank] = "saved", packed
        if self._launch.rank:  # rank 0's report must not overtake this node's word that it has the file
            self._phase = "flushing"
            self._emit(do.Flush())
        return self._step(now)

    @abstractmethod
    def _advance(self) -> None:
        """Leaves each phase whose wait is over."""

    @abstractmethod
    def _end(self, end: End) -> None:
        """Its own processes have ended, or are not to begin."""

    def _step(self, now: float) -> list[Effect]:
        if self._phase == "ready" and self._stopped_for:
            self._end(End(STOPPED))
        self._advance()
        if self._pinned and self._phase != "preparing":
            self._blobs.unpin([self._pinned.pop()], now)
        effects, self._effects = self._effects, []
        return effects

    def _emit(self, effect: Effect) -> None:
        if self._phase != "done":
            self._effects.append(effect)

    def _prepare(self, now: float) -> None:
        self._phase, self._timed_from = "preparing", now
        self._pinned = [source.digest] if (source := self._launch.checkpoint) else []
        self._blobs.pin(self._pinned)
        self._emit(do.Prepare())

    def _run(self, begin: Begin, now: float) -> None:
        self._phase, self._timed_from, self._has_begun = "running", now, True
        self._timers[self._time_out] = now + self._assign.task.timeout_s
        self._emit(do.Run(begin))

    def _preempt(self, grace_s: float) -> None:
        self._terminate(STOPPED, grace_s)

    def _time_out(self) -> None:
        task = self._assign.task
        limit = "the limit for debug work," if task.debug else "its timeout_s of"
        self._terminate(Failure("timeout", f"{task.entry} ran for longer than {limit} {task.timeout_s:g} s"))

    def _terminate(self, why: Failure, grace_s: float | None = None) -> None:
        self._stopped_for = self._stopped_for or why
        self._emit(do.Terminate(grace_s))

    def _report(self, end: End) -> None:
        if self._phase != "done":
            self._emit(do.Report(self._finished(end)))
            self._phase = "done"

    def _finished(self, end: End) -> Finished:
        is_lost = end.failure is not None and end.failure.code == "lost"
        refused = end.failure is _INCOMPLETE or (is_lost and not (self._has_begun or self._launch.rank))
        ranks = range(len(self._launch.members))
        return Finished(
            self._assign.attempt,
            (),
            None if refused else end.failure,
            Timings(transfer=self._prepare_ms, run=self._run_ms),
            refused=refused,
            preempted=end.failure is _PREEMPTED,
            exit=Exit(end.code, tuple(map(self._checkpoints.get, ranks)) if self._checkpoints else ()),
        )

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._launch.members[rank].node}"


class Leader(Member):
    """Rank 0, which starts all the members together, stops them together, and reports for them all."""

    def __init__(self, assign: Assign, blobs: BlobCache) -> None:
        super().__init__(assign, blobs)
        self._others = range(1, len(self._launch.members))
        self._joined: set[int] = set()
        self._ready: set[int] = set()
        self._ends: dict[int, End] = {}  # by rank, in the order that they came
        self._done_saving: set[int] = set()  # they have given their checkpoints, or never will
        self._cause: Failure | None = None  # the first reason to stop them all
        self._is_unwanted = self._is_closing = False

    def start(self, now: float) -> list[Effect]:
        self._timers[self._check_all_joined] = now + RENDEZVOUS_S
        self._prepare(now)
        return self._step(now)

    def stop(self, now: float) -> list[Effect]:
        self._is_unwanted = True
        self._stop_all(STOPPED)
        return self._step(now)

    def close(self, now: float) -> list[Effect]:
        self._is_closing = True
        self._stop_all(_CLOSING, _CLOSING_GRACE_S)
        return super().close(now)

    def admit(self, rank: int) -> None:
        """Another member has reached this one. Raises TaskError to refuse it."""
        if self._cause or rank in self._joined or rank not in self._others:
            raise TaskError("conflict", f"the gang is not waiting for rank {rank}")
        self._joined.add(rank)

    def address_chosen(self, hosts: Mapping[int, str], port: int, now: float) -> list[Effect]:
        for rank in self._others:
            self._emit(do.Send(rank, Begin(hosts[rank], port)))
        self._run(Begin(hosts[0], port), now)
        return self._step(now)

    def received(self, rank: int, message: Message, now: float) -> list[Effect]:
        match message:
            case Ready():
                self._ready.add(rank)
            case Finished(exit=exit) if exit and exit.checkpoints:
                self._done_saving.add(rank)
                self._checkpoints[rank] = exit.checkpoints[rank]
            case Finished(exit=exit) if exit:
                self._note_end(rank, End(message.failure, exit.code))
        return self._step(now)

    def disconnected(self, rank: int, reason: str, now: float) -> list[Effect]:
        self._done_saving.add(rank)
        if rank not in self._ends:
            if not self._has_begun:
                self._give_up(f"{self._name(rank)} left: {reason}")
            self._note_end(rank, End(Failure("lost", f"the link to it ended: {reason}")))
        return self._step(now)

    def _advance(self) -> None:
        if self._phase == "ready" and self._ready.issuperset(self._others):
            self._phase = "starting"
            self._emit(do.ChooseAddress())
        if self._phase == "ended" and not self._waits_for(self._joined - self._ends.keys()):
            self._conclude()
        if self._phase == "saved" and not self._waits_for(self._joined - self._done_saving):
            self._report(self._outcome)

    def _waits_for(self, ranks: set[int]) -> bool:
        """Once the attempt is unwanted, a silent member must not keep the devices from the next task."""
        return bool(ranks) and not self._is_unwanted

    def _conclude(self) -> None:
        self._ends |= dict.fromkeys(self._joined - self._ends.keys(), End(STOPPED))
        end, blamed = verdict(self._ends, self._cause)
        if end.failure and blamed is not None and self._others:
            end = End(Failure(end.failure.code, f"{self._name(blamed)}: {end.failure.message}"), end.code)
        if end.failure and self._has_begun and not (self._is_unwanted or self._is_closing):
            self._phase, self._outcome = "saving", end
            self._tell_all(Ready())
            self._emit(do.Save())
        else:
            self._report(end)

    def _preempt(self, grace_s: float) -> None:
        self._stop_all(_PREEMPTED, grace_s)

    def _end(self, end: End) -> None:
        self._phase = "ended"
        self._note_end(0, end)

    def _note_end(self, rank: int, end: End) -> None:
        self._ends[rank] = end
        if end.failure and not self._cause:
            if 0 not in self._ends:
                self._emit(do.Note(f"stopping, because of {self._name(rank)}: {end.failure.message}"))
            self._stop_all(end.failure)

    def _check_all_joined(self) -> None:
        if missing := set(self._others) - self._joined:
            self._give_up(f"{self._name(min(missing))} did not report within {RENDEZVOUS_S:g} s")

    def _give_up(self, why: str) -> None:
        if not self._cause:
            self._emit(do.Note(f"the gang did not start, and will be placed again: {why}"))
            self._stop_all(_INCOMPLETE)

    def _stop_all(self, cause: Failure, grace_s: float | None = None) -> None:
        self._cause, number = self._cause or cause, self._assign.attempt
        self._tell_all(Stop(number) if grace_s is None else Preempt(number, grace_s))
        self._terminate(STOPPED, grace_s)

    def _tell_all(self, message: Message) -> None:
        for rank in sorted(self._joined):
            self._emit(do.Send(rank, message))


class Follower(Member):
    """Any other rank. It keeps its devices and folders until the whole gang has ended."""

    def __init__(self, assign: Assign, blobs: BlobCache) -> None:
        super().__init__(assign, blobs)
        self._problem = "no answer"  # with the last try to reach rank 0
        self._must_save: bool | None = None  # the first word on it holds
        self._was_told_to_stop = self._link_has_ended = self._is_unwanted = False

    def start(self, now: float) -> list[Effect]:
        self._timers[self._give_up] = now + RENDEZVOUS_S
        self._emit(do.Dial())
        return self._step(now)

    def stop(self, now: float) -> list[Effect]:
        self._is_unwanted = True  # so a silent rank 0 must not keep the devices from the next task
        self._decide(must_save=False)
        self._terminate(Failure("lost", "it was stopped on its node"))
        return self._step(now)

    def close(self, now: float) -> list[Effect]:
        self._decide(must_save=False)
        self._terminate(_CLOSING, _CLOSING_GRACE_S)
        return super().close(now)

    def dial_failed(self, problem: str, now: float) -> list[Effect]:
        self._problem = problem
        self._timers[partial(self._emit, do.Dial())] = now + _REDIAL_S
        return self._step(now)

    def connected(self, now: float) -> list[Effect]:
        del self._timers[self._give_up]
        self._prepare(now)
        return self._step(now)

    def flushed(self, now: float) -> list[Effect]:
        self._phase = "saved"
        self._emit(do.Send(0, self._finished(self._outcome)))
        return self._step(now)

    def received(self, rank: int, message: Message, now: float) -> list[Effect]:
        match message:
            case Begin() if self._phase == "ready":
                self._run(message, now)
            case Stop() | Preempt():
                self._was_told_to_stop = True
                self._terminate(STOPPED, message.grace_s if isinstance(message, Preempt) else None)
            case Ready():
                self._decide(must_save=True)
        return self._step(now)

    def disconnected(self, rank: int, reason: str, now: float) -> list[Effect]:
        self._link_has_ended = True
        is_lost = self._phase in ("preparing", "ready", "running")  # or rank 0 closed it, as all is over
        self._decide(must_save=self._has_begun and (is_lost or self._outcome.failure is not None))
        if is_lost and not self._was_told_to_stop:
            problem = f"the link to {self._name(0)} ended: {reason}"
            self._emit(do.Note(f"stopping, because {problem}"))
            self._terminate(Failure("lost", problem))
        return self._step(now)

    def _advance(self) -> None:
        if self._phase == "dialling" and self._stopped_for:
            self._report(End(_INCOMPLETE))
        if self._phase == "ended" and self._must_save:
            self._phase, self._checkpoints[self._launch.rank] = "saving", None
            self._emit(do.Save() if self._has_begun else do.Flush())
        if self._phase == "ended" and self._must_save is False:
            self._report(self._outcome)
        if self._phase == "saved" and (self._link_has_ended or self._is_unwanted):
            self._report(self._outcome)

    def _end(self, end: End) -> None:
        self._phase, self._outcome = "ended", end
        if end == End(STOPPED) and not self._was_told_to_stop:
            self._report(end)  # rank 0 did not ask for this: the end of the link makes it give up
        else:
            self._emit(do.Send(0, self._finished(end)))

    def _give_up(self) -> None:
        self._emit(do.Note(f"the gang did not start: cannot reach {self._name(0)} ({self._problem})"))
        self._report(End(_INCOMPLETE))

    def _decide(self, *, must_save: bool) -> None:
        if self._must_save is None:
            self._must_save = must_save


def member_of(assign: Assign, blobs: BlobCache) -> Leader | Follower:
    return (Follower if assign.launch and assign.launch.rank else Leader)(assign, blobs)


def verdict(ends: Mapping[int, End], cause: Failure | None) -> tuple[End, int | None]:
    """How the whole gang ended, and the rank to blame, given each rank's end and why they were stopped."""
    if cause is _INCOMPLETE:
        return End(cause), None
    own_code = ends[0].code
    failed = {rank: end.failure for rank, end in ends.items() if end.failure and end.failure != STOPPED}
    was_cut_short = any(end.failure == STOPPED for end in ends.values())
    # Once one member has been stopped, the others may fail for want of it before their own signal comes.
    if was_cut_short and any(cause is ours for ours in (_PREEMPTED, STOPPED, _CLOSING)):
        return End(cause, own_code), None
    if not failed:
        return End(STOPPED if was_cut_short else None, own_code), None
    # For the same reason, the exit of one may be heard of before the crash of another that caused it.
    rank = min(failed, key=lambda rank: failed[rank].code == "exited")
    return ends[rank], rank
