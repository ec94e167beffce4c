"""Every task that the coordinator has in memory, with the bounds on how many."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from edgesched._errors import TaskError
from edgesched._protocol.records import OPERATOR
from edgesched._protocol.wire import ANY_SERVICE, Row
from edgesched._spec import limits
from edgesched._text import quoted, size_text
from edgesched_coordinator.ledger.result_cache import Result, ResultCache
from edgesched_coordinator.ledger.rows import Key, from_row, rank_of, to_row
from edgesched_coordinator.tasks.state import TaskState


@dataclass(slots=True)
class _ServiceTasks:
    """One service's unfinished tasks."""

    live: int = 0
    live_bytes: int = 0


def keys_named(service: str, task_id: str) -> list[Key]:
    """What to look up before `Table.find`."""
    if service != OPERATOR:
        return [(service, task_id)]
    owner, _, bare = task_id.rpartition("/")
    return [(owner or ANY_SERVICE, bare)]


class Table:
    def __init__(self, first_number: int = 1) -> None:
        self.cache = ResultCache(first_number)
        self.tasks: dict[Key, TaskState] = {}  # the unfinished, and the latest finished with their scores
        self.ended: Counter[str] = Counter()  # by state
        self._results = self.cache.results
        self._services: dict[str, _ServiceTasks] = {}
        self._recent: deque[TaskState] = deque()
        self._recent_bytes = 0
        self._unfinished: dict[tuple[str, str], dict[TaskState, None]] = {}  # by service and account
        self._unsorted: set[tuple[str, str]] = set()  # those that recovery has added older tasks to
        self._latest = -math.inf

    @property
    def live(self) -> int:
        return sum(own.live for own in self._services.values())

    def unfinished_task(self, key: Key) -> TaskState | None:
        return task if (task := self.tasks.get(key)) and not task.report else None

    def get(self, key: Key, now: float) -> TaskState | None:
        """A durable task that has ended may be on disk alone. See `Lookups.find`."""
        if (task := self.tasks.get(key)) is None and (result := self._results.get(key)):
            task = from_row(result.row_at(now), 0, now)
            task.ledger.durable = result.durable
            self._remember(task)
        return task

    def known(self, key: Key, now: float) -> TaskState:
        if task := self.get(key, now):
            return task
        raise TaskError("not_found", f"the coordinator knows no task {quoted(key[1])}")

    def find(self, service: str, task_id: str, now: float) -> TaskState:
        """The operator may name any service's task, as SERVICE/ID or by an id that only one uses."""
        if service == OPERATOR and not self.get((service, task_id), now):
            owner, _, bare = task_id.rpartition("/")
            owners = [owner] if owner else sorted({*self._services, *self.cache.services})
            found = [task for name in owners if (task := self.get((name, bare), now))]
            if len(found) == 1:
                return found[0]
            if found:
                choices = ", ".join(f"{task.service.name}/{bare}" for task in found[:8])
                raise TaskError("conflict", f"several services have a task {quoted(bare)}: {choices}")
        return self.known((service, task_id), now)

    def newest(self, service: str, limit: int, live_only: bool, now: float) -> list[TaskState]:
        found = [
            task
            for (name, _), task in self.tasks.items()
            if service in (name, OPERATOR) and not (live_only and task.report)
        ]
        others = (
            one
            for key, one in self._results.items()
            if service in (key[0], OPERATOR) and key not in self.tasks
        )
        for result in () if live_only else heapq.nlargest(limit, others, key=lambda one: one.ended_at):
            found.append(from_row(result.row_at(now), 0, now))
        return heapq.nlargest(limit, found, key=lambda task: (task.submitted_at, task.queue.order[-1]))

    def unfinished(self) -> Mapping[tuple[str, str], Collection[TaskState]]:
        """By service and account, the oldest first."""
        for key in self._unsorted & self._unfinished.keys():
            self._unfinished[key] = dict.fromkeys(sorted(self._unfinished[key], key=lambda e: e.submitted_at))
        self._unsorted.clear()
        return self._unfinished

    def rank(self, key: Key) -> bytes | None:
        if result := self._results.get(key):
            return result.row.rank
        return rank_of(task) if (task := self.unfinished_task(key)) else None

    def row(self, key: Key, now: float) -> Row | None:
        """What to write to the ledger for this task, if anything. A result that is not whole is safe."""
        if result := self._results.get(key):
            return result.row_at(now) if result.durable and result.row.payload is not None else None
        task = self.tasks.get(key)
        return to_row(task, now) if task and task.ledger.durable else None

    def durable_keys(self) -> Iterator[Key]:
        """The unfinished first: they matter most."""
        yield from (key for key, task in self.tasks.items() if task.ledger.durable and not task.report)
        yield from (key for key, result in self._results.items() if result.durable)

    def check_room(self, service: str, size_bytes: int) -> None:
        own = self._of(service)
        if own.live >= limits.WAITING_TASKS:
            limit = f"{limits.WAITING_TASKS:,} tasks"
        elif own.live_bytes + size_bytes > limits.WAITING_BYTES:
            limit = f"{size_text(limits.WAITING_BYTES)} of tasks"
        else:
            return
        raise TaskError("overloaded", f"the service {service!r} already has its limit of {limit} unfinished")

    def add(self, task: TaskState) -> None:
        self.tasks[task.key] = task
        own = self._of(task.service.name)
        own.live += 1
        own.live_bytes += task.ledger.size_bytes
        owner = (task.service.name, task.account)
        self._unfinished.setdefault(owner, {})[task] = None
        if task.submitted_at < self._latest:
            self._unsorted.add(owner)
        else:
            self._latest = task.submitted_at

    def remove(self, task: TaskState) -> None:
        """Forgets an unfinished task."""
        del self.tasks[task.key]
        own = self._of(task.service.name)
        own.live -= 1
        own.live_bytes -= task.ledger.size_bytes
        owner = (task.service.name, task.account)
        del self._unfinished[owner][task]
        if not self._unfinished[owner]:
            del self._unfinished[owner]

    def retire(self, task: TaskState, row: Row, now: float, copies: int = 0) -> None:
        assert task.report is not None
        self.remove(task)
        self.ended[task.report.state] += 1
        self.cache.keep(row, now, durable=task.ledger.durable, copies=copies)
        task.ledger.size_bytes = len(row.body)
        self._remember(task)

    def keep_result(self, row: Row, now: float, *, copies: int = 0) -> Result:
        """In place of any other result with its id."""
        self.tasks.pop((row.service, row.id), None)
        return self.cache.keep(row, now, copies=copies)

    def forget_ended(self, key: Key) -> None:
        """Call as its result leaves the cache."""
        self.tasks.pop(key, None)

    def _remember(self, task: TaskState) -> None:
        self.tasks[task.key] = task
        self._recent.append(task)
        self._recent_bytes += task.ledger.size_bytes
        while len(self._recent) > limits.EXPLAINED_TASKS or self._recent_bytes > limits.MESSAGE_BYTES:
            oldest = self._recent.popleft()
            self._recent_bytes -= oldest.ledger.size_bytes
            if self.tasks.get(oldest.key) is oldest:
                del self.tasks[oldest.key]

    def _of(self, service: str) -> _ServiceTasks:
        return self._services.get(service) or self._services.setdefault(service, _ServiceTasks())
