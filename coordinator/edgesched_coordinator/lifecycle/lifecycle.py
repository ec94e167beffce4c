"""The steps of a task's life, from its admission to its end.

After each event, `advance` unblocks the tasks that can now queue, asks the allocator and placement what
should start or stop, and has the dispatcher do it.
"""

import heapq
import math
from collections.abc import Collection, Iterable
from itertools import count

from msgspec.structs import replace

from edgesched._errors import Failure, TaskError, failure_of
from edgesched._protocol.attempts import AttemptRecord
from edgesched._protocol.commands import NO_HISTORY, AttemptHistory
from edgesched._protocol.data import Holding
from edgesched._protocol.wire import Row
from edgesched._spec.models import outcome_of
from edgesched._spec.task import Report, State, Task
from edgesched_coordinator.data.prefetch import PrefetchHints
from edgesched_coordinator.data.replication import Replication
from edgesched_coordinator.effects import Announce, Emit
from edgesched_coordinator.fairshare.allocator import Allocator
from edgesched_coordinator.fairshare.priorities import Priorities
from edgesched_coordinator.ledger import payloads
from edgesched_coordinator.ledger.ledger import Ledger
from edgesched_coordinator.ledger.rows import to_row
from edgesched_coordinator.lifecycle import checkpoints, inputs
from edgesched_coordinator.lifecycle.dispatch import Dispatcher
from edgesched_coordinator.lifecycle.logs import UncopiedLogs
from edgesched_coordinator.lifecycle.outputs import UncopiedOutputs
from edgesched_coordinator.lifecycle.reconciler import LOST_AFTER_S as LOST_AFTER_S
from edgesched_coordinator.lifecycle.reconciler import Reconciler, Wait
from edgesched_coordinator.lifecycle.votes import Poll, Votes
from edgesched_coordinator.placement import binding
from edgesched_coordinator.placement.critical_path import STEPS_A_TICK, STEPS_AN_EVENT, CriticalPaths
from edgesched_coordinator.placement.decisions import Decision, Preassign, PreemptAttempt, StartJob, StartTask
from edgesched_coordinator.placement.placement import Placement
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Slot
from edgesched_coordinator.tasks import transitions
from edgesched_coordinator.tasks.state import TaskState

ADOPTION_WAIT_S = 1.0  # for a node to report an attempt, before the task is run again, if it may
_REVOTE_S = 1.0
_RELOAD_S = 1.0
_RANKS_PAUSE_S = 0.1
_CAUSE_CHARACTERS = 500
_NEVER_ASKED = frozenset({"cancelled", "dependency_failed"})


