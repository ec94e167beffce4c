"""What the end of an attempt means for its task."""

from collections.abc import Callable

from msgspec.structs import replace

from edgesched._errors import Failure
from edgesched._protocol.wire import Finished, Settled
from edgesched._spec import limits
from edgesched._spec.task import Report
from edgesched_coordinator.effects import Effect, Send
from edgesched_coordinator.fairshare.conversion import is_preemptible
from edgesched_coordinator.ledger.replication import Replication
from edgesched_coordinator.lifecycle.lifecycle import LOST_AFTER_S, Lifecycle
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Attempt, Node
from edgesched_coordinator.tasks.state import TaskState

_REFUSAL_PAUSE_S = 0.05
_RESTORE_PAUSE_S = 1.0
_CAPPED = Failure(
    "forbidden", "it was stopped, as its account has had its max_device_hours, and it has no retry"
)


class Outcomes:
    def __init__(
        self, cluster: ClusterState, life: Lifecycle, replication: Replication, emit: Callable[[Effect], None]
    ) -> None:
        self._cluster = cluster
        self._life = life
        self._replication = replication
        self._emit = emit

    def finished(self, node: Node, finished: Finished, now: float) -> None:
        if (attempt := node.attempts.get(finished.attempt)) is None:
            return
        self._life.dispatcher.drop(attempt, now)
        task, must_record = attempt.task, False
        if self._cluster.running.get(task) is attempt:
            del self._cluster.running[task]
            self._life.dispatcher.stop_followers(attempt, now)
            self._conclude(task, attempt, finished, now)
            # What the next attempt needs of this one must not go with a coordinator.
            if must_record := not task.report and (finished.preempted or task.traits.batch):
                task.attempts.dispatches += 1
                self._life.confirm(task)
        elif finished.refused:  # the rest of its gang would wait for it in vain
            self._life.dispatcher.preempt(attempt, now)
        if not task.ledger.durable:
            return

        def settle(copies: int = 0) -> None:
            node.settled.append(attempt.number)
            if (
                task.bound.inline_bytes + task.ledger.size_bytes > 64 * limits.KIB
            ):  # the agent holds it all meanwhile
                self.tell_settled(node)

        if (task.report or must_record) and self._replication.is_open(task.key):
            self._life.once_recorded(task, settle)
        else:
            settle()

    def tell_settled(self, node: Node) -> None:
        if node.settled:
            self._emit(Send(node.name, Settled(tuple(node.settled))))
            node.settled.clear()

    def _conclude(self, task: TaskState, attempt: Attempt, finished: Finished, now: float) -> None:
        slot, failure, is_batch = attempt.slot, finished.failure, task.traits.batch
        failed_on = self._cluster.failed_on.get(task, ())
        waited_ms = max(0.0, attempt.started_at - task.submitted_at) * 1000
        timings = replace(finished.timings, queue=waited_ms + finished.timings.queue)
        exit_code = finished.exit.code if finished.exit else None
        if finished.exit and any(finished.exit.checkpoints):
            task.attempts.note_checkpoints(finished.exit.checkpoints)
        # A checkpoint that was out of reach cost no start, and its holder may be back in a moment.
        unrestored = is_batch and exit_code is None and failure is not None and failure.code == "data_lost"
        if unrestored and not task.attempts.restores_by:
            task.attempts.restores_by = now + LOST_AFTER_S
            task.attempts.fits_by = max(task.attempts.fits_by, task.attempts.restores_by)
        if finished.refused or (unrestored and now < task.attempts.restores_by):
            task.attempts.undo()
            self._life.block(task, now)
            self._life.pause(task, now + (_RESTORE_PAUSE_S if unrestored else _REFUSAL_PAUSE_S))
        elif finished.preempted and is_preemptible(task.spec):
            task.attempts.note_preemption(has_begun=not is_batch or exit_code is not None)
            self._life.requeue(task, now)
        elif finished.preempted:
            self._life.fail(task, _CAPPED, now, timings=timings)
        elif failure is None:
            if not is_batch:
                self._cluster.costs.observe(
                    task, slot.device, attempt.program, finished, now, shared=attempt.shared
                )
            for other in failed_on:
                other.quarantine.strike(now)
            slot.quarantine.clear()
            where = (slot.node.name, slot.device.id)
            starts, outputs = task.attempts.starts, finished.outputs
            report = Report(task.spec.id, "succeeded", *where, starts, outputs, timings, exit_code=exit_code)
            if served := finished.served:
                report = replace(report, node=served.node, device=served.device, version=served.version)
            self._life.end(task, report, now)
        else:
            is_suspect = failure.code in ("crashed", "timeout", "overloaded")
            if is_suspect and not (slot.for_models or is_batch) and slot not in failed_on:
                self._cluster.failed_on[task] = (*failed_on, slot)
                slot.quarantine.strike(now)
            self._life.retry(task, failure, now, timings, exit_code)
