"""Has a result count the runs that come to light after it, such as those on the other side of a split."""

from collections.abc import Sequence

from msgspec.structs import replace

from edgesched._protocol.attempts import AttemptRecord, Fate
from edgesched._protocol.wire import Row, Unstarted
from edgesched_coordinator.ledger.ledger import Ledger
from edgesched_coordinator.ledger.rows import Key, amended, attempts_of, read
from edgesched_coordinator.lifecycle.lifecycle import Lifecycle
from edgesched_coordinator.tasks.attempts import TaskAttempts
from edgesched_coordinator.tasks.state import TaskState


def learn_fate(life: Lifecycle, task: TaskState, record: AttemptRecord, now: float) -> None:
    """A node has said what became of an attempt that is not the one that its task waits for."""
    if task.report:
        task.attempts.merge([record])
        recount(life.ledger, task.key, task.ledger.fingerprint, [record], now)
    else:
        life.learn(task, [record], now)
        life.review_again(task)


def uncount(life: Lifecycle, task: TaskState, node: str, number: int, now: float) -> None:
    """An attempt that its task had given up has ended without starting. Only rank 0 can say so."""
    if task.ledger.durable and (record := task.attempts.record(number)) and record.node == node:
        learn_fate(life, task, replace(record, fate=Fate.UNSTARTED), now)


def uncount_stopped(life: Lifecycle, node: str, told: Unstarted, now: float) -> None:
    """For a result, whoever recorded it. An unfinished task asks about its attempts by itself."""
    key, boot = (told.service, told.id), life.cluster.nodes[node].profile.boot
    if not life.ledger.table.unfinished_task(key):
        recount(
            life.ledger, key, told.fingerprint, [AttemptRecord(told.attempt, node, boot, Fate.UNSTARTED)], now
        )


def count_rival(life: Lifecycle, row: Row, now: float) -> None:
    """The row has lost to a result. Its attempts that are in doubt are asked about first."""
    key, theirs = (row.service, row.id), read(row)
    task = life.ledger.table.get(key, now)
    if not (task and task.report and task.ledger.fingerprint == theirs.fingerprint):
        return
    records = (*attempts_of(theirs), *task.attempts.records)
    over = {one.number: one for one in sorted(records, key=lambda one: one.fate) if one.fate > Fate.SENT}
    for record in records:
        if record.number not in over:
            life.reconciler.ask(task, record)
    recount(life.ledger, key, theirs.fingerprint, list(over.values()), now)


def recount(
    ledger: Ledger, key: Key, fingerprint: bytes, records: Sequence[AttemptRecord], now: float
) -> None:
    """Replaces the task's result by one that counts these attempts, if that makes a difference."""
    results = ledger.table.cache.results

    def loaded(problem: str | None, now: float) -> None:
        is_whole = key in results and results[key].durable and results[key].row.payload is not None
        if is_whole and (row := _recounted(results[key].row_at(now), fingerprint, records)):
            ledger.merging.replace_result(row, now)

    may_undo = any(one.fate == Fate.UNSTARTED for one in records)  # a recount that still waits for its load
    if may_undo or key not in results or _recounted(results[key].row, fingerprint, records):
        ledger.lookups.load(key, loaded, now)


def _recounted(row: Row, fingerprint: bytes, records: Sequence[AttemptRecord]) -> Row | None:
    record = read(row)
    attempts = TaskAttempts(attempts_of(record), history=record.history)
    before = attempts.starts
    attempts.merge(records)
    if record.report is None or record.fingerprint != fingerprint or attempts.starts == before:
        return None
    report = replace(record.report, attempts=attempts.starts)
    return amended(row, replace(record, report=report, records=attempts.records, history=attempts.history))
