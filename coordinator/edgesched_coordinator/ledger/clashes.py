"""Two tasks under one id, as both sides of a partition may accept. The one that is met second is renamed."""

import msgspec
from msgspec.structs import replace

from edgesched._protocol.wire import Row
from edgesched_coordinator.ledger.rows import Key, read

_STEM_CHARACTERS = 115  # with the suffix, the longest id
NAMING_BYTES = 6  # of a fingerprint: enough to tell two tasks of one id apart
TAKEN = "whose id now names another task, as after a split, and which no node that is up has"


def other_key(key: Key, fingerprint: bytes) -> Key:
    """Every coordinator gives the task the same new id."""
    return key[0], f"{key[1][:_STEM_CHARACTERS]}.{fingerprint[:NAMING_BYTES].hex()}"


def former_id(task_id: str) -> str:
    """Its id before, if it was renamed."""
    return task_id.rpartition(".")[0]


def second_key(key: Key, fingerprint: bytes) -> Key:
    """What the task has too, if one coordinator has renamed it and another has not."""
    former = key[0], former_id(key[1])
    return former if other_key(former, fingerprint) == key else other_key(key, fingerprint)


def renamed(row: Row, new_id: str) -> Row:
    record = read(row)
    report = record.report and replace(record.report, id=new_id)
    if report and (error := report.error):  # it may say how to resume a command
        message = error.message.replace(f"`edgesched retry {row.id}`", f"`edgesched retry {new_id}`")
        report = replace(report, error=replace(error, message=message))
    body = msgspec.msgpack.encode(replace(record, task=replace(record.task, id=new_id), report=report))
    return replace(row, id=new_id, body=body, number=0, is_read=False)
