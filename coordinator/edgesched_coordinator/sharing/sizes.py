"""Whether jobs that need a whole host get as much of what they ask for as smaller ones."""

from collections.abc import Iterable

from edgesched_coordinator.sharing.jobs import WHOLE, Host, Job

_LAG = 0.97
_GAIN = 120  # small jobs that a large one counts as, for each unit of service that large ones lack
_REMEMBERED = 20_000  # jobs; then all that came before counts half


class Sizes:
    def __init__(self, hosts: Iterable[Host]) -> None:
        self._widest = max([2, *(len(host.whole.shares) for host in hosts)])
        self._asked = [0.0, 0.0]  # devices, of small jobs and of large ones
        self._served = [0.0, 0.0]
        self._count = 0
        self.large_service = 1.0  # the share of large jobs that has finished, over that of small ones
        self.do_large_lag = False  # by enough to stop small jobs for them

    def note(self, host: Host) -> None:
        self._widest = max(self._widest, len(host.whole.shares))

    def is_large(self, job: Job) -> bool:
        shape = job.shape
        return shape.devices * shape.share >= self._widest * WHOLE or (
            shape.members > 1 and shape.devices > 0
        )

    def asked(self, job: Job, sign: int = 1) -> None:
        if _counts(job):
            self._asked[self.is_large(job)] += sign * job.shape.size
            self._count += 1
            if self._count % _REMEMBERED == 0:
                self._asked, self._served = (
                    [half / 2 for half in pair] for pair in (self._asked, self._served)
                )
            self._compare()

    def served(self, job: Job) -> None:
        if _counts(job):
            self._served[self.is_large(job)] += job.shape.size
            self._compare()

    def weight_of_large(self) -> float:
        """How many small jobs are better stopped than one large one."""
        return 1 + _GAIN * max(0.0, 1 - self.large_service)

    def _compare(self) -> None:
        small = self._served[False] * self._asked[True]
        self.large_service = self._served[True] * self._asked[False] / small if small > 0 else 1.0
        self.do_large_lag = self.large_service < _LAG


def _counts(job: Job) -> bool:
    return job.shape.devices > 0 and not (job.debug or job.guest)