class Lifecycle:
    def __init__(self, cluster: ClusterState, ledger: Ledger, emit: Emit, first: int, now: float) -> None:
        """Attempts are numbered from `first`, which must be far from any other coordinator's."""
        self.cluster, self.ledger, self.emit = cluster, ledger, emit
        self.next_number = count(first).__next__
        priorities = Priorities(cluster, ledger.usage, now)
        self.placement = Placement(cluster, priorities.share_of)
        self.allocator = Allocator(cluster, priorities, self.placement)
        self.hints = PrefetchHints(cluster, self.placement, emit)
        self.votes = votes = Votes(cluster, ledger, emit)
        self.reconciler = Reconciler(cluster, ledger, votes, emit, self.review_again)
        self.copies = Replication(cluster, emit, now)
        self.outputs = UncopiedOutputs(cluster, self.copies)
        self.logs = UncopiedLogs(cluster, ledger)
        self.dispatcher = Dispatcher(
            cluster,
            self.placement,
            self.allocator,
            self.hints,
            ledger,
            emit,
            self.next_number,
            votes,
            self._outvoted,
            self._lacks_output,
        )
        self._paths = CriticalPaths(cluster, self.placement)
        self._table, self._replication = ledger.table, ledger.replication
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
            task = heapq.heappop(self._deadlines)[2]
            late = f"no result within the deadline of {task.spec.deadline_ms:g} ms"
            self.fail(task, Failure("deadline_missed", late), now)
        if now >= self._resume_at:
            self.resume([task for task, until in self._paused.items() if until <= now])
        if now >= self.placement.review_at:
            self._carry_out(self.placement.review(now), now)

    def tick(self, now: float) -> None:
        self._carry_out(self.allocator.tick(now), now)
        self._paths.spread(STEPS_A_TICK)
        self.hints.send_needed()

    def reconsider(self, requires: str, name: str, now: float) -> None:
        """The "kernel" or "replica" that tasks require under this name has changed. Running tasks go on."""
        for task in list(self._table.tasks.values()):
            spec = task.spec
            named = spec.entry == name and task.traits.requires == requires and spec.source is None
            if named and task.phase not in ("running", "done"):
                self.requeue(task, now)
        self.placement.nodes_changed()

    def admit(
        self, task: TaskState, earlier: Iterable[TaskState], now: float, *, ready: bool = False
    ) -> None:
        """Accepts a blocked task, which needs the `earlier` ones. `ready` is from `inputs.check`."""
        self._table.add(task)
        if task.spec.retries == 0:
            self.votes.appoint(task)
        if task.spec.deadline_ms is not None:
            if len(self._deadlines) > 2 * self._table.live + 1024:
                self._deadlines = sorted(item for item in self._deadlines if not item[2].report)
            due = task.submitted_at + task.spec.deadline_ms / 1000
            heapq.heappush(self._deadlines, (due, task.queue.order[-1], task))
        if task.bound.blobs or not ready:
            self.hints.note_refs(task)
        if ready and not self.lacks_voters(task):
            self._queue(task, now)
        elif not task.graph.awaited:
            self._changed.append(task)
        for other in earlier:
            self.depend(task, other, now)

    def depend(self, task: TaskState, earlier: TaskState, now: float) -> None:
        if earlier.report:
            self._pass_on(earlier, task, now)
        else:
            earlier.graph.dependents.append(task)
            task.graph.earlier.append(earlier)
            self._paths.link(task, earlier)

    def advance(self, now: float) -> None:
        """Does all that can be done now. A loop, not recursion: a chain of tasks may be long."""
        if self.logs.waiting:
            self.logs.review(now)
        while True:
            while self._changed:
                task = self._changed.pop()
                if task.report:
                    dependents, task.graph.dependents = task.graph.dependents, []
                    for dependent in dependents:
                        self._pass_on(task, dependent, now)
                elif task.phase == "blocked" and not task.graph.awaited and task not in self._paused:
                    self._unblock(task, now)
            if self._paths.grown:
                self._paths.spread(STEPS_AN_EVENT)
            self._carry_out(self.allocator.place(now), now)
            if not self._changed:
                return self.hints.send(now)

    def pause(self, task: TaskState, until: float) -> None:
        self._paused[task] = until
        self._resume_at = min(self._resume_at, until)

    def resume_waiting(self, name: str, now: float) -> None:
        """A node has come or gone. One that left before it answered gets the whole time to return."""
        has_left = (node := self.cluster.nodes.get(name)) is not None and not node.up
        for task in self._paused if has_left else ():
            if task.ledger.durable and any(one.node == name for one in task.attempts.in_doubt()):
                task.attempts.missed_at = now
        self.resume([task for task in self._paused if task.attempts.waits_for or not has_left])

    def resume(self, tasks: list[TaskState]) -> None:
        for task in reversed(tasks):
            del self._paused[task]
            self._changed.append(task)
        self._resume_at = min(self._paused.values(), default=math.inf)

    def block(self, task: TaskState, now: float) -> None:
        """Takes an unfinished task from wherever it runs or waits."""
        if attempt := self.cluster.running.pop(task, None):
            self.dispatcher.let_go(attempt, now)
        self.placement.remove(task)
        self.allocator.remove(task, now)
        self._paused.pop(task, None)
        if task.phase != "blocked":
            transitions.take(task, "block")
        self.dispatcher.drop_preassignment(task)
        task.attempts.device = task.attempts.waits_for = None

    def requeue(self, task: TaskState, now: float) -> None:
        """Has it go through the checks and the queue again."""
        self.block(task, now)
        self._changed.append(task)

    def miss(self, task: TaskState, now: float, *, patient: bool = True) -> None:
        """It has attempts in doubt. If `patient`, even a task with tries left gives their nodes a moment."""
        attempts = task.attempts
        late_s = max((self.cluster.late_s.get(one.node, 0.0) for one in attempts.in_doubt()), default=0.0)
        attempts.missed_at, attempts.rerun_at = now, now + (ADOPTION_WAIT_S + late_s) * patient

    def learn(
        self,
        task: TaskState,
        records: Iterable[AttemptRecord],
        now: float,
        history: AttemptHistory = NO_HISTORY,
        dispatches: int = 0,
    ) -> None:
        """Takes in another account of an unfinished task's attempts: a row's, a voter's or a node's."""
        current = self.cluster.running.get(task)
        others = [one for one in records if not (current and one.number == current.number)]
        if not task.attempts.merge(others, history, dispatches):
            return
        self.miss(task, now)
        if not (current and current.sent):
            self.requeue(task, now)
        self.reconciler.ask_about(task)
        if task.ledger.durable:
            self._replication.spread(task.key)

    def fail(self, task: TaskState, failure: Failure, now: float, state: State = "failed") -> None:
        if task.report is None:
            self.end(task, task.report_as(state, failure), now)

    def end(
        self, task: TaskState, report: Report, now: float, row: Row | None = None, copies: int = 0
    ) -> None:
        """`row` is given where another coordinator ended it, with its `copies` if it is safe."""
        spec, hinted = task.spec, self.hints.hinted(task)
        report, payload = (report, ()) if row else payloads.split(report)
        if report.state == "failed" and task.traits.batch and not row:
            report = checkpoints.with_hint(self.cluster, task, report)
        self._finish(task, report, now)
        row = row or to_row(task, now)
        self._table.retire(task, replace(row, payload=payload) if payload else row, now, copies)
        code = report.error.code if report.error else None
        if task.traits.forwarded and code not in _NEVER_ASKED:
            self.cluster.outcomes[spec.entry][outcome_of(code)] += 1
        if task.traits.batch:
            self.logs.hold(task, now)
        self.ledger.confirm(task, now)
        self.discard_inputs(task, spec, hinted)

    def discard_inputs(self, task: TaskState, spec: Task, hinted: Collection[str] = ()) -> None:
        """Deletes the arrays that the SDK moved for this task alone, once its end is safe.

        The `hinted` nodes may still be fetching them.
        """
        moved = []
        for arg in spec.args:
            held = self.cluster.catalog.holding(arg.ref) if arg.ref else None
            if held and held.purpose in ("input", "scratch") and task.service.reaches(held.account):
                moved.append(held)
        if moved:
            self.ledger.once_recorded(task, lambda copies: self._delete_data(moved, hinted))

    def _delete_data(self, holdings: Iterable[Holding], hinted: Collection[str]) -> None:
        for holding in holdings:
            self.copies.discard(holding, hinted)

    def withdraw(self, task: TaskState, failure: Failure, now: float) -> None:
        """Rejects a task that was never accepted, and leaves its id free."""
        report = Report(task.spec.id, "rejected", error=failure)
        self._finish(task, report, now)
        self._table.remove(task)
        self._replication.abandon(task.key)
        self.emit(Announce(task.service.name, report))

    def _carry_out(self, decisions: Iterable[Decision], now: float) -> None:
        """Each is done before the next is made, since it changes what is free."""
        for decision in decisions:
            match decision:
                case StartTask() if self._may_start(decision.task, decision.slot, now):
                    self.dispatcher.start(decision.task, decision.slot, now)
                case StartJob(task, places) if self._may_start(task, places[0][0], now):
                    self.dispatcher.start_job(task, places, now)
                case Preassign(task, slot):
                    self.dispatcher.preassign(task, slot)
                case PreemptAttempt(attempt):
                    self.dispatcher.preempt(attempt, now)

    def _finish(self, task: TaskState, report: Report, now: float) -> None:
        self.block(task, now)
        transitions.end(task, report, now)
        binding.drop_payload(task)
        self.hints.ended(task)
        self.ledger.results.let_go(task)
        self.cluster.failed_on.pop(task, None)
        task.graph.earlier.clear()
        if task.traits.batch and report.state != "failed":
            task.attempts.history = replace(task.attempts.history, checkpoints=(), copied=())
        if task.graph.dependents:
            self._changed.append(task)

    def _queue(self, task: TaskState, now: float) -> None:
        if (is_first := not task.attempts.queued_at) or task.attempts.dispatches:
            task.attempts.queued_at = now
        if task.traits.batch:
            transitions.take(task, "ready")
            return self.allocator.add(task, now)
        if is_first and task.spec.defer_s and not task.traits.forwarded:
            task.attempts.held_until = self.allocator.held_until(task, now)
        if now < task.attempts.held_until:
            return self.pause(task, task.attempts.held_until)
        task.attempts.held_until = 0.0
        transitions.take(task, "ready")
        self.placement.add(task)
        return self.hints.queued(task)

    def _unblock(self, task: TaskState, now: float) -> None:
        task.attempts.waits_for = None
        if task.attempts.records or task.attempts.voters:
            if isinstance(verdict := self.reconciler.review(task, now), Wait):
                task.attempts.waits_for = verdict.reason
                return self.pause(task, verdict.until)
            if verdict:
                return self.fail(task, verdict, now)
        try:
            if inputs.check(self.cluster, self.placement, task, now, accepted=True):
                self._queue(task, now)
            else:
                self.pause(task, inputs.awaited_until(self.cluster, task))
        except TaskError as error:
            # A node's records reach its disk apart from its ledger, so a crash may leave them behind it.
            if error.code in ("unplaceable", "not_found") and now < task.attempts.fits_by:
                self.pause(task, task.attempts.fits_by)
            else:
                self.fail(task, failure_of(error), now)
        return None

    def review_again(self, task: TaskState) -> None:
        if self._paused.pop(task, None) is not None:
            self._changed.append(task)

    def lacks_voters(self, task: TaskState) -> bool:
        return task.attempts.voters is not None and self.votes.absent(task.attempts.voters) is not None

    def _outvoted(self, poll: Poll, now: float) -> None:
        """Its attempt is given up. If the voters tell of no rival that is news, it soon tries again."""
        task, attempts = poll.task, poll.task.attempts
        self.block(task, now)
        self.pause(task, now + _REVOTE_S)
        attempts.waits_for = f"waiting for a vote on its start: {'; '.join(poll.problems) or 'it was split'}"
        for claim in filter(None, poll.grants.values()):
            self.learn(task, (*claim.earlier, claim.attempt), now, claim.history, claim.dispatches)
        if self.lacks_voters(task):
            self.requeue(task, now)

    def _lacks_output(self, task: TaskState, failure: Failure, now: float) -> None:
        """An earlier task's output could not be loaded for its attempt."""
        if failure.retryable and (self.ledger.expects_rows(now) or self._replication.problems()):
            self.block(task, now)
            self.pause(task, now + _RELOAD_S)
        else:
            self.fail(task, replace(failure, code="data_lost") if failure.retryable else failure, now)

    def _pass_on(self, earlier: TaskState, task: TaskState, now: float) -> None:
        report = earlier.report
        assert report is not None
        if task.report or earlier.spec.id not in task.graph.awaited:
            return None
        if self._must_await_record(earlier, task):
            return self.ledger.once_recorded(earlier, lambda copies: self._pass_on_later(earlier, task))
        if report.error:
            return self.fail(task, _dependency_failure(earlier.spec.id, report.error), now)
        try:
            if binding.bind_output(task, report):
                self.ledger.results.keep_for(task, earlier, now)
        except TaskError as error:
            return self.fail(task, failure_of(error), now)
        task.graph.awaited.remove(earlier.spec.id)
        self.hints.note_refs(task)
        if task.graph.awaited:
            self.hints.made(report, task, now)
        else:
            task.graph.earlier.clear()
            self._changed.append(task)
        return None

    def _must_await_record(self, earlier: TaskState, task: TaskState) -> bool:
        """Until its result is recorded, another run may give other outputs. A durable reader waits anyway."""
        is_unrecorded = earlier.ledger.durable and not earlier.ledger.told
        return is_unrecorded and not task.ledger.durable and self._replication.is_open(earlier.key)

    def _pass_on_later(self, earlier: TaskState, task: TaskState) -> None:
        earlier.graph.dependents.append(task)
        self._changed.append(earlier)
        self._resume_at = 0.0

    def _may_start(self, task: TaskState, slot: Slot, now: float) -> bool:
        """If not, the task is blocked again."""
        cluster = self.cluster
        gone = task.bound.blobs and not all(map(cluster.catalog.holding, task.bound.blobs))
        if gone or checkpoints.is_lacking(cluster, task) or not cluster.has_file(task, slot.device):
            transitions.take(task, "block")  # it was lost while the task waited
            self._changed.append(task)
        elif self.lacks_voters(task):
            transitions.take(task, "block")
            self._changed.append(task)
        elif task.spec.gang_size > 1 and inputs.awaits_other_ranks(cluster, task, now):
            transitions.take(task, "block")
            self.pause(task, now + _RANKS_PAUSE_S)
        return task.phase == "queued"


def _dependency_failure(task_id: str, failure: Failure) -> Failure:
    """Every task down a chain is told of the failure at its root, so the message does not grow."""
    if failure.code == "dependency_failed":
        return failure
    cause = failure.message[:_CAUSE_CHARACTERS] + "..." * (len(failure.message) > _CAUSE_CHARACTERS)
    message = f"the task {task_id!r}, which it needs, ended as {failure.code}: {cause}"
    return Failure("dependency_failed", message)
