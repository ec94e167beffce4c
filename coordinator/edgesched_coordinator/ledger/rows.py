"""A task as the ledger keeps it, and how two records of one task merge.

`TaskRecord` is a stored format: add fields with defaults, and never rename or reorder those of its parts.
"""

import hashlib

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from edgesched._protocol.attempts import AttemptRecord, Fate, Voters
from edgesched._protocol.commands import NO_HISTORY, AttemptHistory
from edgesched._protocol.records import Service
from edgesched._protocol.wire import Row
from edgesched._spec.task import Report, Task
from edgesched_coordinator.tasks import transitions
from edgesched_coordinator.tasks.attempts import TaskAttempts
from edgesched_coordinator.tasks.state import Durability, Graph, Queueing, TaskState

Key = tuple[str, str]  # (service, id)
FAILED = 1  # the first byte of its rank
_STATE_RANKS = {"failed": FAILED, "cancelled": 2, "succeeded": 3}


class TaskRecord(Struct, frozen=True, omit_defaults=True):
    service_account: str
    account: str
    fingerprint: bytes
    task: Task
    client_node: str | None = None
    dispatches: int = 0
    report: Report | None = None
    took_s: float = 0.0
    history: AttemptHistory = msgspec.field(default=NO_HISTORY, name="career")
    records: tuple[AttemptRecord, ...] = ()
    voters: Voters | None = None
    prerequisites: dict[str, bytes] = {}  # as `Graph.fingerprints`
    # Format 1 has these in place of `records`: the tries spent, and the last one's node, boot and number.
    attempts: int = 0
    node: str | None = None
    sent_as: tuple[str, int] | None = None


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(TaskRecord).decode


def read(row: Row) -> TaskRecord:
    return _decode(row.body)


def is_final(row: Row) -> bool:
    return row.rank[0] > 0


def has_failed(rank: bytes) -> bool:
    return rank[0] == FAILED


def supersedes(rank: bytes, other: bytes) -> bool:
    """A total order, so that merging by it is commutative, associative and idempotent."""
    return rank > other


def rank_of(task: TaskState, body: bytes = b"") -> bytes:
    """A final state beats a live one, then the later attempt wins, then a hash. `body` is a final one's."""
    state = _STATE_RANKS[task.report.state] if task.report else 0
    tail = _hash(body) if state else task.ledger.fingerprint[:8]
    if not state and (copied := task.attempts.history.copied):  # it rises with each that is recorded
        tail += sum((one.dispatches << 32) + one.serial + 1 for one in copied if one).to_bytes(12)
    return bytes([state]) + task.attempts.dispatches.to_bytes(4) + tail


def fingerprint_in(rank: bytes) -> bytes:
    """How it begins, from the rank of an unfinished task."""
    return rank[5:13]


def _hash(body: bytes) -> bytes:
    return hashlib.blake2b(body, digest_size=8).digest()


def to_row(task: TaskState, now: float) -> Row:
    record = TaskRecord(
        task.service.account,
        task.account,
        task.ledger.fingerprint,
        task.spec,
        task.client_node,
        task.attempts.dispatches,
        task.report,
        task.ended_at - task.submitted_at if task.report else 0.0,
        task.attempts.history,
        task.attempts.records,
        task.attempts.voters,
        task.graph.fingerprints,
    )
    body = _encode(record)
    age_s = now - (task.ended_at if task.report else task.submitted_at)
    return Row(task.service.name, task.spec.id, rank_of(task, body), age_s, body)


def amended(row: Row, record: TaskRecord) -> Row:
    """A new result with this record, which outranks the row."""
    dispatches = record.dispatches + 1
    body = _encode(replace(record, dispatches=dispatches))
    return replace(row, rank=row.rank[:1] + dispatches.to_bytes(4) + _hash(body), body=body, number=0)


def without_inputs(row: Row) -> Row:
    """For what it tells of attempts. It must not be stored."""
    record = read(row)
    return replace(row, body=_encode(replace(record, task=replace(record.task, args=()))))


def attempts_of(record: TaskRecord) -> tuple[AttemptRecord, ...]:
    """Where the row only counts them, they get numbers that no coordinator gives."""
    if record.records:
        return record.records
    fates = [Fate.PREEMPTED] * record.history.preemptions + [Fate.FAILED] * (
        record.attempts - bool(record.node)
    )
    over = [AttemptRecord(-1 - index, "", "", fate) for index, fate in enumerate(fates)]
    boot, number = record.sent_as or ("", -1 - len(over))
    return (*over, AttemptRecord(number, record.node, boot, Fate.SENT)) if record.node else tuple(over)


def from_row(row: Row, number: int, now: float) -> TaskState:
    """A blocked task, or a finished one. `number` places it among the tasks of its priority."""
    return from_record(row.service, read(row), len(row.body), number, now - row.age_s)


def from_record(service: str, record: TaskRecord, size_bytes: int, number: int, at: float) -> TaskState:
    task = TaskState(
        service=Service(service, record.service_account, (), serial="", password_hash=""),
        account=record.account,
        submitted_at=at - record.took_s,
        client_node=record.client_node,
        spec=record.task,
        queue=Queueing((-record.task.priority, at - record.took_s, number)),
        ledger=Durability(record.fingerprint, size_bytes, recovered=True),
        graph=Graph(fingerprints=record.prerequisites),
        attempts=TaskAttempts(attempts_of(record), record.dispatches, record.history, record.voters),
    )
    if record.report:
        transitions.end(task, record.report, at)
    return task
