"""Takes over other coordinators' work: the rows that nodes offer, and the attempts that they still run."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

from msgspec.structs import replace

from edgesched._errors import Failure
from edgesched._protocol.commands import AttemptNodes, Checkpoint
from edgesched._protocol.wire import Row, Running, Stop
from edgesched._spec import limits
from edgesched_coordinator.effects import Effect, Send
from edgesched_coordinator.ledger.replication import Replication
from edgesched_coordinator.ledger.rows import (
    Key,
    TaskRecord,
    from_record,
    from_row,
    is_final,
    read,
    supersedes,
)
from edgesched_coordinator.lifecycle import binding
from edgesched_coordinator.lifecycle.lifecycle import LOST_AFTER_S, Lifecycle
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Attempt, Node, command_ms
from edgesched_coordinator.tasks.state import TaskState
from edgesched_coordinator.tasks.table import Table

ADOPTION_WAIT_S = 1.0  # for a node to report an attempt, before the task is run again, if it may


class Recovery:
    def __init__(
        self,
        cluster: ClusterState,
        table: Table,
        life: Lifecycle,
        replication: Replication,
        emit: Callable[[Effect], None],
    ) -> None:
        self._cluster = cluster
        self._table = table
        self._life = life
        self._replication = replication
        self._emit = emit
        # Unfinished tasks wait here until the offers are in: a later row may say that one has ended.
        self._waiting: dict[Key, tuple[Row, float]] = {}
        self._disputed: set[Key] = set()  # those of them that two coordinators each sent somewhere
        self._unlinked: dict[TaskState, list[str]] = {}  # restored tasks, and the unknown ones that they need

    def rank(self, key: Key) -> bytes | None:
        return self._waiting[key][0].rank if key in self._waiting else self._table.rank(key)

    def row(self, key: Key, now: float) -> Row | None:
        if key not in self._waiting:
            return self._table.row(key, now)
        row, at = self._waiting[key]
        return Row(row.service, row.id, row.rank, row.age_s + now - at, row.body)

    def keys(self) -> Iterator[Key]:
        yield from self._waiting
        yield from self._table.durable_keys()

    def merge(self, row: Row, now: float) -> bool:
        """Returns whether the row was news."""
        key = (row.service, row.id)
        known = self.rank(key)
        task = self._table.tasks.get(key)
        if task and not task.report:
            task.inherited = task.durable = True
            if task.spec.retries == 0 and not is_final(row):
                theirs = from_row(row, 0, now)
                task.dispatch_history.compare(theirs.dispatch_history, theirs.dispatches)
            if task.phase == "running" and task.spec.kind == "command" and not is_final(row):
                theirs = from_row(row, 0, now)  # an adopted gang knows only its ranks that have joined
                _take_checkpoints(task, theirs.history.checkpoints, theirs.dispatches, theirs.fingerprint)
        elif key in self._waiting and row.rank == known and row.body != self._waiting[key][0].body:
            self._disputed.add(key)
            if read(row).node:  # of equals, the one that may have started must stand
                self._waiting[key] = (row, now)
        if known is not None and not supersedes(row.rank, known):
            return False
        if is_final(row) and row.age_s > limits.RETENTION_S:
            return False
        if task is None or task.report:
            if is_final(row):
                self._waiting.pop(key, None)
                self._table.shelve(row, now)
                # If the result that this replaces was on its way to its service, this one must be instead.
                if self._replication.is_open(key) and (winner := self._table.get(key, now)):
                    self._life.confirm(winner)
            else:
                self._waiting[key] = (row, now)
            return True
        theirs = from_row(row, 0, now)
        if theirs.report:
            task.fingerprint = theirs.fingerprint
            self._life.end(task, theirs.report, now, row)
        else:
            task.dispatches = theirs.dispatches
            if task.phase != "running":
                self._take_history(task, theirs, now)
            if theirs.attempts > task.attempts:
                if task.phase != "running":
                    self._life.block(task)
                    task.dispatch_history.node, task.dispatch_history.mark = (
                        theirs.dispatch_history.node,
                        theirs.dispatch_history.mark,
                    )
                    self.await_node(task, now, attempts=theirs.attempts)
                task.attempts = theirs.attempts
        return True

    def restore(self, now: float, *, patient: bool) -> None:
        """Brings the offered tasks to life. If `patient`, one that needs an unknown task waits for that."""
        waiting, self._waiting = self._waiting, {}
        disputed, self._disputed = self._disputed, set()
        for row, at in sorted(waiting.values(), key=lambda item: item[1] - item[0].age_s):
            task = from_row(row, self._life.next_number(), at)
            task.awaited, task.fits_by = binding.prerequisites(task.spec), now + LOST_AFTER_S
            if task.key in disputed:
                task.dispatch_history.mark = None
            self._life.enrol(task, (), now)
            if task.awaited:
                self._unlinked[task] = sorted(task.awaited)
            if task.dispatch_history.node:
                self.await_node(task, now, task.attempts)
        unlinked, self._unlinked = self._unlinked, {}
        for task, task_ids in unlinked.items():
            if unknown := [task_id for task_id in task_ids if not self._link(task, task_id, now)]:
                if patient:
                    self._unlinked[task] = unknown
                else:
                    gone = f"the task {unknown[0]!r}, which it needs, was not durable or has expired"
                    self._life.fail(task, Failure("dependency_failed", gone), now)

    def claim(self, key: Key, now: float) -> None:
        """Restores a task before the offers are in, because a service or a node names it."""
        if key in self._waiting:
            self.restore(now, patient=True)

    def await_node(self, task: TaskState, now: float, attempts: int, wait_s: float = ADOPTION_WAIT_S) -> None:
        """Holds a blocked task back while the node of its last attempt may still report that."""
        node = self._cluster.nodes.get(task.dispatch_history.node or "")
        if node and node.up:
            wait_s = 0.0
        elif attempts > task.spec.retries:
            wait_s = LOST_AFTER_S
        elif node and wait_s:
            wait_s += self._cluster.late_s.get(node.name, 0.0)
        self._life.pause(task, now + wait_s)

    def adopt(self, node: Node, running: Running, now: float) -> None:
        """Counts the attempt against its node. It becomes its task's, unless that has no use for it."""
        assign = running.assign
        key, started_at = (assign.service, assign.task.id), now - running.elapsed_ms / 1000
        self.claim(key, now)
        task = self._table.get(key, now)
        launch = assign.launch
        is_follower = launch is not None and launch.rank > 0
        if task is None:
            record = TaskRecord(assign.service_account, assign.account, assign.fingerprint, assign.task)
            size_bytes = sum(len(arg.data or b"") for arg in assign.task.args)
            task = from_record(assign.service, record, size_bytes, self._life.next_number(), started_at)
            if not is_follower:
                self._life.enrol(task, (), now)
        slot = next(
            slot for slot in node.slots if slot.device.id == assign.device and slot.is_for(assign.demand)
        )
        expected_ms = command_ms(assign.task) if launch else 0.0
        attempt = Attempt(
            assign.attempt, task, slot, assign.demand, started_at, expected_ms, assign.program, assign.terms
        )
        node.add(attempt).sent = True
        if launch and launch.checkpoint:
            ranks = [
                *[None] * launch.rank,
                Checkpoint(launch.checkpoint.digest, launch.checkpoint.size_bytes),
            ]
            _take_checkpoints(task, ranks, assign.dispatches, assign.fingerprint)
        devices = (assign.device, *assign.demand.others)
        if is_follower:  # it ends when its rank 0 does
            task.note_devices(assign.attempt, devices)
            return

        end = running.finished
        succeeded = end is not None and not (end.failure or end.preempted or end.refused)
        superseded = task.attempt is not None and task.attempt.sent
        stale = end is not None and assign.dispatches < task.dispatches
        if task.report or task.fingerprint != assign.fingerprint or (not succeeded and (superseded or stale)):
            if end is None:
                self._emit(Send(node.name, Stop(assign.attempt)))
            return
        self._life.block(task)
        task.spec, task.awaited, task.scores, task.inherited = assign.task, set(), [], True
        task.motive = None
        task.attempts = max(task.attempts, assign.attempts)
        task.dispatches = max(task.dispatches, assign.dispatches)
        if launch:
            task.note_run(AttemptNodes(assign.attempt, tuple(member.node for member in launch.members)))
            task.note_devices(assign.attempt, devices)
        binding.measure(task)
        task.enter("queued")
        self._life.dispatcher.attach(task, attempt)
        self._life.confirm(task)

    def _take_history(self, task: TaskState, theirs: TaskState, now: float) -> None:
        """From a later row. If that tells of a preemption, the attempt that was awaited is over."""
        is_over = theirs.history.preemptions > task.history.preemptions
        if theirs.history.preemptions >= task.history.preemptions:
            task.history = theirs.history
        if is_over:
            self._life.block(task)
            task.attempts, task.dispatch_history = theirs.attempts, theirs.dispatch_history
            self.await_node(task, now, task.attempts if task.dispatch_history.node else 0)

    def _link(self, task: TaskState, task_id: str, now: float) -> bool:
        """Has a restored task wait for one that it needs. Returns False if that is yet to be known."""
        if task.report or task_id not in task.awaited:
            return True
        if (earlier := self._table.get((task.service.name, task_id), now)) is None:
            return False
        if _waits_for(earlier, task):  # the id was used anew, for a task that comes after this one
            circle = f"the task {task_id!r}, which it needs, needs it in turn"
            self._life.fail(task, Failure("dependency_failed", circle), now)
        else:
            self._life.depend(task, earlier, now)
        return True


def _take_checkpoints(
    task: TaskState, by_rank: Sequence[Checkpoint | None], dispatches: int, fingerprint: bytes
) -> None:
    """Those that a dispatch began from, unless the task has gone further."""
    if not task.report and task.fingerprint == fingerprint and dispatches >= task.dispatches:
        pairs = zip_longest(by_rank, task.history.checkpoints)
        task.history = replace(task.history, checkpoints=tuple([new or old for new, old in pairs]))


def _waits_for(task: TaskState, other: TaskState) -> bool:
    seen, front = {other}, [other]
    while front:
        later = [one for one in front.pop().dependents if one not in seen]
        seen.update(later)
        front += later
    return task in seen and not task.report
