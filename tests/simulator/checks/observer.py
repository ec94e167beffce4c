"""Watches one coordinator: what it was told, and what it then says to services and nodes."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from edgesched._errors import TaskError
from edgesched._protocol.wire import Assign, Offer, Row, Running
from edgesched._spec import limits
from edgesched._spec.task import Report, Task
from edgesched_coordinator import events
from edgesched_coordinator.effects import Effect
from edgesched_coordinator.ledger.rows import Key, read
from edgesched_coordinator.scheduler import Scheduler
from edgesched_coordinator.usage.records import USAGE_SERVICE
from tests.simulator.checks.checker import ACCEPTED, Checker, Dispatch, Order
from tests.simulator.timeline import Process, Violation


class _Expiries(list[Key]):
    """Stands in for the table's list, which the scheduler empties before anyone else could look."""

    def __init__(self, observer: "Observer") -> None:
        self._observer = observer

    def append(self, key: Key) -> None:
        self._observer.expiring(key)
        super().append(key)


class Observer:
    def __init__(
        self, checker: Checker, process: Process, scheduler: Scheduler, members: Collection[str]
    ) -> None:
        self._checker = checker
        self._process = process
        self.inside = scheduler._sources  # only checks may look in here
        self._members = members
        self._ended: dict[Key, Order] = {}  # results that it has given, or been offered
        self._unsent: set[tuple[int, str]] = set()  # the attempts and nodes that gangs still lack
        self._given: set[Key] = set()
        self._offered: set[Key] = set()
        self.inside.table.expired = _Expiries(self)
        self._overhear(scheduler)

    def _overhear(self, scheduler: Scheduler) -> None:
        """From now on it sees each event before the scheduler does."""
        handle = scheduler.handle

        def overheard(event: events.Event, now: float) -> list[Effect]:
            if isinstance(event, events.NodeJoined):
                self.joined(event.running)
            elif isinstance(event, events.Received) and isinstance(event.message, Offer):
                self.offered([row for row in event.message.rows if row.service != USAGE_SERVICE])
            return handle(event, now)

        scheduler.handle = overheard

    def joined(self, running: Collection[Running]) -> None:
        for one in running:
            self._checker.timeline.counts["ended attempt reported" if one.finished else "adoption"] += 1

    def offered(self, rows: Collection[Row]) -> None:
        for row in rows:
            key, order = (row.service, row.id), self._checker.order(row)
            self._offered.add(key)
            if order.state:
                if self._ended.get(key, order) != order:
                    self._checker.timeline.note("two results merged", self._process.name, row.id)
                self._ended[key] = max(order, self._ended.get(key, order))

    @contextmanager
    def submitting(self, service: str, spec: Task) -> Iterator[None]:
        """A merge may bring more tasks than the limit, but a service may add none then."""
        table, key = self.inside.table, (service, spec.id)
        offered = self._offered - self._checker.expired
        known = (table.rank(key) is not None) or key in self._offered
        live = sum(name == key[0] and not task.report for (name, _), task in table.tasks.items())
        try:
            yield
        except TaskError as error:
            needed = {(service, task_id) for task_id in spec.after}
            unknown = error.message.startswith("the task needs") and needed <= offered
            if unknown or (key in offered and error.code != "conflict"):
                raise Violation(
                    "nothing lost", f"{spec.id} is rejected despite the ledger: {error}"
                ) from None
            raise
        self._checker.admissions[key] += not known
        if not known and live >= limits.WAITING_TASKS:
            raise Violation("bounded", f"{key[1]} was taken on with {live} tasks unfinished")

    def expiring(self, key: Key) -> None:
        kept = self.inside.table.newest(key[0], 1000, False, self._process.now)
        if sum(task.report is not None for task in kept) < limits.FINISHED_TASKS:
            raise Violation("nothing lost", f"the result of {key[1]} expired while there was room")
        self._checker.timeline.note("result expired", self._process.name, key[1])
        self._checker.expired.add(key)

    def announced(self, key: Key, report: Report) -> None:
        if report.state == "rejected":
            self._checker.timeline.note("withdrawn", self._process.name, key[1])
        else:
            self._told(key, report, max(report.copies, self._copies_due()))

    def repeated(self, key: Key, report: Report) -> None:
        """It answers from what it announced before."""
        task = self.inside.table.get(key, self._process.now)
        self._told(key, report, (task and task.ledger.copies) or 1)

    def dispatched(self, node: str, assign: Assign) -> None:
        checker, key = self._checker, (assign.service, assign.task.id)
        self._check_not_below(key, ACCEPTED)
        launch = assign.launch
        if launch and launch.rank:
            if (assign.attempt, node) not in self._unsent:
                raise Violation("whole gangs", f"{node} is sent a part of {key[1]} that has no rank 0")
            self._unsent.remove((assign.attempt, node))
            return
        if launch:
            if len({member.node for member in launch.members}) != assign.task.gang_size:
                raise Violation("whole gangs", f"{key[1]} is not on {assign.task.gang_size} nodes")
            self._unsent.update((assign.attempt, member.node) for member in launch.members[1:])
        if not assign.task.durable:
            return
        order = Order(0, assign.dispatches)
        checker.acknowledged("dispatched", key, order, self._copies_due())
        started_at = self.inside.cluster.nodes[node].attempts[assign.attempt].started_at
        if started_at == self._process.now and assign.attempts == 1:  # it waited for no commit
            checker.timeline.counts["preassigned attempt sent"] += 1
        dispatch = Dispatch(node, (assign.fingerprint, assign.voters))
        dispatch.progress = launch.checkpoint.size_bytes if launch and launch.checkpoint else 0
        checker.dispatches[assign.attempt] = dispatch

    def flushed(self) -> None:
        if self._unsent:
            raise Violation("whole gangs", f"a rank 0 was sent without {sorted(self._unsent)}")

    def _copies_due(self) -> int:
        return min(2, len(self._members))

    def _told(self, key: Key, report: Report, copies: int) -> None:
        checker, now = self._checker, self._process.now
        row = self.inside.table.row(key, now)
        if key not in checker.durable or key in checker.expired:
            return
        if row is None:
            raise Violation("synced first", f"{key[1]} was {report.state}, and has no row")
        if key in self._given and not report.final:
            raise Violation("never reopens", f"{key[1]} is {report.state} after its result was given")
        order = ACCEPTED
        if report.final:
            order = checker.order(row)
            if report.error and report.error.code == "unplaceable":
                raise Violation("nothing lost", f"{key[1]} was accepted, and then found unplaceable")
            if (record := read(row)).report != report:
                raise Violation("one result", f"{key[1]} was told a result that is not the one in the ledger")
            if report.error and report.error.code == "lost" and not record.task.retries:
                checker.lost(key, record)
            self._check_not_below(key, order)
            self._ended[key] = order
            self._given.add(key)
        checker.acknowledged(report.state, key, order, copies)
        checker.timeline.counts[f"acknowledged with {'one copy' if copies == 1 else 'two copies'}"] += 1

    def _check_not_below(self, key: Key, order: Order) -> None:
        if order < self._ended.get(key, order) and key not in self._checker.expired:
            raise Violation("never reopens", f"{self._process.name} went back on the result of {key[1]}")
