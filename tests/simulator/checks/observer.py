"""Watches one coordinator: what it was told, and what it then says to services and nodes."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from edgesched._errors import TaskError
from edgesched._protocol.attempts import Fate
from edgesched._protocol.wire import Assign, Row, Running
from edgesched._spec import limits
from edgesched._spec.task import Report
from edgesched_coordinator import events
from edgesched_coordinator.effects import Effect
from edgesched_coordinator.ledger import payloads
from edgesched_coordinator.ledger.result_cache import Result
from edgesched_coordinator.ledger.rows import Key, read
from edgesched_coordinator.requests.submissions import Submission
from edgesched_coordinator.scheduler import Scheduler
from edgesched_coordinator.tasks.state import TaskState
from tests.simulator.checks.checker import ACCEPTED, Checker, Dispatch, Order
from tests.simulator.network import Link
from tests.simulator.node.disk import TWIN, Disk, identity, identity_of
from tests.simulator.timeline import Process, Violation

_REOPEN_S = 6.0  # for a node to notice that its disk works again


class Observer:
    def __init__(
        self, checker: Checker, process: Process, scheduler: Scheduler, members: Mapping[str, Link]
    ) -> None:
        self._checker = checker
        self._process = process
        self.inside = scheduler._sources  # only checks may look in here
        self._members = members
        self._ended: dict[
            tuple[Key, str], Order
        ] = {}  # results that it has given and has in memory, and their ids
        self._unsent: set[tuple[int, str]] = set()  # the attempts and nodes that gangs still lack
        self._evicted: dict[Key, Result] = {}  # an event may both announce a result and evict it
        self._replaced: dict[Key, list[Result]] = {}  # or both announce it and replace it
        self._overhear(scheduler)

    def _overhear(self, scheduler: Scheduler) -> None:
        """From now on it sees each event before the scheduler does."""
        handle, forget_ended = scheduler.handle, self.inside.table.forget_ended
        submissions = scheduler._tasks.submissions
        decide = submissions._decide

        def overheard(event: events.Event, now: float) -> list[Effect]:
            if isinstance(event, events.NodeJoined):
                self.joined(event.running)
            return handle(event, now)

        def evicted(key: Key) -> None:
            self._checker.timeline.counts["result evicted"] += 1
            self._evicted[key] = result = self.inside.table.cache.results[key]
            self._ended.pop((identity_of(result.row), key[1]), None)
            forget_ended(key)

        cache = self.inside.table.cache
        keep = cache.keep

        def kept(row: Row, now: float, *, durable: bool = True, copies: int = 0) -> Result:
            if earlier := cache.results.get(key := (row.service, row.id)):
                self._replaced.setdefault(key, []).append(earlier)
            return keep(row, now, durable=durable, copies=copies)

        cache.keep = kept

        end = scheduler._life.end

        def ended(task: TaskState, report: Report, now: float, row: Row | None = None, *copies: int) -> None:
            """A verdict is judged as it is made, since news that comes later may amend its row."""
            is_lost = report.error and report.error.code == "lost"
            if is_lost and not row and task.ledger.durable and not task.spec.retries:
                self._checker.lost(task.key, task.attempts)
            end(task, report, now, row, *copies)

        scheduler._life.end = ended

        def decided(submission: Submission, now: float) -> None:
            with self._submitting(submission):
                decide(submission, now)

        scheduler.handle, self.inside.table.forget_ended, submissions._decide = overheard, evicted, decided

    def joined(self, running: Collection[Running]) -> None:
        for one in running:
            self._checker.timeline.counts["ended attempt reported" if one.finished else "adoption"] += 1

    @contextmanager
    def _submitting(self, submission: Submission) -> Iterator[None]:
        """A merge may bring more tasks than the limit, but a service may add none then."""
        table, key = self.inside.table, submission.request.key
        known = self.inside.ledger.lookups.knows(key)
        live = sum(name == key[0] and not task.report for (name, _), task in table.tasks.items())
        twin = (
            self.inside.ledger.recovery.fingerprint((key[0], TWIN), self._process.now)
            if TWIN in submission.awaited
            else None
        )
        yield
        if known or not self.inside.ledger.lookups.knows(key):
            return
        self._checker.admissions[key] += 1
        request = submission.request
        if not request.prerequisites and any(arg.ref == f"{TWIN}/0" for arg in request.spec.args):
            self._checker.prerequisites.accepted(key, twin)
        if self._within_reach(identity(key, submission.fingerprint)).state:
            raise Violation("id stays taken", f"{key[1]} was taken on anew, though a member has its result")
        if live >= limits.WAITING_TASKS:
            raise Violation("bounded", f"{key[1]} was taken on with {live} tasks unfinished")

    def refused(self, key: Key, needed: Collection[str], error: TaskError) -> None:
        """`needed` are the ids that the request could not do without."""
        self._checker.timeline.counts["out of room"] += "used up their room" in error.message
        is_of_a_task = error.message.startswith(("the task needs", "the coordinator knows no task"))
        if (
            error.code == "not_found"
            and is_of_a_task
            and all(self._within_reach((key[0], one)).state for one in needed)
        ):
            raise Violation("nothing lost", f"{key[1]} is refused despite the ledger: {error}")

    def announced(self, key: Key, report: Report) -> None:
        if report.state != "rejected":
            self._told(key, report, max(report.copies, self._copies_due()))
            self._checker.data.announced(report, self._process.name)
        elif report.error.code == "expired" and not self._checker.is_read(key):
            raise Violation("unread kept", f"{key[1]} has expired, and no one has read it")
        elif "cannot be made durable" in report.error.message:
            self._checker.timeline.note("withdrawn", self._process.name, key[1])

    def repeated(self, key: Key, report: Report) -> None:
        """It answers from what it announced before."""
        self._told(key, report, 1)

    def dispatched(self, node: str, assign: Assign) -> None:
        checker, key = self._checker, identity((assign.service, assign.task.id), assign.fingerprint)
        for arg in assign.task.args:
            if arg.ref and "/" in arg.ref:
                raise Violation("inputs bound", f"{key[1]} is sent without the data of {arg.ref}")
            checker.timeline.counts["large output passed on"] += (
                len(arg.data or b"") > limits.SMALL_OUTPUT_BYTES
            )
        self._check_not_below(key, assign.task.id, ACCEPTED)
        checker.prerequisites.dispatched(assign)
        launch = assign.launch
        if (
            launch
            and assign.task.durable
            and (made := self.inside.cluster.nodes[node].attempts.get(assign.attempt))
        ):
            decided_at = checker.timeline.now - (self._process.now - made.started_at)
            checker.checkpoints.dispatched(assign, self._process.name, decided_at)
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
        dispatch = Dispatch(assign.attempt, node, (assign.fingerprint, assign.voters))
        if assign.claim:
            dispatch.earlier = [one.number for one in assign.claim.earlier if one.fate > Fate.PLANNED]
        dispatch.progress = launch.checkpoint.size_bytes if launch and launch.checkpoint else 0
        checker.dispatches[assign.attempt] = dispatch

    def flushed(self) -> None:
        if self._unsent:
            raise Violation("whole gangs", f"a rank 0 was sent without {sorted(self._unsent)}")

    def _copies_due(self) -> int:
        return min(2, len(self._members))

    def _told(self, key: Key, report: Report, copies: int) -> None:
        checker, table = self._checker, self.inside.table
        if report.final:
            checker.logs.result_given(key)
        result = table.cache.results.get(key) or (None if key in table.tasks else self._evicted.get(key))
        if result and report.final:
            recent = (result, *reversed(self._replaced.get(key, ())))
            told = payloads.split(report)[0]
            result = next((one for one in recent if one.copies and read(one.row).report == told), result)
        row = result.row if result else table.row(key, self._process.now)
        if key not in checker.durable and not key[1].startswith(TWIN):
            return
        if row is None:
            raise Violation("synced first", f"{key[1]} was {report.state}, and has no row")
        key, order = identity_of(row), ACCEPTED
        if (key, row.id) in self._ended and not report.final:
            raise Violation("never reopens", f"{key[1]} is {report.state} after its result was given")
        if report.final:
            order = checker.order(row)
            if report.error and report.error.code == "unplaceable" and not self._needed_forgotten(row):
                raise Violation("nothing lost", f"{key[1]} was accepted, and then found unplaceable")
            brief, payload = payloads.split(report)
            stored = checker.payloads_of(key, brief) if payload and payload != row.payload else [payload]
            if read(row).report != brief or payload not in stored:
                raise Violation("one result", f"{key[1]} was told a result that is not the one in the ledger")
            self._check_not_below(key, row.id, order)
            if (row.service, row.id) in table.cache.results:
                self._ended[key, row.id] = order
            if key in checker.promises and order in checker.promises[key]:  # it is only told again
                copies = 1
        checker.acknowledged(report.state, key, order, copies)
        checker.timeline.counts[f"acknowledged with {'one copy' if copies == 1 else 'two copies'}"] += 1

    def _needed_forgotten(self, row: Row) -> bool:
        """Whether the nodes that an operator has not forgotten may be too few for the task."""
        task, forgotten = read(row).task, self._checker.forgotten
        needs, gpus = task.needs, self._checker.gpus
        rest = [one for name, one in gpus.items() if name not in forgotten and needs.node in (None, name)]
        able = sum(
            (needs.count or 0) <= max(1, count) and needs.device_memory_bytes <= size_bytes
            for count, size_bytes in rest
        )
        return bool(forgotten) and able < task.gang_size

    def _check_not_below(self, key: Key, task_id: str, order: Order) -> None:
        """Under this id. Where only one side of a split has renamed a task, it has a result under each."""
        if order < self._ended.get((key, task_id), order) or order < self._within_reach(key, task_id):
            raise Violation("never reopens", f"{self._process.name} went back on the result of {key[1]}")

    def _within_reach(self, key: Key, task_id: str = "") -> Order:
        """The greatest result of the task on the sound disks of members that have made their offers."""
        checker, offering = self._checker, self.inside.ledger.replication.offering
        orders = [
            order
            for disk in checker.disks_now()
            if self._follows(disk.name) and disk.name not in offering and key in disk.rows
            for row in (_results(disk, key, task_id) if task_id.startswith(TWIN) else [disk.rows[key]])
            if (order := checker.order(row)).state and disk.failed_at + _REOPEN_S < checker.timeline.now
        ]
        return max(orders, default=ACCEPTED)

    def _follows(self, name: str) -> bool:
        """A node that this coordinator takes for a member may have left for another."""
        return (
            (link := self._members.get(name)) is not None and not link.peer.closed and link.peer.process.alive
        )


def _results(disk: Disk, key: Key, task_id: str) -> list[Row]:
    return [row for row, _ in disk.ledger.results.values() if row.id == task_id and identity_of(row) == key]
