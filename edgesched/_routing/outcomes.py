"""Counts how a caller's requests ended, and tells the coordinator.

Only a caller knows that. Replicas see none of the requests that found no route, and several tries of others.
"""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator

from edgesched._errors import TaskError
from edgesched._protocol.wire import Outcomes
from edgesched._spec.models import Outcome, outcome_of
from edgesched._transport.link import Link

_REPORT_S = 0.25


class OutcomeCounter:
    """Any thread may count."""

    def __init__(self) -> None:
        self.link: Callable[[], Link | None] = lambda: None  # to the coordinator
        self._deployed: Container[str] = ()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._latest: deque[tuple[str, Outcome]] = deque()  # which threads can share without a lock
        self._unsent: dict[str, Counter[Outcome]] = {}
        self._is_due = False

    def follow(self, deployed: Container[str]) -> None:
        """The models to count for, from a coordinator that has just spoken."""
        self._deployed, self._loop = deployed, asyncio.get_running_loop()
        self.report()

    def count(self, model: str, error: TaskError | None) -> None:
        if self._loop and model in self._deployed:
            self._latest.append((model, outcome_of(error.code if error else None)))
            if not self._is_due:
                self._is_due = True
                with contextlib.suppress(RuntimeError):  # another thread has closed the loop
                    self._loop.call_soon_threadsafe(self._loop.call_later, _REPORT_S, self.report)

    @contextlib.contextmanager
    def counting(self, model: str) -> Iterator[None]:
        """Around one request. One that its caller abandons has no outcome."""
        try:
            yield
        except TaskError as error:
            self.count(model, error)
            raise
        self.count(model, None)

    def report(self) -> None:
        self._is_due = False
        for (model, outcome), count in Counter(
            self._latest.popleft() for _ in range(len(self._latest))
        ).items():
            self._unsent.setdefault(model, Counter())[outcome] += count
        while self._unsent and (link := self.link()):
            model, counts = self._unsent.popitem()
            link.send(Outcomes(model, counts["missed"], counts["answered"], counts["failed"]))
            link.flush()
