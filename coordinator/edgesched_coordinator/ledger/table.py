"""Every task that the coordinator knows, with the bounds on how many."""

import heapq
import math
from bisect import bisect_left, insort
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from msgspec import Struct

from edgesched._errors import TaskError
from edgesched._protocol.records import OPERATOR
from edgesched._protocol.wire import Row
from edgesched._spec import limits
from edgesched._text import quoted, size_text
from edgesched_coordinator.ledger.rows import Key, from_row, has_failed, rank_of, to_row
from edgesched_coordinator.tasks.state import TaskState


class _Result(Struct, frozen=True, order=True, gc=False):
    """Packed, and out of the garbage collector's sight, since there are many. Ordered by age."""

    ended_at: float
    id: str
    rank: bytes
    body: bytes
    durable: bool


@dataclass(slots=True)
class _ServiceTasks:
    """One service's tasks."""

    live: int = 0
    live_bytes: int = 0
    results: dict[str, _Result] = field(default_factory=dict)
    result_bytes: int = 0
    by_age: list[_Result] = field(default_factory=list)  # a heap, which may hold superseded ones too
    failures: list[_Result] = field(default_factory=list)  # those of its results that failed, by age

    def drop(self, result: _Result) -> None:
        del self.results[result.id]
        self.result_bytes -= len(result.body)
        if has_failed(result.rank):
            del self.failures[bisect_left(self.failures, result)]


class Table:
    def __init__(self) -> None:
        self.tasks: dict[Key, TaskState] = {}  # the unfinished, and the latest finished with their scores
        self.ended: Counter[str] = Counter()  # by state
        self.expired: list[Key] = []  # results that the ledger has yet to drop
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
        if (task := self.tasks.get(key)) is None and (result := self._result(key)):
            task = from_row(_row(key[0], result, now), 0, now)
            task.ledger.size_bytes, task.ledger.durable = len(result.body), result.durable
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
            owners = [owner] if owner else sorted(self._services)
            found = [task for name in owners if (task := self.get((name, bare), now))]
            if len(found) == 1:
                return found[0]
            if found:
                choices = ", ".join(f"{task.service.name}/{bare}" for task in found[:8])
                raise TaskError("conflict", f"several services have a task {quoted(bare)}: {choices}")
        return self.known((service, task_id), now)

    def newest(self, service: str, limit: int, live_only: bool, now: float) -> list[TaskState]:
        names = list(self._services) if service == OPERATOR else [service]
        found = [e for (name, _), e in self.tasks.items() if name in names and not (live_only and e.report)]
        for name in () if live_only else names:
            for result in heapq.nlargest(limit, self._of(name).results.values()):
                if (name, result.id) not in self.tasks:
                    found.append(from_row(_row(name, result, now), 0, now))
        return heapq.nlargest(limit, found, key=lambda task: (task.submitted_at, task.queue.order[-1]))

    def unfinished(self) -> Mapping[tuple[str, str], Collection[TaskState]]:
        """By service and account, the oldest first."""
        for key in self._unsorted & self._unfinished.keys():
            self._unfinished[key] = dict.fromkeys(sorted(self._unfinished[key], key=lambda e: e.submitted_at))
        self._unsorted.clear()
        return self._unfinished

    def failures(self, now: float) -> dict[str, Iterator[Row]]:
        """By service, the latest first. They may be read while the table changes."""
        return {
            name: map(partial(_row, name, now=now), own.failures[::-1])
            for name, own in self._services.items()
        }

    def rank(self, key: Key) -> bytes | None:
        if result := self._result(key):
            return result.rank
        return rank_of(task) if (task := self.unfinished_task(key)) else None

    def row(self, key: Key, now: float) -> Row | None:
        """What the ledger should hold for this task, if anything."""
        if result := self._result(key):
            return _row(key[0], result, now) if result.durable else None
        task = self.tasks.get(key)
        return to_row(task, now) if task and task.ledger.durable else None

    def durable_keys(self) -> Iterator[Key]:
        """The unfinished first: they matter most."""
        yield from (key for key, task in self.tasks.items() if task.ledger.durable and not task.report)
        for name, own in self._services.items():
            yield from ((name, result.id) for result in own.results.values() if result.durable)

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

    def retire(self, task: TaskState, row: Row, now: float) -> None:
        assert task.report is not None
        self.remove(task)
        self.ended[task.report.state] += 1
        self.keep_result(row, now, durable=task.ledger.durable)
        task.ledger.size_bytes = len(row.body)
        self._remember(task)

    def keep_result(self, row: Row, now: float, *, durable: bool = True) -> None:
        """Keeps a result, in place of any other with its id."""
        own = self._of(row.service)
        if earlier := own.results.get(row.id):
            own.drop(earlier)
            self.tasks.pop((row.service, row.id), None)
        result = own.results[row.id] = _Result(now - row.age_s, row.id, row.rank, row.body, durable)
        own.result_bytes += len(row.body)
        heapq.heappush(own.by_age, result)
        if has_failed(row.rank):
            insort(own.failures, result)
        self._trim(row.service, own, now)

    def expire(self, now: float) -> None:
        for name, own in self._services.items():
            self._trim(name, own, now)

    def _trim(self, service: str, own: _ServiceTasks, now: float) -> None:
        while own.by_age and (
            len(own.results) > limits.FINISHED_TASKS
            or own.result_bytes > limits.FINISHED_BYTES
            or now - own.by_age[0].ended_at > limits.RETENTION_S
        ):
            result = heapq.heappop(own.by_age)
            if own.results.get(result.id) is result:
                own.drop(result)
                self.tasks.pop((service, result.id), None)
                if result.durable:
                    self.expired.append((service, result.id))

    def _remember(self, task: TaskState) -> None:
        if self._result(task.key) is None:
            return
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

    def _result(self, key: Key) -> _Result | None:
        return own.results.get(key[1]) if (own := self._services.get(key[0])) else None


def _row(service: str, result: _Result, now: float) -> Row:
    return Row(service, result.id, result.rank, now - result.ended_at, result.body)
