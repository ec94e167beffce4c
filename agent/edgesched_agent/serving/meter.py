"""Counts a replica's requests between two reports."""

from collections import Counter

from edgesched._errors import Failure
from edgesched._spec.models import Traffic, latency_bucket
from edgesched_agent.serving.request import QueuedRequest

_CALLERS = 64  # a caller says which node it is on


class Meter:
    def __init__(self) -> None:
        self._answered = self._missed = self._failed = 0
        self._latencies: Counter[int] = Counter()
        self._callers: Counter[str] = Counter()

    def count(self, queued: QueuedRequest, failure: Failure | None, now: float) -> None:
        if failure is None:
            self._answered += 1
            self._missed += now > queued.deadline
            self._latencies[latency_bucket((now - queued.arrived) * 1000)] += 1
        elif failure.code == "deadline_missed":
            self._missed += 1
        else:
            self._failed += 1
        if queued.caller and (queued.caller in self._callers or len(self._callers) < _CALLERS):
            self._callers[queued.caller] += 1

    def traffic(self, replica: str) -> Traffic:
        return Traffic(
            replica=replica,
            answered=self._answered,
            missed=self._missed,
            failed=self._failed,
            latencies=dict(self._latencies),
            callers=dict(self._callers),
        )
