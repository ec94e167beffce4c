"""The steps of a task's life, from queueing to its end. What must be recorded first waits for the ledger."""

import heapq
import math
from collections.abc import Callable, Iterable
from itertools import count

from msgspec.structs import replace

from edgesched._errors import Failure, TaskError, failure_of
from edgesched._protocol.wire import Row
from edgesched._spec.models import outcome_of
from edgesched._spec.task import Kind, Report, State, Task, Timings
from edgesched_coordinator.effects import Announce, Effect
from edgesched_coordinator.fairshare.priorities import Priorities
from edgesched_coordinator.ledger.replication import Replication
from edgesched_coordinator.ledger.rows import to_row
from edgesched_coordinator.lifecycle import binding
from edgesched_coordinator.lifecycle.dispatch import Dispatcher
from edgesched_coordinator.lifecycle.inputs import Inputs
from edgesched_coordinator.placement.critical_path import STEPS_A_TICK, STEPS_AN_EVENT, CriticalPaths
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Slot
from edgesched_coordinator.tasks.dispatch_history import DispatchHistory
from edgesched_coordinator.tasks.state import TaskState, waiting_reason
from edgesched_coordinator.tasks.table import Table

LOST_AFTER_S = 60.0  # for a node to report an attempt, where no retry is left
_OFFER_PAUSE_S = 0.05
_CAUSE_CHARACTERS = 500
_NEVER_ASKED = frozenset({"cancelled", "dependency_failed"})
_RERUN_AFTER = frozenset({"crashed", "lost", "data_lost", "overloaded"})


