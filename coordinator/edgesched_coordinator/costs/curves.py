"""One kernel's run time on one model of device, against the size of the task.

A curve has a point for each doubling of size that has been seen. Each device has a pace beside it, so that
one which slows down leaves the curve, and with it its siblings, alone.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, field

LEAST_MS = 0.001
MOST_MS = 1e9
MOST_PACE = 1000.0
PACES = 256
STALE_S = 30.0
OVERHEAD_MS = 10.0  # on a busy node, a shorter run may be all launch
_SAMPLES = 5
_SETTLED = 3  # samples, of which one may be an outlier
_BAND = 1.25  # within this factor, two times agree
_NEAR = 4  # and within this, two sizes
_STEEPEST = 2.0  # the greatest power of the size that a time is taken to grow by
_NOISE_MS = 0.5
_EXACT_MS = 0.05
_REMEMBERED = 64


def add_sample(samples: list[float], sample: float) -> float:
    """Returns the median of the latest few. Of two it is the lower, since outliers are slow."""
    samples.append(sample)
    del samples[:-_SAMPLES]
    return sorted(samples)[(len(samples) - 1) // 2]


def differ(one: float, other: float, factor: float = _BAND) -> bool:
    return one > other * factor or other > one * factor


def is_news(ms: float, told_ms: float) -> bool:
    return differ(ms, told_ms) and abs(ms - told_ms) > _NOISE_MS


@dataclass(slots=True)
class Point:
    work: int
    ms: float
    samples: list[float]
    clean: bool  # or else from runs that were cold or shared their device, which are only an upper bound
    told_ms: float = math.inf  # what it was when it last counted as news


@dataclass(slots=True)
class Pace:
    """How many times the curve's time one device takes."""

    factor: float = 1.0
    ratios: list[float] = field(default_factory=lambda: [1.0, 1.0])
    told: float = 1.0
    ran_at: float = -math.inf
    exact: int = 0  # runs in a row that were predicted to within _EXACT_MS


