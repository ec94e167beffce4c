"""Device time over a sliding window."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate

_MARKS = 256  # in a window: what leaves it is known to within one of these steps


class Meter:
    __slots__ = ("_at", "_marks", "_total_s", "_window_s", "devices")

    def __init__(self, window_s: float, now: float) -> None:
        self.devices = 0.0  # held at this moment
        self._window_s = window_s
        self._total_s = 0.0
        self._at = now
        self._marks = deque([(now, 0.0)])  # times, and the total at each

    def change(self, devices: float, now: float) -> None:
        self._total_s += self.devices * (now - self._at)
        self._at = now
        self.devices = round(self.devices + devices, 6)
        marks = self._marks
        # The last mark is always the last change, so that a quiet period is known to have been quiet.
        if len(marks) > 1 and now - marks[-2][0] < self._window_s / _MARKS:
            marks.pop()
        marks.append((now, self._total_s))

    def top_up(self, steps_s: Sequence[float], now: float) -> bool:
        """Takes another's word for the window, in equal steps, if that knows of more than this has seen."""
        if is_news := sum(steps_s) > self.used_s(now):
            step_s, totals = self._window_s / len(steps_s), list(accumulate(steps_s, initial=0.0))
            self._marks = deque((now - (len(steps_s) - n) * step_s, total) for n, total in enumerate(totals))
            self._total_s, self._at = totals[-1], now
        return is_news

    def used_s(self, now: float) -> float:
        marks, since = self._marks, now - self._window_s
        while len(marks) > 1 and marks[1][0] <= since:
            marks.popleft()
        at, before_s = marks[0]
        if at < since:
            devices = (marks[1][1] - before_s) / (marks[1][0] - at) if len(marks) > 1 else self.devices
            before_s += devices * (since - at)
        return self._total_s + self.devices * (now - self._at) - before_s
