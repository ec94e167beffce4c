"""One request, from its arrival at a replica to its answer."""

import math
from collections.abc import Callable

from edgesched._protocol.wire import Infer, Inferred
from edgesched_agent.serving.run_times import RunTimes, shape_of

_JITTER_S = 0.005  # a caller allows for its usual trip, and in a burst the trip is longer


class QueuedRequest:
    __slots__ = (
        "arrived",
        "caller",
        "cost_s",
        "deadline",
        "done",
        "due",
        "is_queued",
        "request",
        "short_s",
        "size_bytes",
        "timing",
    )

    def __init__(
        self,
        request: Infer,
        caller: str | None,
        done: Callable[[Inferred], None] | None,
        run_times: RunTimes,
        now: float,
    ) -> None:
        self.request = request
        self.caller = caller
        self.done = done  # None once it is answered or withdrawn
        self.arrived = now
        self.deadline = math.inf if request.budget_ms is None else now + max(request.budget_ms, 0) / 1000
        self.due = self.deadline  # its place in the queue
        shape, self.size_bytes = shape_of(request)
        self.timing = run_times.of(shape, self.size_bytes)
        self.cost_s = self.timing.mean_s
        self.is_queued = False
        self.short_s = 0.0  # of time, if it was refused at the end of the queue

    @property
    def margin_s(self) -> float:
        """Capped, so that a few stalls do not leave the replica with nothing queued."""
        budget_s = self.deadline - self.arrived
        return min(self.timing.spread_s + min(_JITTER_S, budget_s / 20), budget_s / 2)
