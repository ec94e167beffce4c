"""What the end of an attempt means for its task."""

from msgspec.structs import replace

from edgesched._errors import Failure
from edgesched._protocol.attempts import Fate
from edgesched._protocol.wire import Finished, Settled
from edgesched._spec import limits
from edgesched._spec.task import Report, Task
from edgesched_coordinator.effects import Send
from edgesched_coordinator.fairshare.conversion import is_preemptible
from edgesched_coordinator.lifecycle import checkpoints
from edgesched_coordinator.lifecycle.lifecycle import LOST_AFTER_S, Lifecycle
from edgesched_coordinator.lifecycle.recount import uncount
from edgesched_coordinator.state.nodes import Attempt, Node
from edgesched_coordinator.tasks.attempts import is_unstarted
from edgesched_coordinator.tasks.state import TaskState

_REFUSAL_PAUSE_S = 0.05
_RESTORE_PAUSE_S = 1.0
_SETTLED_AT_ONCE_BYTES = 64 * limits.KIB  # until it is told, the agent holds all of a task
_RERUN_AFTER = frozenset({"crashed", "lost", "data_lost", "overloaded"})
_NOT_REQUEUED = Failure("preempted", "it was preempted, and had asked not to be run again")
_CAPPED = Failure(
    "forbidden", "it was stopped, as its account has had its max_device_hours, and it has no retry"
)


def attempt_ended(life: Lifecycle, node: Node, finished: Finished, now: float) -> None:
    if (attempt := node.attempts.get(finished.attempt)) is None:
        return
    if _leaves_data(attempt.task, finished):
        if (checked := life.outputs.checked(attempt, finished, now)) is None:
            return
        finished = checked
    life.outputs.waiting.pop(attempt, None)
    life.dispatcher.drop(attempt, now)
    task, must_record = attempt.task, False
    if life.cluster.running.get(task) is attempt:
        del life.cluster.running[task]
        life.dispatcher.stop_followers(attempt, now)
        _conclude(life, task, attempt, finished, now)
        if finished.exit and any(finished.exit.checkpoints) and not task.report:
            checkpoints.copy_last(life.cluster, life.copies, task, now)
        # What the next attempt needs of this one must not go with a coordinator.
        if must_record := not task.report and (finished.preempted or task.traits.batch):
            task.attempts.dispatches += 1
            life.ledger.confirm(task, now)
    elif is_unstarted(finished) or finished.lacked_input:
        uncount(life, task, node.name, attempt.number, now)
        if finished.refused:  # the rest of its gang would wait for it in vain
            life.dispatcher.preempt(attempt, now)
    if not task.ledger.durable:
        return

    def settle(copies: int = 0) -> None:
        node.settled.append(attempt.number)
        if task.bound.inline_bytes + task.ledger.size_bytes > _SETTLED_AT_ONCE_BYTES:
            tell_settled(life, node)

    if (task.report or must_record) and life.ledger.replication.is_open(task.key):
        life.ledger.once_recorded(task, settle)
    else:
        settle()


def fate_of(spec: Task, finished: Finished) -> Fate:
    if is_unstarted(finished):
        return Fate.UNSTARTED
    if finished.preempted:
        return Fate.PREEMPTED if spec.requeue and is_preemptible(spec) else Fate.ENDED
    return Fate.FAILED if finished.failure and finished.failure.code in _RERUN_AFTER else Fate.ENDED


def review_outputs(life: Lifecycle, now: float) -> None:
    """Ends the attempts whose outputs now have their copies, or never will."""
    for node, finished in life.outputs.to_review():
        attempt_ended(life, node, finished, now)


def tell_settled(life: Lifecycle, node: Node) -> None:
    if node.settled:
        life.emit(Send(node.name, Settled(tuple(node.settled))))
        node.settled.clear()


def _leaves_data(task: TaskState, finished: Finished) -> bool:
    """Whether its task ends with it, and the result then names outputs or promises a checkpoint."""
    if finished.exit is None:
        return bool(finished.outputs) and any(output.ref for output in finished.outputs)
    if finished.exit.code is None or not (finished.failure or finished.preempted):
        return False
    fate = fate_of(task.spec, finished)
    return fate == Fate.ENDED or (fate == Fate.FAILED and task.attempts.count > task.spec.retries)


def _conclude(life: Lifecycle, task: TaskState, attempt: Attempt, finished: Finished, now: float) -> None:
    slot, failure, is_batch = attempt.slot, finished.failure, task.traits.batch
    failed_on = life.cluster.failed_on.get(task, ())
    timings = replace(finished.timings, queue=attempt.waited_ms + finished.timings.queue)
    exit_code = finished.exit.code if finished.exit else None
    if finished.exit and any(finished.exit.checkpoints):
        task.attempts.note_checkpoints(finished.exit.checkpoints)
    # A checkpoint or an input that was out of reach cost no start, and its holder may be back in a moment.
    unrestored = is_batch and exit_code is None and failure is not None and failure.code == "data_lost"
    unrestored |= finished.lacked_input
    if unrestored and not task.attempts.restores_by:
        task.attempts.restores_by = now + LOST_AFTER_S
        task.attempts.fits_by = max(task.attempts.fits_by, task.attempts.restores_by)
    is_put_off = finished.refused or (unrestored and now < task.attempts.restores_by)
    fate = Fate.UNSTARTED if is_put_off else fate_of(task.spec, finished)
    task.attempts.set_fate(attempt.number, fate)
    if is_put_off:
        life.block(task, now)
        life.pause(task, now + (_RESTORE_PAUSE_S if unrestored else _REFUSAL_PAUSE_S))
    elif fate >= Fate.PREEMPTED:
        task.attempts.restores_by = 0.0
        life.requeue(task, now)
    elif finished.preempted:
        report = task.report_as("failed", _CAPPED if task.spec.requeue else _NOT_REQUEUED, timings)
        life.end(task, replace(report, exit_code=exit_code), now)
    elif failure is None:
        if not is_batch:
            life.cluster.costs.observe(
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
        life.end(task, report, now)
    else:
        is_suspect = failure.code in ("crashed", "timeout", "overloaded")
        if is_suspect and not (slot.for_models or is_batch) and slot not in failed_on:
            life.cluster.failed_on[task] = (*failed_on, slot)
            slot.quarantine.strike(now)
        if fate == Fate.FAILED and task.attempts.count <= task.spec.retries:
            life.requeue(task, now)
        else:
            life.end(task, replace(task.report_as("failed", failure, timings), exit_code=exit_code), now)
