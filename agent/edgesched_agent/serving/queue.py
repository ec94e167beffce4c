"""Who waits for one replica: the earliest deadline first, and only those who will make it. Pure."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from operator import attrgetter

from edgesched._errors import Failure
from edgesched._spec import limits
from edgesched._text import quoted, size_text
from edgesched_agent.serving.request import QueuedRequest

REQUESTS = 4096  # that one service may have waiting
BYTES = limits.INFERENCE_BYTES
PROMOTE_EVERY_S = 0.5  # this often, one request with no deadline is given a place among those that have one
_WAIT_ERROR = 1.1  # a newcomer must make it even if those ahead of it take this much longer
_DISPLACED = 32  # for one newcomer
_TIGHTEST_FOR_S = 10.0

Refusal = tuple[QueuedRequest, Failure]
_due = attrgetter("due")


@dataclass(slots=True)
class _Share:
    count: int = 0
    size_bytes: int = 0
    timed_s: float = 0.0


class Queue:
    def __init__(self) -> None:
        self._timed: list[QueuedRequest] = []  # by `due`
        self._untimed: dict[
            str, deque[QueuedRequest]
        ] = {}  # with no deadline, by service, in the order of turns
        self._shares: dict[str, _Share] = {}
        self._timed_s = self._untimed_s = 0.0
        self._running_until: float | None = None  # as predicted
        self._promote_at = 0.0
        self._tightest = (math.inf, 0.0)  # a budget, and when it was seen

    def __bool__(self) -> bool:
        return bool(self._shares)

    @property
    def is_idle(self) -> bool:
        return self._running_until is None and not self._shares

    def backlog_s(self, now: float) -> float:
        return self._running_s(now) + self._timed_s + self._untimed_s

    def add(self, queued: QueuedRequest, now: float) -> Sequence[Refusal]:
        """Returns those refused: this one, or some of a service that has more than its share."""
        service = queued.request.service
        share = self._shares.get(service)
        if share and (share.count >= REQUESTS or share.size_bytes + queued.size_bytes > BYTES):
            waiting = f"{share.count:,} requests ({size_text(share.size_bytes)})"
            message = f"the service {quoted(service)} already has {waiting} waiting for this replica"
            return [(queued, Failure("overloaded", message))]
        if queued.deadline == math.inf:
            if not self._untimed:
                self._promote_at = max(self._promote_at, now + PROMOTE_EVERY_S)
            self._untimed.setdefault(service, deque()).append(queued)
            self._count(queued, 1)
            return ()
        if queued.deadline - now <= self._tightest_s(now):
            self._tightest = (queued.deadline - now, now)
        if self.is_idle and now + queued.timing.usual_s <= queued.deadline:
            self._insert(queued, 0)
            return ()
        return self._admit(queued, now)

    def remove(self, queued: QueuedRequest) -> None:
        if not queued.is_queued:
            return
        if queued.due < math.inf:
            self._timed.remove(queued)
        else:
            line = self._untimed[queued.request.service]
            line.remove(queued)
            if not line:
                del self._untimed[queued.request.service]
        self._count(queued, -1)

    def clear(self) -> list[QueuedRequest]:
        requests = [*self._timed, *chain.from_iterable(self._untimed.values())]
        for queued in requests:
            self.remove(queued)
        self.finish()
        return requests

    def take(self, now: float) -> tuple[QueuedRequest | None, list[Refusal]]:
        """Whose turn it is, and those before it that can no longer make it."""
        if self._timed and self._untimed and now >= self._promote_at:
            self._promote(now)
        dropped: list[Refusal] = []
        while self._timed:
            self.remove(queued := self._timed[0])
            margin_s = queued.margin_s if self._timed else 0.0  # with nobody behind it, it is worth a try
            if now + queued.timing.usual_s + margin_s <= queued.deadline:
                return queued, dropped
            waited = f"it waited {_ms(now - queued.arrived)}"
            dropped.append(_missed(queued, f"{waited}, and takes {_ms(queued.timing.usual_s + margin_s)}"))
        return (self._take_untimed(now) if self._untimed else None), dropped

    def upcoming(self) -> Iterator[QueuedRequest]:
        return chain(self._timed, *self._untimed.values())

    def allows(
        self, first: QueuedRequest, others: Sequence[QueuedRequest], cost_s: float, now: float
    ) -> bool:
        """Whether running these together leaves every deadline safe, and room for one that is yet to come."""
        end = now + cost_s * _WAIT_ERROR
        if cost_s > self._tightest_s(now) / 2:
            return False
        if any(end + one.margin_s > one.deadline for one in (first, *others)):
            return False
        joined, otherwise = set(others), now + first.cost_s
        for one in self._timed:
            otherwise += one.cost_s
            if one not in joined:
                end += one.cost_s
                if end <= otherwise:
                    break
                if end + one.margin_s > one.deadline:
                    return False
        return True

    def start(self, cost_s: float, now: float) -> None:
        self._running_until = now + cost_s

    def finish(self) -> None:
        self._running_until = None

    def _running_s(self, now: float) -> float:
        """A run that is overdue is expected to go on for as long again."""
        return 0.0 if self._running_until is None else abs(self._running_until - now)

    def _tightest_s(self, now: float) -> float:
        budget_s, seen_at = self._tightest
        return budget_s if now - seen_at < _TIGHTEST_FOR_S else math.inf

    def _admit(self, queued: QueuedRequest, now: float) -> list[Refusal]:
        line, total_s = self._timed, self._timed_s
        displaced: list[QueuedRequest] = []
        while True:
            at = bisect_right(line, queued.due, key=_due)
            ahead_s = total_s if at == len(line) else sum([one.cost_s for one in islice(line, at)])
            wait_s = self._running_s(now) + ahead_s
            short_s = now + wait_s * _WAIT_ERROR + queued.cost_s + queued.margin_s - queued.deadline
            if short_s > 0:
                takes = _ms(queued.cost_s + queued.margin_s)
                late, why = at - 1, f"it would wait {_ms(wait_s * _WAIT_ERROR)}, and takes {takes}"
            elif (late := _first_made_late(line, at, now + wait_s, queued.cost_s)) < len(line):
                why = f"it takes {_ms(queued.cost_s)}, which would make a request that came before it late"
            else:
                break
            if (surplus := self._surplus(queued, line, late, displaced)) is None:
                if 0 < at == len(line):  # an idle replica must go on hearing of requests, to time them again
                    queued.short_s = short_s
                return [_missed(queued, why)]
            displaced.append(surplus)
            line, total_s = [one for one in line if one is not surplus], total_s - surplus.cost_s
        for one in displaced:
            self.remove(one)
        self._insert(queued, at)
        unfair = "its service had more than its share of the replica's queue, and another needed the room"
        return [(one, Failure("overloaded", unfair)) for one in displaced]

    def _surplus(
        self, queued: QueuedRequest, line: list[QueuedRequest], last: int, gone: list[QueuedRequest]
    ) -> QueuedRequest | None:
        """The latest request, up to `last`, of the service with the most, if it would still have more."""
        own = self._shares.get(queued.request.service)
        own_s = queued.cost_s + (own.timed_s if own else 0.0)
        if len(gone) >= _DISPLACED or len(self._shares) == bool(own):
            return None
        held_s = {service: share.timed_s for service, share in self._shares.items()}
        for one in gone:
            held_s[one.request.service] -= one.cost_s
        greedy = max(held_s, key=held_s.__getitem__)
        if held_s[greedy] <= own_s:
            return None
        for index in range(last, -1, -1):
            if (one := line[index]).request.service == greedy and one.deadline < math.inf:
                return one if held_s[greedy] - one.cost_s >= own_s else None
        return None

    def _take_untimed(self, now: float) -> QueuedRequest:
        service = next(iter(self._untimed))
        line = self._untimed[service] = self._untimed.pop(service)
        self.remove(queued := line[0])
        self._promote_at = now + max(PROMOTE_EVERY_S, 4 * queued.timing.mean_s)
        return queued

    def _promote(self, now: float) -> None:
        """To the first place where it makes nobody late."""
        queued = self._take_untimed(now)
        queued.cost_s = queued.timing.mean_s
        at, end = 0, now + queued.cost_s
        for index, one in enumerate(self._timed):
            end += one.cost_s
            if end + one.margin_s > one.deadline:
                at = index + 1
        queued.due = self._timed[at - 1].due if at else min(now, self._timed[0].due)
        self._insert(queued, at)

    def _insert(self, queued: QueuedRequest, at: int) -> None:
        self._timed.insert(at, queued)
        self._count(queued, 1)

    def _count(self, queued: QueuedRequest, sign: int) -> None:
        service = queued.request.service
        if (share := self._shares.get(service)) is None:
            share = self._shares[service] = _Share()
        queued.is_queued = sign > 0
        share.count += sign
        share.size_bytes += sign * queued.size_bytes
        if queued.due < math.inf:
            share.timed_s += sign * queued.cost_s
            self._timed_s = self._timed_s + sign * queued.cost_s if self._timed else 0.0
        else:
            self._untimed_s = self._untimed_s + sign * queued.cost_s if self._untimed else 0.0
        if not share.count:
            del self._shares[service]


def _first_made_late(line: list[QueuedRequest], start: int, end: float, delay_s: float) -> int:
    """Of those from `start` on, who begin at `end`. One that is past hope anyway does not count."""
    for index in range(start, len(line)):
        one = line[index]
        end += one.cost_s
        if end <= one.deadline < end + delay_s + one.margin_s:
            return index
    return len(line)


def _missed(queued: QueuedRequest, why: str) -> Refusal:
    budget = _ms(queued.deadline - queued.arrived)
    return queued, Failure("deadline_missed", f"the request had {budget} left at the replica; {why}")


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms"
