"""Simulated time: one queue of events, and the processes that they happen to."""

import heapq
import math
import random
from collections import Counter
from collections.abc import Callable
from itertools import count
from typing import Any

Action = Callable[..., object]
_MOST_EVENTS = 500_000


class Violation(Exception):
    def __init__(self, check: str, detail: str) -> None:
        super().__init__(f"{check}: {detail}")
        self.check = check


class Timeline:
    def __init__(self, seed: int, trace: Callable[[str], None] | None) -> None:
        self.now = 0.0
        self.random = random.Random(seed)
        self.counts: Counter[str] = Counter()
        self.trace = trace
        self.events = 0
        self._queue: list[tuple[float, int, Process | None, Action, tuple[Any, ...]]] = []
        self._order = count().__next__

    def at(self, when: float, process: "Process | None", action: Action, *args: Any) -> None:
        heapq.heappush(self._queue, (when, self._order(), process, action, args))

    def run_until(self, end: float) -> None:
        queue = self._queue
        while queue and queue[0][0] <= end:
            self.now, _, process, action, args = heapq.heappop(queue)
            self.events += 1
            if self.events > _MOST_EVENTS:
                raise Violation("quiet", "the history spins")
            if process is None or process.running:
                action(*args)
            elif process.alive:
                process.missed.append((action, args))
        self.now = end

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def note(self, what: str, who: str, detail: object = "") -> None:
        """Counts something of interest, and traces it."""
        self.counts[what] += 1
        if self.trace:
            self.trace(f"{self.now:8.4f}  {who:<8} {what.upper()} {detail}")


class Process:
    """One run of a program on a host. Its monotonic clock has an origin of its own."""

    def __init__(self, timeline: Timeline, host: str, name: str) -> None:
        self.timeline = timeline
        self.host = host
        self.name = name
        self.alive = self.running = True
        self.missed: list[tuple[Action, tuple[Any, ...]]] = []
        self._origin = timeline.random.choice((5.0, 1e3, 1e6)) * (1 + timeline.random.random())

    @property
    def now(self) -> float:
        return self.timeline.now + self._origin

    def after(self, delay_s: float, action: Action, *args: Any) -> None:
        timeline = self.timeline
        timeline.at(
            timeline.now + delay_s, self, self._ring, timeline.now + delay_s, self._origin, action, args
        )

    def stall(self, seconds: float, *, suspended: bool) -> None:
        """The monotonic clock runs on through a stall, and stands still through a suspend."""
        self.running = False
        self.timeline.at(self.timeline.now + seconds, None, self._resume, seconds if suspended else 0.0)

    def end(self) -> None:
        self.alive = self.running = False

    def _ring(self, due: float, origin: float, action: Action, args: tuple[Any, ...]) -> None:
        if origin != self._origin and (left_s := due + origin - self.now) > 0:
            self.after(left_s, action, *args)
        else:
            action(*args)

    def _resume(self, unnoticed_s: float) -> None:
        if self.alive:
            self.running = True
            self._origin -= unnoticed_s
            missed, self.missed = self.missed, []
            if self.timeline.chance(0.5):  # the loop may run its timers before it reads its sockets
                missed.sort(key=lambda event: event[0] != self._ring)
            for action, args in missed:
                action(*args)


class Alarm:
    """Wakes a core at its `wake_at`, by the process's clock. Only an earlier time moves it."""

    def __init__(self, process: Process, on_ring: Callable[[], None]) -> None:
        self._process = process
        self._on_ring = on_ring
        self._at = math.inf

    def set(self, at: float) -> None:
        if at < self._at:
            self._at = at
            self._process.after(max(0.0, at - self._process.now) + 0.001, self._ring, at)

    def cancel(self) -> None:
        self._at = math.inf

    def _ring(self, at: float) -> None:
        if at == self._at:
            self._at = math.inf
            self._on_ring()
