"""Takes on other coordinators' work: the tasks that recovery finds, and the attempts that nodes still run."""

from collections.abc import Sequence

from edgesched._errors import Failure
from edgesched._protocol.commands import Checkpoint
from edgesched._protocol.wire import Row, Running, Stop
from edgesched_coordinator.effects import Send
from edgesched_coordinator.ledger.rows import Key, TaskRecord, from_record, from_row, is_final
from edgesched_coordinator.lifecycle.lifecycle import LOST_AFTER_S, Lifecycle
from edgesched_coordinator.placement import binding
from edgesched_coordinator.state.nodes import Attempt, Node, command_ms
from edgesched_coordinator.tasks import transitions
from edgesched_coordinator.tasks.attempts import TaskAttempts
from edgesched_coordinator.tasks.state import TaskState

ADOPTION_WAIT_S = 1.0  # for a node to report an attempt, before the task is run again, if it may


class Adoption:
    def __init__(self, life: Lifecycle) -> None:
        self._life, self._cluster = life, life.cluster
        self._table, self._recovery = life.ledger.table, life.ledger.recovery
        self._unlinked: dict[TaskState, list[str]] = {}  # restored tasks, and the unknown ones that they need

    def merge(self, row: Row, now: float) -> bool:
        """Takes in an offered row. Returns whether it was news."""
        key = (row.service, row.id)
        is_news = self._recovery.merge(row, now)
        if task := self._table.unfinished_task(key):
            theirs = from_row(row, 0, now)
            if not theirs.report:
                _note_rival(task, theirs)
            if is_news and theirs.report:
                self._life.end(task, theirs.report, now, row)
            elif is_news:
                self._catch_up(task, theirs.attempts, now)
        elif is_news and is_final(row) and self._life.ledger.replication.is_open(key):
            winner = self._table.get(key, now)
            if winner:  # in place of the result that was on its way to its service
                self._life.ledger.confirm(winner)
        return is_news

    def restore(self, now: float, *, patient: bool) -> None:
        """Admits the offered tasks. If `patient`, one that needs an unknown task waits for that."""
        for row, at, is_disputed in self._recovery.take():
            task = from_row(row, self._life.next_number(), at)
            task.graph.awaited, task.attempts.fits_by = binding.prerequisites(task.spec), now + LOST_AFTER_S
            if is_disputed:
                task.attempts.sent.mark = None
            self._life.admit(task, (), now)
            if task.graph.awaited:
                self._unlinked[task] = sorted(task.graph.awaited)
            if task.attempts.sent.node:
                self.await_node(task, now, task.attempts.count)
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
        if key in self._recovery.offered:
            self.restore(now, patient=True)

    def await_node(self, task: TaskState, now: float, attempts: int, wait_s: float = ADOPTION_WAIT_S) -> None:
        """Holds a blocked task back while the node of its last attempt may still report that."""
        node = self._cluster.nodes.get(task.attempts.sent.node or "")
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
                self._life.admit(task, (), now)
        slot = next(
            slot for slot in node.slots if slot.device.id == assign.device and slot.is_for(assign.demand)
        )
        expected_ms = command_ms(assign.task) if launch else 0.0
        attempt = Attempt(
            assign.attempt, task, slot, assign.demand, started_at, expected_ms, assign.program, assign.terms
        )
        attempt.waited_ms = assign.waited_ms
        node.add(attempt).sent = True
        if launch and launch.checkpoint:
            checkpoint = Checkpoint(launch.checkpoint.digest, launch.checkpoint.size_bytes)
            ranks = [*[None] * launch.rank, checkpoint]
            _take_checkpoints(task, ranks, assign.dispatches, assign.fingerprint)
        devices = (assign.device, *assign.demand.others)
        if is_follower:  # it ends when its rank 0 does
            task.attempts.note_devices(assign.attempt, devices)
            return

        end = running.finished
        succeeded = end is not None and not (end.failure or end.preempted or end.refused)
        superseded = task in self._cluster.running and self._cluster.running[task].sent
        stale = end is not None and assign.dispatches < task.attempts.dispatches
        is_another = task.ledger.fingerprint != assign.fingerprint
        if task.report or is_another or (not succeeded and (superseded or stale)):
            if end is None:
                self._life.emit(Send(node.name, Stop(assign.attempt)))
            return
        self._life.block(task, now)
        self._life.placement.forget_choice(task)
        self._recovery.adopted(task)
        task.graph.awaited.clear()
        task.attempts.count = max(task.attempts.count, assign.attempts)
        task.attempts.dispatches = max(task.attempts.dispatches, assign.dispatches)
        if launch:
            task.attempts.note_run(assign.attempt, (member.node for member in launch.members), devices)
        binding.take_spec(task, assign.task)
        transitions.take(task, "adopt")
        self._life.dispatcher.attach(task, attempt)
        self._life.ledger.confirm(task)

    def _catch_up(self, task: TaskState, theirs: TaskAttempts, now: float) -> None:
        """With a later row. If that tells of a preemption, the attempt that was awaited is over."""
        ours, waits = task.attempts, task.phase != "running"
        ours.dispatches = theirs.dispatches
        if waits and (more := theirs.history.preemptions - ours.history.preemptions) >= 0:
            ours.history = theirs.history
            if more:
                self._life.block(task, now)
                ours.count, ours.sent = theirs.count, theirs.sent
                self.await_node(task, now, ours.count if ours.sent.node else 0)
        if theirs.count > ours.count:
            if waits:
                self._life.block(task, now)
                ours.sent.node, ours.sent.mark = theirs.sent.node, theirs.sent.mark
                self.await_node(task, now, theirs.count)
            ours.count = theirs.count

    def _link(self, task: TaskState, task_id: str, now: float) -> bool:
        """Has a restored task wait for one that it needs. Returns False if that is yet to be known."""
        if task.report or task_id not in task.graph.awaited:
            return True
        if (earlier := self._table.get((task.service.name, task_id), now)) is None:
            return False
        if _waits_for(earlier, task):  # the id was used anew, for a task that comes after this one
            circle = f"the task {task_id!r}, which it needs, needs it in turn"
            self._life.fail(task, Failure("dependency_failed", circle), now)
        else:
            self._life.depend(task, earlier, now)
        return True


def _note_rival(task: TaskState, theirs: TaskState) -> None:
    """Takes what even a lesser row may tell: of a start elsewhere, or of checkpoints."""
    attempts = theirs.attempts
    if task.spec.retries == 0:
        task.attempts.sent.compare(attempts.sent, attempts.dispatches)
    # An adopted gang knows only its ranks that have joined.
    if task.phase == "running" and task.traits.batch:
        _take_checkpoints(task, attempts.history.checkpoints, attempts.dispatches, theirs.ledger.fingerprint)


def _take_checkpoints(
    task: TaskState, by_rank: Sequence[Checkpoint | None], dispatches: int, fingerprint: bytes
) -> None:
    """Those that a dispatch began from, unless the task has gone further."""
    if not task.report and task.ledger.fingerprint == fingerprint and dispatches >= task.attempts.dispatches:
        task.attempts.note_checkpoints(by_rank)


def _waits_for(task: TaskState, other: TaskState) -> bool:
    seen, front = {other}, [other]
    while front:
        later = [one for one in front.pop().graph.dependents if one not in seen]
        seen.update(later)
        front += later
    return task in seen and not task.report
