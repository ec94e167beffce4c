"""Each account's next jobs: only these may stop other work, or have hosts reserved."""

from collections.abc import Sequence

from edgesched_coordinator.fairshare.engine.accounts import Branch
from edgesched_coordinator.fairshare.engine.jobs import Claimant, Host, Job, Shape

_MOST_SHAPES = 1024  # whose hosts are remembered


class QueueHeads:
    def __init__(self, hosts: Sequence[Host]) -> None:
        self._hosts = hosts
        self._suiting: dict[Shape, list[Host]] = {}
        self._by_job: dict[Job, Claimant] = {}
        self._by_queue: dict[tuple[Branch, bool], tuple[list[Job] | None, list[Claimant]]] = {}

    def get(self, job: Job) -> Claimant | None:
        return self._by_job.get(job)

    def suiting(self, shape: Shape) -> list[Host]:
        """The hosts that could fit it, if they were empty."""
        if (hosts := self._suiting.get(shape)) is None:
            if len(self._suiting) >= _MOST_SHAPES:
                self._suiting.clear()
            named = (host for host in self._hosts if shape.host in (None, host.name))
            hosts = self._suiting[shape] = [host for host in named if host.could_fit(shape)]
        return hosts

    def among(
        self, heads: list[Job], branch: Branch, now: float, *, jumps: bool
    ) -> tuple[list[Claimant], list[Job]]:
        """An account's next jobs, and those that no longer are.

        A job is next if a host suits it that suits no job before it. So one that waits for a host of its
        own, or for one that is down, holds up no other.
        """
        known, old = self._by_queue.get((branch, jumps), (None, []))
        if known == heads:
            return old, []
        new: list[Claimant] = []
        wanted: set[Host] = set()
        all_wanted = False
        for job in heads:
            if job.placeholder:  # its hosts are not looked up: it has a shape of its own, and soon goes
                is_next = True
            elif all_wanted:
                continue
            else:
                hosts = self.suiting(job.shape)
                if is_next := len(hosts) >= job.shape.members and not wanted.issuperset(hosts):
                    all_wanted = len(hosts) == len(self._hosts)
                    wanted.update(() if all_wanted or job is heads[-1] else hosts)
            if is_next:
                new.append(self._by_job.setdefault(job, Claimant(job, branch, jumps, now)))
        passed = [one.job for one in old if one not in new and self._by_job.get(one.job) is one]
        for job in passed:
            del self._by_job[job]
        self._by_queue[branch, jumps] = heads, new
        return new, passed

    def drop(self, job: Job) -> None:
        """It has left its queue."""
        if one := self._by_job.pop(job, None):
            key = (one.branch, one.jumps)
            self._by_queue[key] = None, [other for other in self._by_queue[key][1] if other is not one]

    def reconsider(self) -> None:
        """Each may seek room again."""
        for one in self._by_job.values():
            one.has_sought_room = False

    def hosts_changed(self) -> None:
        self._suiting.clear()
        self._by_queue = {key: (None, old) for key, (_, old) in self._by_queue.items()}
        self.reconsider()
