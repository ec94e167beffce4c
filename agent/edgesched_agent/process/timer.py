"""Timeouts for the agent's loops."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from time import monotonic

_LONGEST_TIMER_S = 3600.0
_TICK_S = 0.001  # the loop's timers count whole milliseconds, and one that fires early would spin


async def wait_for_event(event: asyncio.Event, timeout_s: float) -> None:
    """Returns once the event is set or the time has passed, and clears the event."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    event.clear()


class Timer:
    """A deadline that is cheap to move: the loop's timer is replaced only if it would ring too late."""

    def __init__(self, on_ring: Callable[[], None]) -> None:
        self.due = math.inf
        self._on_ring = on_ring
        self._handle: asyncio.TimerHandle | None = None
        self._handle_due = math.inf

    @property
    def is_set(self) -> bool:
        return self.due < math.inf

    def set(self, delay_s: float) -> None:
        self.set_at(monotonic() + delay_s)

    def set_at(self, due: float) -> None:
        if due < self._handle_due:
            self.cancel()
            now = monotonic()
            self._handle_due = min(due, now + _LONGEST_TIMER_S)
            self._handle = asyncio.get_running_loop().call_later(
                self._handle_due - now + _TICK_S, self._check
            )
        self.due = due

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()
        self.due = self._handle_due = math.inf

    def _check(self) -> None:
        due = self.due
        self.cancel()
        if monotonic() < due:
            self.set_at(due)
        else:
            self._on_ring()


class Alarm:
    """Wakes a core at its `wake_at`. Only an earlier time moves it, so it may ring with nothing due."""

    def __init__(self, on_ring: Callable[[], None]) -> None:
        self._timer = Timer(on_ring)
        self.cancel = self._timer.cancel

    def set(self, at: float) -> None:
        if at < self._timer.due:
            self._timer.set_at(at)