class Lifecycle:
    def __init__(
        self,
        cluster: ClusterState,
        priorities: Priorities,
        table: Table,
        replication: Replication,
        emit: Callable[[Effect], None],
        first: int,
    ) -> None:
        """Attempts are numbered from `first`, which must be far from any other coordinator's."""
        self.next_number = count(first).__next__
        self.dispatcher = dispatcher = Dispatcher(
            cluster, priorities, emit, self.next_number, self._may_start, self.once_recorded
        )
        self.placement, self.allocator, self.hints = (
            dispatcher.placement,
            dispatcher.allocator,
            dispatcher.hints,
        )
        self.inputs = Inputs(cluster, self.placement, emit)
        self._paths = CriticalPaths(cluster, self.placement)
        self._cluster = cluster
        self._table = table
        self._replication = replication
        self._emit = emit
        self._paused: dict[TaskState, float] = {}  # blocked tasks, and when to look at them again
        self._resume_at = math.inf
        self._deadlines: list[tuple[float, float, TaskState]] = []
        self._changed: list[TaskState] = []  # ended, with tasks that wait for them; or no longer blocked

    @property
    def wake_at(self) -> float:
        deadline = self._deadlines[0][0] if self._deadlines else math.inf
        return min(deadline, self._resume_at, self.placement.review_at, self.allocator.wake_at)

    def wake(self, now: float) -> None:
        while self._deadlines and self._deadlines[0][0] <= now:
            entry = heapq.heappop(self._deadlines)[2]
            late = f"no result within the deadline of {entry.task.deadline_ms:g} ms"
            self.fail(entry, Failure("deadline_missed", late), now)
        if now >= self._resume_at:
            self.resume([entry for entry, until in self._paused.items() if until <= now])
        if now >= self.placement.review_at:
            self.placement.review(now)

    def tick(self, now: float) -> None:
        self.allocator.tick(now)
        self._paths.spread(STEPS_A_TICK)
        self.hints.send_needed()

    def reconsider(self, kind: Kind, name: str) -> None:
        """There is now another kernel or model of this name, or none. Running tasks keep what they have."""
        for entry in list(self._table.entries.values()):
            task = entry.task
            named = task.entry == name and task.kind == kind and task.source is None
            if named and entry.phase not in ("running", "done") and not entry.dispatch_history.node:
                self.block(entry)
                self._changed.append(entry)
        self.placement.nodes_changed()

    def enrol(
        self, entry: TaskState, earlier: Iterable[TaskState], now: float, *, ready: bool = False
    ) -> None:
        """Takes on a blocked task, which needs the `earlier` ones. `ready` is from `Inputs.check`."""
        self._table.add(entry)
        if entry.task.deadline_ms is not None:
            if len(self._deadlines) > 2 * self._table.live + 1024:
                self._deadlines = sorted(item for item in self._deadlines if not item[2].report)
            due = entry.submitted_at + entry.task.deadline_ms / 1000
            heapq.heappush(self._deadlines, (due, entry.order[-1], entry))
        if entry.blobs or not ready:
            self.hints.note_refs(entry)
        if ready:
            self._queue(entry, now)
        elif not entry.awaited:
            self._changed.append(entry)
        for other in earlier:
            self.depend(entry, other, now)

    def depend(self, entry: TaskState, earlier: TaskState, now: float) -> None:
        if earlier.report:
            self._pass_on(earlier, entry, now)
        else:
            earlier.dependents.append(entry)
            self._paths.link(entry, earlier)

    def confirm(self, entry: TaskState, *, unchanged: bool = False) -> None:
        """Has its state announced, once that is safe."""
        report = entry.report
        rank = report and self._table.rank(entry.key)

        def announce(copies: int) -> None:
            if report and self._table.rank(entry.key) not in (rank, None):
                return  # superseded while it was being written
            entry.copies, entry.told = copies, entry.told or report is not None
            accepted = Report(entry.task.id, "accepted", reason=waiting_reason(entry), copies=copies)
            self._emit(Announce(entry.service.name, report or accepted))

        entry.confirming = True
        self.once_recorded(entry, announce, unchanged=unchanged)

    def once_recorded(
        self, entry: TaskState, then: Callable[[int], None], *, unchanged: bool = False
    ) -> None:
        if entry.durable:
            self._replication.write(entry.key, then, unchanged=unchanged)
        elif self._replication.needs_quorum:
            self._replication.write(entry.key, lambda copies: then(0), unchanged=unchanged)
        else:
            then(0)

    def advance(self, now: float) -> None:
        """Does all that can be done now. A loop, not recursion: a chain of tasks may be long."""
        while True:
            while self._changed:
                entry = self._changed.pop()
                if entry.report:
                    dependents, entry.dependents = entry.dependents, []
                    for dependent in dependents:
                        self._pass_on(entry, dependent, now)
                elif entry.phase == "blocked" and not entry.awaited and entry not in self._paused:
                    self._unblock(entry, now)
            if self._paths.grown:
                self._paths.spread(STEPS_AN_EVENT)
            self.allocator.place(now)
            if not self._changed:
                return self.hints.send(now)

    def pause(self, entry: TaskState, until: float) -> None:
        self._paused[entry] = until
        self._resume_at = min(self._resume_at, until)

    def paused(self) -> list[TaskState]:
        return list(self._paused)

    def resume(self, entries: list[TaskState]) -> None:
        for entry in reversed(entries):
            del self._paused[entry]
            self._changed.append(entry)
        self._resume_at = min(self._paused.values(), default=math.inf)

    def block(self, entry: TaskState) -> None:
        """Takes an unfinished task from wherever it runs or waits."""
        if entry.attempt:
            self.dispatcher.let_go(entry.attempt)
        self.placement.remove(entry)
        self.allocator.remove(entry)
        self._paused.pop(entry, None)
        if entry.phase != "blocked":
            entry.enter("blocked")
        entry.attempt = entry.slot = entry.preassignment = None

    def requeue(self, entry: TaskState, *, has_begun: bool) -> None:
        """After a preemption, which spends no retry. Once it has begun here, no rival's start matters."""
        entry.attempts, entry.restores_by = entry.attempts - 1, 0.0
        if has_begun:
            entry.dispatch_history = DispatchHistory.inherited(None, None, entry.dispatches)
        else:
            entry.dispatch_history.close()
        entry.career = replace(entry.career, preemptions=entry.career.preemptions + 1)
        self.block(entry)
        self._changed.append(entry)

    def retry(
        self,
        entry: TaskState,
        failure: Failure,
        now: float,
        timings: Timings | None = None,
        exit_code: int | None = None,
    ) -> None:
        """After an attempt that is over."""
        entry.attempt = None
        entry.dispatch_history.close()
        if failure.code in _RERUN_AFTER and entry.attempts <= entry.task.retries:
            self.block(entry)
            self._changed.append(entry)
        else:
            self.fail(entry, failure, now, timings=timings, exit_code=exit_code)

    def fail(
        self,
        entry: TaskState,
        failure: Failure,
        now: float,
        state: State = "failed",
        timings: Timings | None = None,
        exit_code: int | None = None,
    ) -> None:
        if entry.report is None:
            slot = entry.slot if entry.phase == "running" else None
            node, device = (slot.node.name, slot.device.id) if slot else (None, None)
            report = Report(entry.task.id, state, node, device, entry.starts, (), timings, failure)
            self.end(entry, replace(report, exit_code=exit_code), now)

    def end(self, entry: TaskState, report: Report, now: float, row: Row | None = None) -> None:
        """`row` is given where another coordinator ended it."""
        task = entry.task
        self._finish(entry, report, now)
        self._table.retire(entry, row or to_row(entry, now), now)
        code = report.error.code if report.error else None
        if task.kind == "model" and code not in _NEVER_ASKED:
            self._cluster.outcomes[task.entry][outcome_of(code)] += 1
        self.confirm(entry)
        self.discard_inputs(entry, task)

    def discard_inputs(self, entry: TaskState, task: Task) -> None:
        """Deletes the arrays that the SDK moved for a task, once its end is safe."""

        def discard(copies: int) -> None:
            for holding in moved:
                self.inputs.delete(holding)

        if moved := self.inputs.moved_for(entry, task):
            self.once_recorded(entry, discard)

    def withdraw(self, entry: TaskState, failure: Failure, now: float) -> None:
        """Rejects a task that was never accepted, and leaves its id free."""
        report = Report(entry.task.id, "rejected", error=failure)
        self._finish(entry, report, now)
        self._table.remove(entry)
        self._replication.abandon(entry.key)
        self._emit(Announce(entry.service.name, report))

    def _finish(self, entry: TaskState, report: Report, now: float) -> None:
        self.block(entry)
        entry.enter("done")
        entry.earlier.clear()
        self.hints.ended(entry)
        entry.report, entry.ended_at, entry.failed_on = report, now, ()
        entry.dispatch_history.close()
        entry.task = replace(entry.task, args=(), inputs=(), options=(), source=entry.task.source and "-")
        if entry.task.kind == "command":
            entry.task, entry.career = (
                replace(entry.task, argv=(), env={}),
                replace(entry.career, checkpoints=()),
            )
        if entry.dependents:
            self._changed.append(entry)

    def _queue(self, entry: TaskState, now: float) -> None:
        if (is_first := not entry.queued_at) or entry.dispatches:
            entry.queued_at = now
        if entry.task.kind == "command":
            return self.allocator.add(entry)
        if is_first and entry.task.defer_s and entry.task.kind != "model":
            entry.held_until = self.allocator.held_until(entry)
        if now < entry.held_until:
            return self.pause(entry, entry.held_until)
        entry.held_until = 0.0
        self.placement.add(entry)
        return self.hints.queued(entry)

    def _unblock(self, entry: TaskState, now: float) -> None:
        if entry.dispatch_history.node:
            return self._give_up(entry, entry.dispatch_history.node, now)
        try:
            if self.inputs.check(entry, now, accepted=True):
                self._queue(entry, now)
            else:
                self.pause(entry, self.inputs.awaited_until(entry))
        except TaskError as error:
            # A node's records reach its disk apart from its ledger, so a crash may leave them behind it.
            if error.code in ("unplaceable", "not_found") and now < entry.fits_by:
                self.pause(entry, entry.fits_by)
            else:
                self.fail(entry, failure_of(error), now)
        return None

    def _give_up(self, entry: TaskState, name: str, now: float) -> None:
        """The node of its last attempt did not come back in time, or came back without it."""
        node = self._cluster.nodes.get(name)
        # Late word of its end would be too late: it undoes neither `lost` for a preempted task, nor the
        # failure of those that need this one.
        if node and node.up and entry.durable and entry.attempts > entry.task.retries:
            until = entry.dispatch_history.awaited_until(node.profile.boot, now + LOST_AFTER_S)
            if now < until or self._replication.offering:
                return self.pause(entry, max(until, now + _OFFER_PAUSE_S))
        return self.retry(entry, Failure("lost", f"the node {name} was lost while it ran"), now)

    def _pass_on(self, earlier: TaskState, entry: TaskState, now: float) -> None:
        report = earlier.report
        assert report is not None
        if entry.report or earlier.task.id not in entry.awaited:
            return None
        if report.error:
            return self.fail(entry, _dependency_failure(earlier.task.id, report.error), now)
        try:
            entry.task = binding.bind_output(entry.task, report)
        except TaskError as error:
            return self.fail(entry, failure_of(error), now)
        entry.awaited.remove(earlier.task.id)
        self.hints.note_refs(entry)
        if entry.awaited:
            self.hints.made(report, entry, now)
        else:
            entry.earlier.clear()
            self._changed.append(entry)
        return None

    def _may_start(self, entry: TaskState, slot: Slot, now: float) -> bool:
        """If not, the task is blocked again."""
        cluster = self._cluster
        gone = entry.blobs and any(cluster.catalog.holding(ref) is None for ref in entry.blobs)
        if (
            gone or not cluster.has_file(entry, slot.device) or self.inputs.lacks_checkpoint(entry)
        ):  # while it waited
            entry.enter("blocked")
            entry.fits_by = max(entry.fits_by, now + LOST_AFTER_S * self.inputs.lacks_checkpoint(entry))
            self._changed.append(entry)
        elif entry.task.retries == 0 and entry.dispatch_history.rival:
            entry.enter("blocked")
            entry.attempts, node = 1, cluster.nodes.get(entry.dispatch_history.follow_rival())
            self.pause(entry, now if node and node.up else now + LOST_AFTER_S)
        elif entry.task.retries == 0 and entry.durable and self._replication.offering:
            entry.enter("blocked")  # another side may have run it meanwhile
            self.pause(entry, now + _OFFER_PAUSE_S)
        return entry.phase == "queued"


def _dependency_failure(task_id: str, failure: Failure) -> Failure:
    """Every task down a chain is told of the failure at its root, so the message does not grow."""
    if failure.code == "dependency_failed":
        return failure
    cause = failure.message[:_CAUSE_CHARACTERS] + "..." * (len(failure.message) > _CAUSE_CHARACTERS)
    message = f"the task {task_id!r}, which it needs, ended as {failure.code}: {cause}"
    return Failure("dependency_failed", message)
