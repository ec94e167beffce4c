"""When to save the checkpoint folder of a command that is running."""

import math
from typing import Literal

QUIET_S = 5.0  # longer than a program pauses between two files of one checkpoint
QUIET_BUT_OPEN_S = 45.0  # a file is open for writing: perhaps half written, perhaps a log
BUSY_S = 30.0  # never quiet: at a moment when no file is open for writing
BUSY_AND_OPEN_S = 120.0  # and then at any moment
_SOONEST_LOOK_S, _LATEST_LOOK_S = 1.0, 7.0
_LOOKING_SHARE = 0.02  # of one core


class SaveSchedule:
    def __init__(self, stamp: int) -> None:
        """`stamp` is that of the folder as the command finds it."""
        self._saved = self._seen = stamp
        self._changed_at = self._unsaved_since = math.inf

    def looked(self, stamp: int, is_being_written: bool, now: float) -> Literal["closed", "any"] | None:
        """Whether to save it now, and if so, at what kind of moment."""
        if stamp != self._seen:
            self._seen, self._changed_at = stamp, now
        if stamp == self._saved:
            self._unsaved_since = math.inf
            return None
        self._unsaved_since = min(self._unsaved_since, now)
        quiet_s, unsaved_s = now - self._changed_at, now - self._unsaved_since
        if is_being_written:
            return "any" if quiet_s >= QUIET_BUT_OPEN_S or unsaved_s >= BUSY_AND_OPEN_S else None
        return "closed" if quiet_s >= QUIET_S or unsaved_s >= BUSY_S else None

    def saved(self) -> None:
        """Also after a failure that trying again at once would not mend."""
        self._saved, self._unsaved_since = self._seen, math.inf


def next_look_s(look_took_s: float) -> float:
    return min(_LATEST_LOOK_S, max(_SOONEST_LOOK_S, look_took_s / _LOOKING_SHARE))
