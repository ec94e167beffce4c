"""A node's side of its attempts: which it admits, when it stops them, and what it tells the coordinator."""

import math
from collections import OrderedDict, deque
from collections.abc import Hashable

from msgspec import Struct
from msgspec.structs import replace

from edgesched._errors import STOPPED
from edgesched._protocol.advert import Profile
from edgesched._protocol.attempts import Fate
from edgesched._protocol.wire import Assign, Fenced, Finished, Message, Running, Unstarted
from edgesched._spec.task import Timings
from edgesched_coordinator.data.blob_cache import BlobCache
from edgesched_coordinator.node import gang
from edgesched_coordinator.state.capacity import Reservations
from edgesched_coordinator.tasks.attempts import TERM_SPAN, is_unstarted

_RECENT = 1024
_RECENT_UNSTARTED = 64


class StartAttempt(Struct, frozen=True):
    """Its capacity is reserved, and its inputs are pinned. Call `finish` once it has ended."""

    assign: Assign


class StopAttempt(Struct, frozen=True):
    assign: Assign


class PreemptJob(Struct, frozen=True):
    """Warn a batch job, which may use the grace time to write a checkpoint."""

    assign: Assign
    grace_s: float
    protected: bool


class RecordEnd(Struct, frozen=True):
    """Meter and log the end of an attempt, whether or not a coordinator is told."""

    assign: Assign
    finished: Finished


class ReportWarmPrograms(Struct, frozen=True):
    """Say which programs are loaded. The coordinator took one to be, from when it assigned the task."""


class AnswerPeer(Struct, frozen=True):
    """Hand the caller to this attempt. With None, refuse it."""

    caller: Hashable
    assign: Assign | None


# A message is to be sent to the coordinator.
Effect = StartAttempt | StopAttempt | PreemptJob | RecordEnd | ReportWarmPrograms | AnswerPeer | Message


class _Attempt(Struct):
    assign: Assign
    started_at: float
    is_preempted: bool = False
    is_stopped: bool = False  # its task no longer wants it, so its end is no news to a later coordinator
    is_disowned: bool = False  # stopped, and the coordinator that knew of it is gone
    is_fenced: bool = False  # the coordinator waits to hear what becomes of it


