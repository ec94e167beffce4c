"""What edgesched aims for, as ratios between figures of one run."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchmarks.peers.contests import Figure


class Target(NamedTuple):
    work: str
    peer: str | None  # None: the bound is on the figure itself
    at_most: bool
    bound: float
    ours: str = "edgesched"
    statistic: str = "median"


TARGETS = (
    Target("Inference, 64 B", "Ray actor", True, 0.5),
    Target("Inference, 64 B", "Ray actor", True, 1, statistic="p99"),
    Target("Inference, 600 KB", "Ray actor", True, 0.7),
    Target("Requests a second", "Ray Serve", False, 10),
    Target("Requests a second", "Ray actor", False, 1),
    Target("HTTP inference, 64 B", "LitServe", True, 1),
    Target("A task", "Ray", True, 0.6),
    Target("Tasks a second", "Ray", False, 1.5, ours="edgesched, durable"),
    Target("A task through a broker", "Celery", True, 1),
    Target("A 10 ms kernel", "Directly", True, 1.05),
    Target("A 10 ms model", "Directly", True, 1.05),
    Target("Moving 1 GB", "Bare TLS, to a file", False, 0.8),
    Target("Moving 1 GB", "Bare TLS, discarded", False, 0.8),
    Target("Idle memory", None, True, 50),
    Target("Idle CPU", None, True, 1),
    Target("Idle memory", "Ray", True, 0.12, ours="edgesched, coordinating"),
    Target("Idle memory by PSS", "Ray", True, 0.12, ours="edgesched, coordinating"),
    Target("Start to first result", "Ray", True, 0.6),
)


class Verdict(NamedTuple):
    target: Target
    unit: str
    ours: float
    theirs: float | None

    @property
    def ratio(self) -> float:
        return self.ours / (self.theirs or 1)

    @property
    def is_met(self) -> bool:
        return self.ratio <= self.target.bound if self.target.at_most else self.ratio >= self.target.bound

    @property
    def title(self) -> str:
        target = self.target
        notes = [target.ours.partition(", ")[2], target.statistic.replace("median", "")]
        return ", ".join([target.work, *filter(None, notes)])


def verdicts(figures: Iterable[Figure]) -> Iterator[Verdict]:
    """Of the targets whose figures were measured."""
    found = {(figure.work, figure.who): figure for figure in figures}
    for target in TARGETS:
        if ours := found.get((target.work, target.ours)):
            theirs = getattr(found[target.work, target.peer], target.statistic) if target.peer else None
            yield Verdict(target, ours.unit, getattr(ours, target.statistic), theirs)
