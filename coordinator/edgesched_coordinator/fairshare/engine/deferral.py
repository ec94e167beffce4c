"""Holds jobs that may wait back until power is cleanest or cheapest, if there will be room for them then."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from itertools import count

from edgesched._spec.policy import HOUR_S
from edgesched_coordinator.fairshare.engine.jobs import Host, Job
from edgesched_coordinator.fairshare.engine.meter import Meter
from edgesched_coordinator.state.tariffs import Tariff, Tariffs

_STEP_S = 900.0
_FEWEST_TIMES, _MOST_TIMES = 8, 192  # tried for one job
_LONGEST_S = 24 * HOUR_S  # of a run, that is looked at
_LAST_SHARE = 0.1  # of its `defer_s`: left for finding room
_PLANNED = 0.7  # of the devices that other work has been leaving free
_WORTH = 0.02  # a smaller gain is not worth waiting for


class Deferral:
    def __init__(self, tariffs: Tariffs, hosts: Sequence[Host]) -> None:
        self._tariffs = tariffs
        self._hosts = hosts
        self._held: list[tuple[float, int, Job]] = []  # a heap
        self._planned: dict[int, float] = {}  # devices, by step
        self._numbers = count()

    @property
    def wake_at(self) -> float:
        return self._held[0][0] if self._held else math.inf

    def hold(self, job: Job, load: Meter, now: float) -> bool:
        """False if the job does best to queue at once."""
        if (best_at := self.plan(job, load, now)) > now:
            heapq.heappush(self._held, (best_at, next(self._numbers), job))
        return best_at > now

    def plan(self, job: Job, load: Meter, now: float) -> float:
        """The best time for the job to queue. It is taken to run for its minimum runtime."""
        latest_s = job.arrived_at + job.defer_s * (1 - _LAST_SHARE) - now
        if latest_s <= 0 or job.debug:
            return now
        hosts = [host for host in self._hosts if host.could_fit(job.shape)]
        tariffs = Counter(self._tariffs.of(host.name) for host in hosts)
        span_s = min(job.min_runtime_s or HOUR_S, job.limit_s, _LONGEST_S)
        size = job.shape.size if job.shape.devices else 0.0
        self._planned = {step: devices for step, devices in self._planned.items() if step >= now // _STEP_S}
        others = max(0.0, load.devices - self._planned.get(int(now // _STEP_S), 0.0))
        free = sum(len(host.whole.shares) for host in hosts) - others
        room = max(_PLANNED * free - size, min(0.0, free - size)) if size else math.inf
        step_s = min(_STEP_S, latest_s / _FEWEST_TIMES)
        stride_s = step_s * math.ceil(latest_s / step_s / _MOST_TIMES)
        first = (now // step_s + 1) * step_s
        best_at, best = now, _less(self._harm(tariffs, now, span_s), _WORTH)
        for at in (
            first + number * stride_s for number in range(int((now + latest_s - first) // stride_s) + 1)
        ):
            has_room = all(self._planned.get(step, 0.0) <= room for step in _steps(at, span_s))
            if has_room and (harm := self._harm(tariffs, at, span_s)) < best:
                best_at, best = at, _less(harm, 1e-9)
        for step in _steps(best_at, span_s):
            self._planned[step] = self._planned.get(step, 0.0) + size
        return best_at

    def held_until(self, job: Job) -> float | None:
        return next((at for at, _, held in self._held if held is job), None)

    def drop(self, job: Job) -> bool:
        """Returns whether it was held."""
        if not job.defer_s or self.held_until(job) is None:
            return False
        self._held = sorted(held for held in self._held if held[2] is not job)
        return True

    def release(self, now: float, *, crowded: bool) -> list[Job]:
        """While jobs are queueing, those that have used most of their time join the queue early."""
        due = []
        while self._held and self._held[0][0] <= now:
            due.append(heapq.heappop(self._held)[2])
        if crowded and any(_is_urgent(job, now) for *_, job in self._held):
            due += [job for *_, job in self._held if _is_urgent(job, now)]
            self._held = sorted(held for held in self._held if not _is_urgent(held[2], now))
        return due

    def _harm(self, tariffs: Counter[Tariff], at: float, span_s: float) -> float:
        """As the policy weighs it; or else the carbon; or else the price."""
        bills = [(self._tariffs.bill(tariff, at, at + span_s), hosts) for tariff, hosts in tariffs.items()]
        if self._tariffs.is_weighed:
            return sum(self._tariffs.worth_ms(bill) * hosts for bill, hosts in bills)
        by_carbon = any(len(tariff.carbon.values) > 1 and tariff.watts for tariff in tariffs)
        return sum((bill.carbon_g if by_carbon else bill.cost) * hosts for bill, hosts in bills)


def _less(harm: float, share: float) -> float:
    """Lower by that share, also where a negative price puts it below 0."""
    return harm - abs(harm) * share


def _is_urgent(job: Job, now: float) -> bool:
    return now - job.arrived_at > 0.6 * job.defer_s


def _steps(at: float, span_s: float) -> range:
    return range(int(at // _STEP_S), math.ceil((at + span_s) / _STEP_S))