class Curve:
    def __init__(self, accelerated: bool, launch_ms: float, ms_per_work: float) -> None:
        """The two guesses stand in for what the points cannot tell yet."""
        self.accelerated = accelerated
        self.points: dict[int, Point] = {}  # by the bit length of their size
        self.paces: dict[str, Pace] = {}  # by device id
        self.ran_at = -math.inf
        self._launch_ms = launch_ms
        self._ms_per_work = ms_per_work
        self._predicted: dict[int, float] = {}

    def ms(self, work: int) -> float:
        if (ms := self._predicted.get(work)) is None:
            if len(self._predicted) >= _REMEMBERED:
                self._predicted.clear()
            ms = self._predicted[work] = min(max(self._predict(work), LEAST_MS), MOST_MS)
        return ms

    def is_familiar(self, work: int) -> bool:
        """Whether two runs of about this size stand behind the prediction."""
        return sum(len(point.samples) for point in self._near(work) if point.clean) >= 2

    def largest(self) -> Point:
        return self.points[max(self.points)]

    def distance(self, work: int) -> int:
        """To the nearest point, in doublings."""
        return min(abs(bits - work.bit_length()) for bits in self.points)

    def observe(self, device_id: str, work: int, run_ms: float, now: float, *, clean: bool) -> bool:
        """Returns whether this changed anything enough to be worth keeping."""
        if (pace := self.paces.get(device_id)) is None:
            if len(self.paces) >= PACES:
                del self.paces[min(self.paces, key=lambda name: self.paces[name].ran_at)]
            pace = self.paces[device_id] = Pace()
        rested = now - pace.ran_at >= STALE_S
        pace.ran_at = self.ran_at = now
        point = self.points.get(work.bit_length())
        is_settled = point is not None and point.clean and len(point.samples) >= _SETTLED
        exact = is_settled and abs(run_ms - self.ms(work) * pace.factor) < _EXACT_MS
        pace.exact = pace.exact + 1 if exact else 0
        if pace.exact > _SAMPLES:  # nothing to learn, and the smallest tasks have no time to spare
            return False
        run_ms = min(max(run_ms, LEAST_MS), MOST_MS)
        if not clean and any(other.clean for other in self._near(work)):
            return False
        if point is None or (clean and not point.clean):
            return self._found(work, run_ms / pace.factor, clean)
        ratio = run_ms / self.ms(work)
        # A millisecond of jitter in a tiny run must not multiply the time of the large ones.
        is_slight = run_ms < OVERHEAD_MS and run_ms * 10 < self.largest().ms
        if is_slight or not (is_settled and clean):
            return self._move(point, point.ms * ratio / pace.factor)
        news = self._follow(pace, ratio, rested) and run_ms > _NOISE_MS
        # While a device's other runs keep its pace, one that does not says that the point is wrong.
        agreed = not differ(ratio, pace.factor)
        if not agreed and sum(differ(other, pace.factor) for other in pace.ratios) <= 2:
            return self._move(point, point.ms * ratio / pace.factor) or news
        add_sample(point.samples, point.ms)
        return news

    def _near(self, work: int) -> list[Point]:
        return [p for p in self.points.values() if not differ(p.work, work, _NEAR)]

    def _found(self, work: int, ms: float, clean: bool) -> bool:
        samples = [ms]
        if any(other.clean for other in self._near(work)) and ms > 2 * self.ms(work):
            samples.append(self.ms(work))  # its neighbours outvote it, until it is seen again
        if clean:
            self.points = {
                bits: p for bits, p in self.points.items() if p.clean or differ(p.work, work, _NEAR)
            }
        self.points[work.bit_length()] = Point(work, min(samples), samples, clean, min(samples))
        self._predicted.clear()
        return True

    def _move(self, point: Point, sample_ms: float) -> bool:
        point.ms = add_sample(point.samples, min(max(sample_ms, LEAST_MS), MOST_MS))
        self._predicted.clear()
        if news := is_news(point.ms, point.told_ms):
            point.told_ms = point.ms
        return news

    def _follow(self, pace: Pace, ratio: float, rested: bool) -> bool:
        if ratio * 1.5 < pace.factor and (rested or pace.factor > 1.5):
            pace.ratios.clear()  # chance makes a run slow, never quick: the device has recovered
        pace.factor = add_sample(pace.ratios, min(max(ratio, 1 / MOST_PACE), MOST_PACE))
        if news := differ(pace.factor, pace.told, 2.0):
            pace.told = pace.factor
        return news

    def _predict(self, work: int) -> float:
        points = sorted(self.points.values(), key=lambda point: point.work)
        index = bisect_left(points, work, key=lambda point: point.work)
        if index < len(points) and points[index].work == work:
            return points[index].ms
        if 0 < index < len(points):
            return _through(points[index - 1], points[index], work)
        # Outside the points, the slope is taken over a span that noise cannot tilt much.
        edge = points[-1] if index else points[0]
        inward = reversed(points) if index else points
        far = next((point for point in inward if differ(point.work, edge.work, _NEAR - 1)), None)
        if far is None:
            fixed_ms = min(self._launch_ms, edge.ms)
            ms = fixed_ms + (edge.ms - fixed_ms) * work / edge.work
        else:
            ms = _through(far, edge, work) if index else _through(edge, far, work)
        if index:  # times that were all overhead must grow some day
            return max(ms, edge.ms + min(self._ms_per_work, edge.ms / edge.work) * (work - edge.work))
        return min(edge.ms, max(ms, min(self._launch_ms, edge.ms)))


def _through(low: Point, high: Point, work: int) -> float:
    """A fixed time and a power of the size, through two points. The power is 1 unless they are steeper."""
    span = high.work / low.work
    power = min(max(math.log(high.ms / low.ms) / math.log(span), 1.0), _STEEPEST)
    part: float = ((work / low.work) ** power - 1) / (span**power - 1)
    return low.ms + (high.ms - low.ms) * part
