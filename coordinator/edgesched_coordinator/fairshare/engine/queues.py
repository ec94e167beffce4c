"""The jobs that accounts have waiting."""

import heapq
from collections.abc import Iterator
from operator import attrgetter

from edgesched_coordinator.fairshare.engine.accounts import Branch
from edgesched_coordinator.fairshare.engine.jobs import Job, Shape

_Kind = tuple[Shape, bool]
_by_rank = attrgetter("rank")


class Queues:
    """Jobs of one kind fit or fail together, so only the first of each kind is ever looked at."""

    def __init__(self) -> None:
        self._heaps: dict[Branch, dict[_Kind, list[tuple[tuple[float, ...], Job]]]] = {}
        self._heads: dict[Branch, list[Job]] = {}
        self._jobs: set[Job] = set()

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def __iter__(self) -> Iterator[Branch]:
        return iter(self._heaps)

    def has(self, job: Job) -> bool:
        return job in self._jobs

    def heads(self, branch: Branch) -> list[Job]:
        """In order."""
        if (heads := self._heads.get(branch)) is None:
            firsts = (heap[0][1] for heap in self._heaps[branch].values())
            heads = self._heads[branch] = sorted(firsts, key=_by_rank)
        return heads

    def startable(self, branch: Branch, now: float) -> list[Job]:
        """The heads that its caps allow. None overtakes one that waits for a cap: that one would starve."""
        if not branch.capped:
            return self.heads(branch)
        jobs, blocked = [], False
        for job in self.heads(branch):
            if not branch.is_barred(size := job.shape.size):
                blocked = blocked or branch.cap_reached(size, now) is not None
                if not (blocked and size):
                    jobs.append(job)
        return jobs

    def add(self, job: Job, branch: Branch) -> None:
        heap = self._heaps.setdefault(branch, {}).setdefault(_kind(job), [])
        heapq.heappush(heap, (job.order, job))
        self._jobs.add(job)
        if heap[0][1] is job:
            self._heads.pop(branch, None)

    def remove(self, job: Job, branch: Branch) -> None:
        heaps = self._heaps[branch]
        heap = heaps[_kind(job)]
        if heap[0][1] is job:
            heapq.heappop(heap)
        else:
            heap.remove((job.order, job))
            heapq.heapify(heap)
        self._jobs.remove(job)
        self._heads.pop(branch, None)
        if not heap:
            del heaps[_kind(job)]
        if not heaps:
            del self._heaps[branch]


def _kind(job: Job) -> _Kind:
    return job.shape, job.min_runtime_s == 0
