"""How long requests hold a replica, learned by the shape of their inputs. Pure."""

import math
from collections import deque

from edgesched._protocol.wire import Infer

_SHAPES = 512
_SAMPLES = 64
_LATEST = 9
# How many of its own run times pass before a refused shape is measured again.
_RETRY_IF_IT_ONCE_FIT, _RETRY_OTHERWISE = 4, 50
_RETRY_S = 0.1


def shape_of(request: Infer) -> tuple[int, int]:
    """A key for its shape, and its size in bytes. Strings and raw bytes count by their rough length."""
    if request.raw is not None:
        return -len(request.raw).bit_length(), len(request.raw)
    shapes = [(one.name, one.dtype, one.shape, len(one.data).bit_length()) for one in request.inputs]
    return hash((request.outputs, *shapes)), sum([len(one.data) for one in request.inputs])


class Timing:
    """Of one shape. Until it has run, a guess."""

    __slots__ = (
        "_best_s",
        "_samples",
        "has_run",
        "mean_s",
        "measured_at",
        "size_bytes",
        "spread_s",
        "usual_s",
    )

    def __init__(self, size_bytes: int, guess_s: float) -> None:
        self.size_bytes = size_bytes
        self.usual_s = self.mean_s = guess_s
        self.spread_s = guess_s / 2  # from the usual time to the tail
        self.measured_at = -math.inf
        self.has_run = False
        self._best_s = math.inf
        self._samples: deque[float] = deque(maxlen=_SAMPLES)

    @property
    def is_measured(self) -> bool:
        return bool(self._samples)

    def is_in_doubt(self, budget_s: float, now: float) -> bool:
        """A shape that is always refused would otherwise never be seen to have become quick again."""
        may_fit = self._best_s <= budget_s or len(self._samples) == 1  # a first run is often slow
        runs = _RETRY_IF_IT_ONCE_FIT if may_fit else _RETRY_OTHERWISE
        return now - self.measured_at >= max(_RETRY_S, runs * self.usual_s)

    def add(self, held_s: float, now: float, *, afresh: bool = False) -> None:
        if afresh or not self._samples:
            self._samples.clear()
            self.mean_s = held_s
        self._samples.append(held_s)
        self._best_s, self.measured_at = min(self._best_s, held_s), now
        latest, ranked = sorted(list(self._samples)[-_LATEST:]), sorted(self._samples)
        self.usual_s = latest[(len(latest) - 1) // 2]
        self.spread_s = ranked[-2 if len(ranked) > _LATEST else -1] - self.usual_s  # one stall is no tail
        mean_s = self.mean_s + (held_s - self.mean_s) / 16
        self.mean_s = min(max(mean_s, self.usual_s), 2 * self.usual_s)


class RunTimes:
    def __init__(self) -> None:
        self.warm_up_s = 0.0  # on made-up inputs, which are small
        self._timings: dict[int, Timing] = {}  # the longest unused first

    def of(self, shape: int, size_bytes: int) -> Timing:
        timing = self._timings.pop(shape, None) or Timing(size_bytes, self._guess_s(size_bytes))
        self._timings[shape] = timing
        if len(self._timings) > _SHAPES:
            del self._timings[next(iter(self._timings))]
        return timing

    def _guess_s(self, size_bytes: int) -> float:
        """Between its neighbours in size. It errs low: a request is not refused on a guess alone."""
        known = [(one.size_bytes, one.usual_s) for one in self._timings.values() if one.is_measured]
        below = max((point for point in known if point[0] <= size_bytes), default=None)
        above = min((point for point in known if point[0] > size_bytes), default=None)
        if above is None:
            return below[1] if below else self.warm_up_s
        low_bytes, low_s = below or (0, 0.0)
        return low_s + (above[1] - low_s) * (size_bytes - low_bytes) / (above[0] - low_bytes)