class Attempts:
    def __init__(self, profile: Profile, blobs: BlobCache) -> None:
        self.reservations = Reservations(profile)
        self.unstarted: deque[Unstarted] = deque(maxlen=_RECENT_UNSTARTED)  # each new coordinator is told
        self._blobs = blobs
        self._running: dict[int, _Attempt] = {}
        self._unsettled: dict[int, Running] = {}  # finished, but perhaps not in the ledger yet
        self._recent: OrderedDict[int, Fate] = OrderedDict()
        self._forgotten_up_to: list[int] = []  # for each coordinator, the highest that `_recent` has dropped
        self._grace_ends: dict[int, float] = {}  # by attempt
        self._callers: dict[Hashable, tuple[int, float]] = {}  # the attempt that each awaits, and until when

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    @property
    def wake_at(self) -> float:
        """Only `preempt` and `peer_called` bring it forward."""
        return min([*self._grace_ends.values(), *(at for _, at in self._callers.values())], default=math.inf)

    def assign(self, assign: Assign, now: float) -> list[Effect]:
        if not self.reservations.fits(assign.device, assign.demand):
            return [Finished(assign.attempt, (), None, Timings(), refused=True), ReportWarmPrograms()]
        self.reservations.take(assign.device, assign.demand)
        if assign.sources:
            self._blobs.pin(source.digest for source in assign.sources.values())
        self._running[assign.attempt] = _Attempt(assign, now)
        self._recent[assign.attempt] = Fate.ENDED
        if len(self._recent) > _RECENT:
            dropped, forgotten = self._recent.popitem(last=False)[0], self._forgotten_up_to
            if forgotten and abs(dropped - forgotten[-1]) < TERM_SPAN:
                forgotten[-1] = max(forgotten[-1], dropped)
            else:
                forgotten.append(dropped)
        return [StartAttempt(assign), *(self._answer_peers(now) if self._callers else ())]

    def finish(self, finished: Finished, now: float) -> list[Effect]:
        attempt = self._running.pop(finished.attempt)
        assign = attempt.assign
        self.reservations.release(assign.device, assign.demand)
        if assign.sources:
            self._blobs.unpin((source.digest for source in assign.sources.values()), now)
        # It may have ended by itself at the last moment. A command's gang has made its own judgement.
        if attempt.is_preempted and finished.failure == STOPPED and not finished.exit:
            finished = replace(finished, preempted=True)
        effects: list[Effect] = []
        if is_unstarted(finished) or finished.lacked_input:
            self._recent[assign.attempt] = Fate.UNSTARTED
            if attempt.is_stopped and assign.task.durable and not (assign.launch and assign.launch.rank):
                self.unstarted.append(
                    Unstarted(assign.service, assign.task.id, assign.fingerprint, assign.attempt)
                )
                if attempt.is_disowned:
                    effects.append(self.unstarted[-1])
        if attempt.is_fenced:
            effects += self.fence(assign.attempt)
        if assign.task.durable and not attempt.is_stopped:
            self._unsettled[assign.attempt] = Running(assign, (now - attempt.started_at) * 1000, finished)
        if not attempt.is_disowned:
            effects.append(finished)
        effects.append(RecordEnd(assign, finished))
        if (finished.failure or finished.timings.warmup) and not assign.task.traits.batch:
            effects.append(ReportWarmPrograms())
        return effects

    def stop(self, number: int) -> list[Effect]:
        if (attempt := self._running.get(number)) is None:
            return []
        attempt.is_stopped = True
        self._recent[number] = Fate.STOPPED
        return [StopAttempt(attempt.assign)]

    def preempt(self, number: int, grace_s: float, protected: bool, now: float) -> list[Effect]:
        """A call may finish within the grace time. Its end is news, to this coordinator or the next."""
        if (attempt := self._running.get(number)) is None:
            return []
        if attempt.assign.task.traits.batch:
            attempt.is_preempted = True
            return [PreemptJob(attempt.assign, grace_s, protected)]
        self._grace_ends[number] = min(now + grace_s, self._grace_ends.get(number, math.inf))
        return []

    def peer_called(self, caller: Hashable, number: int, now: float) -> list[Effect]:
        """Another member of a gang calls. It may have been assigned its part before this node was."""
        self._callers[caller] = (number, now + gang.RENDEZVOUS_S)
        return self._answer_peers(now)

    def settle(self, numbers: tuple[int, ...]) -> None:
        for number in numbers:
            self._unsettled.pop(number, None)

    def coordinator_lost(self) -> list[Effect]:
        """Durable tasks run on, for the next coordinator to adopt. No ledger has the others."""
        effects: list[Effect] = []
        for number, attempt in self._running.items():
            attempt.is_fenced = False
            if attempt.is_stopped or not attempt.assign.task.durable:
                attempt.is_disowned = True
                effects += self.stop(number)
        return effects

    def wake(self, now: float) -> list[Effect]:
        effects = self._answer_peers(now)
        for number in [number for number, at in self._grace_ends.items() if at <= now]:
            del self._grace_ends[number]
            if (attempt := self._running.get(number)) and not attempt.is_stopped:
                attempt.is_preempted = True
                effects.append(StopAttempt(attempt.assign))
        return effects

    def report(self, now: float) -> list[Running]:
        """What a coordinator must hear when this node joins it."""
        running = [
            Running(attempt.assign, (now - attempt.started_at) * 1000, None)
            for attempt in self._running.values()
            if not attempt.is_disowned
        ]
        return [*self._unsettled.values(), *running]

    def fence(self, number: int) -> list[Fenced]:
        """The answer to `Fence`, unless that must wait for the attempt's end."""
        if attempt := self._running.get(number):
            attempt.is_fenced = True
            return []
        return [Fenced(number, self.fate(number))]

    def fate(self, number: int) -> Fate:
        """Of an attempt that was meant for this run of the agent, over a link that has ended."""
        is_forgotten = any(0 <= last - number < TERM_SPAN for last in self._forgotten_up_to)
        return self._recent.get(number, Fate.ENDED if is_forgotten else Fate.UNSTARTED)

    def _answer_peers(self, now: float) -> list[Effect]:
        effects: list[Effect] = []
        for caller, (number, until) in list(self._callers.items()):
            if (attempt := self._running.get(number)) or until <= now:
                del self._callers[caller]
                effects.append(AnswerPeer(caller, attempt.assign if attempt else None))
        return effects
