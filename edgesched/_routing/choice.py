"""Which replica will finish first, by what this caller has seen. No I/O and no clock: times are in ms."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from edgesched._errors import Failure
from edgesched._spec.models import Route

_RUNS = 20  # the tail is the second longest of these, so that one hiccup is forgiven
_TRIPS = 5
_LARGE_BYTES = 32 * 1024  # below this, a trip says nothing about bandwidth
_FIRST_MS_PER_BYTE = 8e-6  # a gigabit, until it is measured
_JITTER = 0.2  # replicas that are this close share the callers, who would otherwise all pick the same
_EXTRA_SHARE = 0.05
_EXTRA_SAVED = 10.0
_RETRY_MS = 500.0  # a replica that is passed over is tried again after this long,
_RETRY_RUNS = 10  # or after this many of its runs
_FULL_MS = 50.0  # a queue may shorten sooner than it said, as when requests are withdrawn
_AVOID_MS = 100.0
_SPARE_MS = 5000.0
_SLOW_TIMES, _SLOW_MS = 1.5, 2.0  # beyond its forecast, a request is slow
_STUCK_TIMES, _STUCK_MS = 10, 250.0


class PathEstimate:
    """The link to a node."""

    def __init__(self, ms_per_byte: float = _FIRST_MS_PER_BYTE) -> None:
        self.rtt_ms = 0.0
        self._ms_per_byte = ms_per_byte
        self._rtts: deque[float] = deque(maxlen=_TRIPS)
        self._paces: deque[float] = deque(maxlen=_TRIPS)

    def trip_ms(self, size_bytes: int) -> float:
        """There and back, with this many bytes in all."""
        return self.rtt_ms + size_bytes * self._ms_per_byte

    def note(self, trip_ms: float, size_bytes: int = 0) -> None:
        if size_bytes < _LARGE_BYTES:
            self.rtt_ms = _median_with(self._rtts, max(trip_ms, 0.0))
        else:
            self._ms_per_byte = _median_with(self._paces, max(trip_ms - self.rtt_ms, 0.0) / size_bytes)


def _median_with(recent: deque[float], value: float) -> float:
    recent.append(value)
    return sorted(recent)[(len(recent) - 1) // 2]


class _Full(NamedTuple):
    kind: Hashable
    deadlines: tuple[float, float]  # from, and up to
    until: float
    failure: Failure


class ReplicaEstimate:
    """One replica: its queue and its run times."""

    def __init__(self, route: Route, path: PathEstimate, now: float) -> None:
        self.route = route
        self.path = path
        self.in_flight = 0
        self.typical_ms = self.tail_ms = route.run_ms or 1.0
        self.answer_bytes = 0
        self.sent_at = now
        self.avoided_until = -math.inf
        self.usable_until = math.inf
        self._full: _Full | None = None
        self._runs: deque[float] = deque(maxlen=_RUNS)
        self._free_at = now
        self._moved_at = now  # when it last answered, or was given work while it had none of ours
        self._unanswered_ms = 0.0  # it has failed to answer in this long, and has not answered since

    def trip_ms(self, size_bytes: int) -> float:
        return self.path.trip_ms(size_bytes + self.answer_bytes)

    def finish_ms(self, size_bytes: int, now: float) -> float:
        """How long until the answer to a request that is sent now."""
        trip_ms, wait_ms = self.trip_ms(size_bytes), max(self._free_at - now, 0.0)
        if self.in_flight:
            overdue_ms = now - self._moved_at - self.tail_ms - trip_ms
            # What is overdue is expected to take as long again, and so is each request behind it.
            wait_ms = max(wait_ms, (self.in_flight - 0.5) * self.typical_ms, self.in_flight * overdue_ms)
        return max(trip_ms + wait_ms + self.tail_ms, self._unanswered_ms)

    def stuck_at(self) -> float:
        """If it has answered nothing by then, it is more than slow."""
        return self._moved_at + max(_STUCK_MS, _STUCK_TIMES * (self.tail_ms + self.path.rtt_ms))

    def sent(self, now: float) -> None:
        if not self.in_flight:
            self._moved_at = now
        self.in_flight += 1
        self.sent_at = now
        self._free_at = max(self._free_at, now) + self.typical_ms

    def left(self) -> None:
        """A request is no longer in flight. One of the methods below may then say why."""
        self.in_flight -= 1

    def ran(self, run_ms: float, backlog_ms: float, now: float, *, afresh: bool = False) -> None:
        runs = self._runs
        if afresh:
            runs.clear()
        self.typical_ms += (run_ms - self.typical_ms) * (0.25 if runs else 1.0)
        runs.append(run_ms)
        self.tail_ms = max(self.typical_ms, sorted(runs)[-2] if len(runs) > 1 else run_ms)
        self._moved_at, self._unanswered_ms = now, 0.0
        self._note_backlog(backlog_ms, now)

    def refused(self, budget_ms: float, backlog_ms: float, now: float) -> None:
        self._note_backlog(backlog_ms, now)
        if backlog_ms < budget_ms / 2:  # so it is the run that it thinks too long, and that will not drain
            self.outlasted(budget_ms)

    def was_full(
        self, kind: Hashable, deadline: float, short_ms: float, failure: Failure, now: float
    ) -> None:
        """It has refused a request of that kind, whose deadline would have had to be so much later."""
        self._full = _Full(kind, (deadline, deadline + short_ms), now + min(short_ms, _FULL_MS), failure)

    def refusal(self, kind: Hashable, deadline: float, now: float) -> Failure | None:
        """What it would say, by its last answer. In a burst, saying it would take the replica's own time."""
        full = self._full
        if (
            full
            and now < full.until
            and kind == full.kind
            and full.deadlines[0] <= deadline < full.deadlines[1]
        ):
            return full.failure
        return None

    def outlasted(self, waited_ms: float) -> None:
        self._unanswered_ms = max(self._unanswered_ms, waited_ms)

    def failed(self, now: float) -> None:
        self.avoided_until = max(self.avoided_until, now + _AVOID_MS)

    def listed(self, route: Route) -> None:
        if self.usable_until < math.inf:
            self.avoided_until, self.usable_until = -math.inf, math.inf
        self.route = route

    def unlisted(self, now: float) -> None:
        """It is a last resort for a while: a new coordinator lists only the nodes that have rejoined."""
        self.avoided_until = self.usable_until = min(self.usable_until, now + _SPARE_MS)

    def _note_backlog(self, backlog_ms: float, now: float) -> None:
        # The report counts those of our requests that had reached it.
        self._free_at = now + max(backlog_ms, self.in_flight * self.typical_ms)


