"""Timeouts for the agent's loops."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from time import monotonic

_LONGEST_TIMER_S = 3600.0


async def wait_for_event(event: asyncio.Event, timeout_s: float) -> None:
    """Returns once the event is set or the time has passed, and clears the event."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    event.clear()


class Timer:
    """A deadline that is cheap to move: the loop's timer is replaced only if it would ring too late."""

    def __init__(self, on_ring: Callable[[], None]) -> None:
        self._on_ring = on_ring
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = self._due = math.inf

    @property
    def is_set(self) -> bool:
        return self._timer is not None

    def set(self, delay_s: float) -> None:
        now = monotonic()
        self._due = now + delay_s
        if self._due < self._timer_due:
            self._start_timer(now)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_due = None, math.inf

    def _start_timer(self, now: float) -> None:
        self.cancel()
        self._timer_due = min(self._due, now + _LONGEST_TIMER_S)
        self._timer = self._loop.call_later(self._timer_due - now, self._check)

    def _check(self) -> None:
        now = monotonic()
        if now < self._due:
            self._start_timer(now)
        else:
            self.cancel()
            self._on_ring()


class Alarm:
    """Wakes a core at its `wake_at`. Only an earlier time moves it, so it may ring with nothing due."""

    def __init__(self, on_ring: Callable[[], None]) -> None:
        self._on_ring = on_ring
        self._timer: asyncio.TimerHandle | None = None
        self._at = math.inf

    def set(self, at: float) -> None:
        if at < self._at:
            self.cancel()
            self._at = at
            # The loop's timers count whole milliseconds, and one that fires early would spin.
            self._timer = asyncio.get_running_loop().call_later(at - monotonic() + 0.001, self._ring)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._at = None, math.inf

    def _ring(self) -> None:
        self._timer, self._at = None, math.inf
        self._on_ring()
