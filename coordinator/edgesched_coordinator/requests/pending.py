"""Requests that cannot be answered yet.

Each is a generator. It yields the time by which it must go on, and is sent the time when it does, which may
be sooner: any event may have brought what it waits for. It returns its answer, or raises TaskError.
"""

import math
from collections.abc import Generator
from typing import Any, TypeVar

from edgesched._errors import TaskError
from edgesched_coordinator.effects import Answer, Emit
from edgesched_coordinator.events import Request

T = TypeVar("T")
Wait = Generator[float, float, T]
NEXT_EVENT = math.inf  # for a wait with no deadline of its own; a tick is never far off
_PAUSE_S = 0.02  # between reviews, so that a burst of events costs one
_PAUSE_FOR_EACH_S = 50e-6  # or, with many waiting, one review would follow another and starve the rest


class PendingRequests:
    def __init__(self, emit: Emit) -> None:
        self.wake_at = math.inf
        self._emit = emit
        self._waits: dict[Request[Any], Wait[Any]] = {}
        self._reviewed_at = -math.inf

    def start(self, request: Request[Any], wait: Wait[Any]) -> None:
        self._waits[request] = wait
        self._resume(request, None)

    def drop(self, request: Request[Any]) -> None:
        self._waits.pop(request, None)

    def wake(self, request: Request[Any], now: float) -> None:
        """What it waits for has come, so it need not wait for the next review."""
        if request in self._waits:
            self._resume(request, now)

    def review(self, now: float) -> None:
        """Call after each event."""
        if not self._waits:
            self.wake_at = math.inf
        elif now < (due := self._reviewed_at + max(_PAUSE_S, len(self._waits) * _PAUSE_FOR_EACH_S)):
            self.wake_at = due
        else:
            self._reviewed_at, self.wake_at = now, math.inf
            for request in list(self._waits):
                self._resume(request, now)

    def _resume(self, request: Request[Any], now: float | None) -> None:
        wait = self._waits.pop(request)
        try:
            self.wake_at = min(self.wake_at, next(wait) if now is None else wait.send(now))
        except StopIteration as end:
            self._emit(Answer(request, end.value))
        except TaskError as error:
            self._emit(Answer(request, error=error))
        else:
            self._waits[request] = wait