class Choice:
    """Among the replicas of one model. `draw` gives random numbers from 0 to 1."""

    def __init__(self, draw: Callable[[], float]) -> None:
        self._draw = draw
        self._extra = _EXTRA_SAVED / 2

    def best(
        self, estimates: Iterable[ReplicaEstimate], size_bytes: int, now: float
    ) -> tuple[ReplicaEstimate, float] | None:
        """With its forecast. One that has just failed, or is no longer listed, comes last."""
        best, least = None, (True, math.inf)
        for estimate in estimates:
            finish_ms = estimate.finish_ms(size_bytes, now)
            score = (now < estimate.avoided_until, finish_ms * (1 + _JITTER * self._draw()))
            if best is None or score < least:
                best, least = (estimate, finish_ms), score
        return best

    def count_request(self) -> None:
        self._extra = min(self._extra + _EXTRA_SHARE, _EXTRA_SAVED)

    def take_extra(self, keep: float = 0.0) -> bool:
        """Whether the budget has room for one more copy of a request."""
        if self._extra < 1 + keep:
            return False
        self._extra -= 1
        return True

    def to_retry(self, estimates: Iterable[ReplicaEstimate], now: float) -> ReplicaEstimate | None:
        """A replica that has long been passed over, and should get a copy that nobody waits for."""
        due = [
            estimate
            for estimate in estimates
            if now - estimate.sent_at > _RETRY_MS
            and not estimate.in_flight
            and now >= estimate.avoided_until
            and now - estimate.sent_at
            > max(_RETRY_MS, _RETRY_RUNS * estimate.typical_ms) * (1 + self._draw())
        ]
        if due and self.take_extra(keep=1):  # the last is for a request that someone does wait for
            return min(due, key=lambda estimate: estimate.sent_at)
        return None


def slow_after_ms(finish_ms: float, left_ms: float) -> float:
    """When a request with this forecast is worth sending elsewhere too."""
    slow_ms, last_chance_ms = _SLOW_TIMES * finish_ms + _SLOW_MS, left_ms - finish_ms - _SLOW_MS
    return min(slow_ms, last_chance_ms) if last_chance_ms > finish_ms else slow_ms


def budget_ms(left_ms: float, trip_ms: float) -> float:
    """What the replica may spend. Never nothing: the trip is only a forecast, and the replica decides."""
    return max(left_ms - trip_ms, left_ms / 4)
