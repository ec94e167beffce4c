"""A board's turn-taking: it has one worker at most, and its jobs run in the order that they came."""

import asyncio
from collections import deque
from collections.abc import Callable, Collection

from edgesched._errors import Failure
from edgesched._protocol.advert import Warm
from edgesched_agent.child.job import Outcome
from edgesched_agent.workers.worker import Run, Worker


class Board:
    def __init__(self, start: Callable[[Run], None], retire: Callable[[Worker], None]) -> None:
        self.worker: Worker | None = None  # until its process has exited
        self.reprogrammings = 0
        self._waiting: deque[Run] = deque()  # admission bounds it
        self._start = start
        self._retire = retire

    def image(self) -> str | None:
        """The digest of the binary that it holds."""
        if self.worker is None or self.worker.is_reprogramming:
            return None
        return next((program.partition(":")[2] or program for program in self.worker.programs), None)

    def stays_with(self, files: Collection[str]) -> bool:
        """Whether it will still hold its image for a later job that needs these files."""
        worker = self.worker
        programs = [run.job.program for run in (worker and worker.run, *self._waiting) if run]
        if worker is None or any(map(worker.must_reprogram, programs)):
            return False
        return not files or self.image() in files

    def warm(self) -> list[Warm]:
        """What the next job will find: so while it is being reprogrammed, the new program."""
        worker = self.worker
        if run := self._waiting[-1] if self._waiting else worker and worker.run:
            return [] if run.failure else [Warm(run.group.device, run.group.account, run.job.program)]
        return worker.warm() if worker else []

    def enqueue(self, run: Run, *, first: bool = False) -> None:
        run.halt = lambda: self._withdraw(run)
        self._waiting.insert(0 if first else len(self._waiting), run)
        self.advance()

    def advance(self) -> None:
        """Call whenever its worker falls idle or ends."""
        while self._waiting:
            run, worker = self._waiting[0], self.worker
            if worker is None or (worker.is_idle and worker.group == run.group):
                self._start(self._waiting.popleft())
            elif worker.is_stuck:
                problem = "is stuck in its driver, and cannot be killed"
                run.stop(Failure("crashed", f"the last worker of {run.group.device} {problem}"))
            else:
                if worker.is_idle:
                    self._retire(worker)
                return

    def stop_waiting(self, failure: Failure) -> None:
        for run in list(self._waiting):
            run.stop(failure)

    def _withdraw(self, run: Run) -> None:
        self._waiting.remove(run)
        run.halt = None
        asyncio.get_running_loop().call_soon(run.done, Outcome(failure=run.failure))
