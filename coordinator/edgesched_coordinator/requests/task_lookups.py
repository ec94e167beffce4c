"""Brings tasks that have ended into memory, for the clients that ask about them."""

from collections import deque
from collections.abc import Callable, Collection

from edgesched._errors import TaskError
from edgesched._protocol.records import OPERATOR
from edgesched._protocol.wire import ANY_SERVICE, Latest
from edgesched._text import quoted
from edgesched_coordinator.events import FindLatest, FindTask
from edgesched_coordinator.ledger.clashes import other_key
from edgesched_coordinator.ledger.lookups import Then
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.ledger.table import keys_named
from edgesched_coordinator.lifecycle.lifecycle import Lifecycle
from edgesched_coordinator.requests.pending import NEXT_EVENT, PendingRequests, Wait
from edgesched_coordinator.requests.submissions import Submissions

_HELD_TICKS = 4  # not a time: a process that stalls must still get to use what was found


class TaskLookups:
    def __init__(self, life: Lifecycle, submissions: Submissions, pending: PendingRequests) -> None:
        self._cluster, self._ledger = life.cluster, life.ledger
        self._table, self._lookups = life.ledger.table, life.ledger.lookups
        self._submissions, self._pending = submissions, pending
        self._held: deque[list[Key]] = deque([[] for _ in range(_HELD_TICKS)])

    def tick(self) -> None:
        self._table.cache.unpin(self._held.popleft())
        self._held.append([])

    def task(self, request: FindTask, now: float) -> Wait[Key]:
        own = (request.service.name, request.task_id)
        keys = [own] if self._lookups.knows(own) else keys_named(*own)
        if request.accepted_as:
            keys.append(other_key(own, request.accepted_as))
        self._table.cache.pin(keys)  # so a node that comes meanwhile is asked too
        try:
            problem, now = yield from self._until(
                request, lambda then: self._lookups.find(keys, then, now, patient=False), now
            )
            while True:
                try:
                    self._hold([key := self._in_memory(request, now)])
                    return key
                except TaskError as error:
                    if error.code == "not_found" and problem:
                        cannot = f"cannot look for {quoted(request.task_id)}: {problem}"
                        raise TaskError("overloaded", cannot) from None
                    if error.code != "not_found" or not self._may_come(request, now):
                        raise
                now = yield NEXT_EVENT
        finally:
            self._table.cache.unpin(keys)

    def latest(self, request: FindLatest, now: float) -> Wait[None]:
        service = ANY_SERVICE if request.service.name == OPERATOR else request.service.name
        question = Latest(service, request.limit, False)
        yield from self._until(request, lambda then: self._lookups.latest(question, then, now), now)
        self._hold(list(self._table.cache.results))

    def _in_memory(self, request: FindTask, now: float) -> Key:
        task = self._table.find(request.service.name, request.task_id, now)
        if request.accepted_as in (b"", task.ledger.fingerprint):
            return task.key
        return self._table.known(other_key(task.key, request.accepted_as), now).key

    def _may_come(self, request: FindTask, now: float) -> bool:
        if self._ledger.expects_rows(now) or (request.accepted_as and self._cluster.down()):
            return True
        return self._submissions.is_waiting((request.service.name, request.task_id))

    def _hold(self, keys: Collection[Key]) -> None:
        self._table.cache.pin(keys)
        self._held[-1] += keys

    def _until(
        self, request: FindTask | FindLatest, look_up: Callable[[Then], None], now: float
    ) -> Wait[tuple[str | None, float]]:
        """Returns what the lookup calls back with."""
        answers: list[tuple[str | None, float]] = []

        def then(problem: str | None, now: float) -> None:
            answers.append((problem, now))
            self._pending.wake(request, now)

        look_up(then)
        while not answers:
            yield NEXT_EVENT
        return answers[0]
