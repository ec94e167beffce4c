"""Holds back what a service or a node is told of a task, until the ledger has it."""

from collections.abc import Callable

from edgesched._spec.task import Report
from edgesched_coordinator.effects import Announce, Effect
from edgesched_coordinator.ledger.replication import OnSafe, Replication
from edgesched_coordinator.ledger.table import Table
from edgesched_coordinator.tasks.state import TaskState, waiting_reason


class Announcer:
    def __init__(self, table: Table, replication: Replication, emit: Callable[[Effect], None]) -> None:
        self._table = table
        self._replication = replication
        self._emit = emit

    def confirm(self, task: TaskState, *, unchanged: bool = False) -> None:
        """Has its state announced, once that is safe."""
        report = task.report
        rank = report and self._table.rank(task.key)

        def announce(copies: int) -> None:
            if report and self._table.rank(task.key) not in (rank, None):
                return  # superseded while it was being written
            task.ledger.copies, task.ledger.told = copies, task.ledger.told or report is not None
            told = report or Report(task.spec.id, "accepted", reason=waiting_reason(task), copies=copies)
            self._emit(Announce(task.service.name, told))

        task.ledger.confirming = True
        self.once_recorded(task, announce, unchanged=unchanged)

    def once_recorded(self, task: TaskState, then: OnSafe, *, unchanged: bool = False) -> None:
        if task.ledger.durable:
            self._replication.write(task.key, then, unchanged=unchanged)
        elif self._replication.needs_quorum:
            self._replication.write(task.key, lambda copies: then(0), unchanged=unchanged)
        else:
            then(0)
