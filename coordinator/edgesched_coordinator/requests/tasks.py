"""Submits, watches and cancels tasks for services. Each gives what the service may rely on, if anything."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from edgesched._errors import Failure, TaskError
from edgesched._protocol.records import Service
from edgesched._spec import limits
from edgesched._spec.task import Report, Task
from edgesched._text import quoted, size_text, suggestion
from edgesched_coordinator.effects import Answer, Effect
from edgesched_coordinator.events import Submit, Submitted
from edgesched_coordinator.ledger.clashes import TAKEN, other_key
from edgesched_coordinator.ledger.payloads import has_payload
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.lifecycle import inputs, prerequisites
from edgesched_coordinator.lifecycle.adoption import Adoption
from edgesched_coordinator.lifecycle.checkpoints import inherit
from edgesched_coordinator.lifecycle.lifecycle import Lifecycle
from edgesched_coordinator.requests.submissions import Submission, Submissions
from edgesched_coordinator.tasks.permissions import account_for
from edgesched_coordinator.tasks.state import Durability, Graph, Queueing, TaskState
from edgesched_coordinator.views.explain import told_report

_Step = Callable[[float], None]


class TaskRequests:
    def __init__(
        self, life: Lifecycle, adoption: Adoption, effects: list[Effect], advance: _Step, write: _Step
    ) -> None:
        """`advance` places tasks and then writes the ledger; `write` does only the second."""
        self.submissions = Submissions(life.ledger, self._answer)
        self._life, self._ledger, self._table = life, life.ledger, life.ledger.table
        self._adoption, self._effects, self._advance, self._write = adoption, effects, advance, write

    def watch(self, key: Key, now: float) -> Report | None:
        return self._confirm(self._table.known(key, now), now)

    def cancel(self, key: Key, now: float) -> Report | None:
        task = self._table.known(key, now)
        self._life.fail(task, Failure("cancelled", "the task was cancelled"), now, "cancelled")
        return self._confirm(task, now)

    def mark_read(self, keys: list[Key], now: float) -> None:
        """Their service has these results, so their large outputs may make room, inline or blobs."""
        self._ledger.results.mark_read(keys)
        for key in keys:
            self._ledger.lookups.find([key], partial(self._mark_blobs_read, key), now, patient=False)

    def _mark_blobs_read(self, key: Key, problem: str | None, now: float) -> None:
        task = self._table.get(key, now)
        for output in task.report.outputs if task and task.report else ():
            held = self._life.cluster.catalog.known(output.ref, now) if output.ref else None
            if held and held.purpose == "result" and not held.was_read:
                self._life.copies.secure(replace(held, was_read=True, version=held.version + 1), now)

    def withdraw_if_stuck(self, now: float) -> None:
        """If the ledger cannot be written, rejects the tasks that wait to be accepted."""
        if self._ledger.replication.is_stuck():
            failure = Failure("overloaded", self._stuck_text())
            for task in list(self._table.tasks.values()):
                if task.ledger.copies is None and not (task.ledger.recovered or task.report):
                    self._life.withdraw(task, failure, now)

    def _answer(self, submission: Submission, now: float) -> None:
        """The answer goes ahead of all that is announced of the task."""
        place = len(self._effects)
        try:
            answer = Answer(submission.request, self._submit(submission, now))
        except TaskError as error:
            answer = Answer(submission.request, error=error)
        self._effects.insert(place, answer)

    def _submit(self, submission: Submission, now: float) -> Submitted:
        """Raises TaskError to reject the task, and then keeps nothing."""
        request, awaited = submission.request, submission.awaited
        service, spec, key = request.service, request.spec, request.key
        if known := self._claim(key, now):
            return self._repeat(known, submission, now)
        account = account_for(service, spec)
        if submission.problem and (spec.durable or awaited):
            raise TaskError("overloaded", f"the ids of earlier tasks cannot be checked: {submission.problem}")
        self._check_new(service, account, spec, submission.size_bytes)
        order = (-spec.priority, now, self._life.next_number())
        earlier = (
            {name: self._prerequisite(request, name, now) for name in sorted(awaited)} if awaited else {}
        )
        ledger = Durability(submission.fingerprint, submission.size_bytes, spec.durable, request.is_fresh)
        task = TaskState(
            service, account, now, request.client_node, spec, Queueing(order), ledger, Graph(awaited)
        )
        for name, other in earlier.items():
            prerequisites.resolve(task, name, other)
        if request.resumes:
            inherit(self._life.cluster, task, self._table.known(request.resumes, now))
        ready = inputs.check(self._life.cluster, self._life.placement, task, now)
        self._life.admit(task, earlier.values(), now, ready=ready)
        self._life.advance(now)
        if not task.ledger.confirming:
            self._ledger.confirm(task, now)
        self._write(now)
        return Submitted(key, submission.fingerprint, prerequisites=task.graph.fingerprints)

    def _repeat(self, known: TaskState, submission: Submission, now: float) -> Submitted:
        spec = submission.request.spec
        if known.ledger.fingerprint != submission.fingerprint:
            if not (other := self._claim(other_key(known.key, submission.fingerprint), now)):
                raise TaskError("conflict", f"the id {spec.id!r} already names a task with another body")
            known = other
        against = known.graph.fingerprints
        for name, fingerprint in submission.request.prerequisites.items():
            if against.get(name, fingerprint) != fingerprint:
                twice = f"{spec.id!r} was also sent across a split, where {quoted(name)} was another task"
                raise TaskError("conflict", f"{twice}; send it under a new id")
        if known.report:
            self._life.discard_inputs(known, spec)
        return Submitted(known.key, submission.fingerprint, True, self._confirm(known, now), against)

    def _claim(self, key: Key, now: float) -> TaskState | None:
        self._adoption.claim(key, now)
        return self._table.get(key, now)

    def _confirm(self, task: TaskState, now: float) -> Report | None:
        """The task's state, if that is at hand and one to rely on. Otherwise it will be announced."""
        is_in_part = task.report is not None and has_payload(task.report)
        if not task.ledger.confirming or (is_in_part and task.ledger.told):
            self._ledger.confirm(task, now)
        self._advance(now)
        return None if is_in_part else told_report(task)

    def _check_new(self, service: Service, account: str, spec: Task, size_bytes: int) -> None:
        if size_bytes > limits.MESSAGE_BYTES + limits.KIB:  # numbers may grow from their text
            size, limit = size_text(size_bytes), size_text(limits.MESSAGE_BYTES)
            raise TaskError("too_large", f"as raw bytes the task is {size}, and the limit is {limit}")
        self._table.check_room(service.name, size_bytes)
        if spec.durable and self._ledger.replication.is_stuck():
            raise TaskError("overloaded", self._stuck_text())
        if spec.durable and (full := self._ledger.replication.lacking_room(service.name)):
            raise TaskError(
                "overloaded",
                f"the unread results of the service {service.name!r} have used up their room on the disk of "
                f"{' and '.join(full)}; read them, free some of that disk, or wait until they expire",
            )
        if spec.durable and (full := self._life.copies.without_room.get(account, [])):
            raise TaskError(
                "overloaded",
                f"the unread large outputs of the account {account!r} have used up their room on "
                f"{' and '.join(full)}; read them, free some of that disk, or wait until they expire",
            )
        if spec.near is not None and spec.near not in self._life.cluster.nodes:
            hint = suggestion(spec.near, self._life.cluster.nodes)
            raise TaskError("invalid", f"near: there is no node {quoted(spec.near)}{hint}")

    def _prerequisite(self, request: Submit, task_id: str, now: float) -> TaskState:
        key, fingerprint = (request.service.name, task_id), request.prerequisites.get(task_id, b"")
        if task := self._claim(present := self._ledger.renaming.present_key(key, fingerprint, now), now):
            return task
        needs = f"the task needs {quoted(task_id)}"
        if present != key:
            raise TaskError("conflict", f"{needs}, {TAKEN}")
        if self._ledger.expects_rows(now):
            raise TaskError("overloaded", f"{needs}, which a returning node may yet bring")
        raise TaskError("not_found", f"{needs}, which was not submitted or has expired")

    def _stuck_text(self) -> str:
        problems = self._ledger.replication.problems().items()
        return f"the task cannot be made durable: {'; '.join(f'{name} {why}' for name, why in problems)}"
