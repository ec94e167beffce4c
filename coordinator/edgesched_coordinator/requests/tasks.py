"""Submits, watches and cancels tasks for services. Each returns what the service may rely on, if anything."""

import hashlib
from collections.abc import Callable

import msgspec

from edgesched._errors import Failure, TaskError
from edgesched._protocol.records import Service
from edgesched._spec import limits
from edgesched._spec.task import Report, Task
from edgesched._text import quoted, size_text, suggestion
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.lifecycle import inputs
from edgesched_coordinator.lifecycle.adoption import Adoption
from edgesched_coordinator.lifecycle.lifecycle import Lifecycle
from edgesched_coordinator.placement import binding
from edgesched_coordinator.tasks.permissions import account_for
from edgesched_coordinator.tasks.state import Durability, Graph, Queueing, TaskState
from edgesched_coordinator.views.explain import told_report

_Step = Callable[[float], None]
_encode = msgspec.msgpack.Encoder(order="sorted").encode


class TaskRequests:
    def __init__(self, life: Lifecycle, adoption: Adoption, advance: _Step, write: _Step) -> None:
        """`advance` places tasks and then writes the ledger; `write` does only the second."""
        self._life, self._ledger, self._table = life, life.ledger, life.ledger.table
        self._adoption, self._advance, self._write = adoption, advance, write

    def submit(self, service: Service, spec: Task, client_node: str | None, now: float) -> Report | None:
        """Raises TaskError to reject the task, and then keeps nothing."""
        packed = _encode(spec)
        fingerprint = hashlib.sha256(packed).digest()
        if known := self._claim((service.name, spec.id), now):
            self._confirm(known, now)
            if known.ledger.fingerprint != fingerprint:
                raise TaskError("conflict", f"the id {spec.id!r} already names a task with another body")
            if known.report:
                self._life.discard_inputs(known, spec)
                self._advance(now)
            return told_report(known)
        account = account_for(service, spec)
        self._check_new(service, spec, len(packed))
        order = (-spec.priority, now, self._life.next_number())
        awaited = binding.prerequisites(spec)
        earlier = [self._prerequisite(service, name, now) for name in sorted(awaited)] if awaited else []
        ledger = Durability(fingerprint, len(packed), spec.durable)
        task = TaskState(service, account, now, client_node, spec, Queueing(order), ledger, Graph(awaited))
        ready = inputs.check(self._life.cluster, self._life.placement, task, now)
        self._life.admit(task, earlier, now, ready=ready)
        self._life.advance(now)
        if not task.ledger.confirming:
            self._ledger.confirm(task)
        self._write(now)
        return None

    def watch(self, key: Key, now: float) -> Report | None:
        self._confirm(task := self._table.known(key, now), now)
        return told_report(task)

    def cancel(self, key: Key, now: float) -> Report | None:
        task = self._table.known(key, now)
        self._life.fail(task, Failure("cancelled", "the task was cancelled"), now, "cancelled")
        self._confirm(task, now)
        return told_report(task)

    def withdraw_if_stuck(self, now: float) -> None:
        """If the ledger cannot be written, rejects the tasks that wait to be accepted."""
        if self._ledger.replication.is_stuck():
            failure = Failure("overloaded", self._stuck_text())
            for task in list(self._table.tasks.values()):
                if task.ledger.copies is None and not (task.ledger.recovered or task.report):
                    self._life.withdraw(task, failure, now)

    def _claim(self, key: Key, now: float) -> TaskState | None:
        self._adoption.claim(key, now)
        return self._table.get(key, now)

    def _confirm(self, task: TaskState, now: float) -> None:
        """Sees to it that the task's state is announced, if it is not yet one to rely on."""
        if not task.ledger.confirming:
            self._ledger.confirm(task, unchanged=task.report is not None)
        self._advance(now)

    def _check_new(self, service: Service, spec: Task, size_bytes: int) -> None:
        if size_bytes > limits.MESSAGE_BYTES + limits.KIB:  # numbers may grow from their text
            size, limit = size_text(size_bytes), size_text(limits.MESSAGE_BYTES)
            raise TaskError("too_large", f"as raw bytes the task is {size}, and the limit is {limit}")
        self._table.check_room(service.name, size_bytes)
        if spec.durable and self._ledger.replication.is_stuck():
            raise TaskError("overloaded", self._stuck_text())
        if spec.near is not None and spec.near not in self._life.cluster.nodes:
            hint = suggestion(spec.near, self._life.cluster.nodes)
            raise TaskError("invalid", f"near: there is no node {quoted(spec.near)}{hint}")

    def _prerequisite(self, service: Service, task_id: str, now: float) -> TaskState:
        if task := self._claim((service.name, task_id), now):
            return task
        needs = f"the task needs {quoted(task_id)}"
        if self._ledger.expects_rows(now):
            raise TaskError("overloaded", f"{needs}, which a returning node may yet bring")
        raise TaskError("not_found", f"{needs}, which was not submitted or has expired")

    def _stuck_text(self) -> str:
        problems = self._ledger.replication.problems().items()
        return f"the task cannot be made durable: {'; '.join(f'{name} {why}' for name, why in problems)}"
