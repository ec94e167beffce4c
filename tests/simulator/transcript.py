"""Messages in a line each, for the trace of a replay."""

from collections.abc import Iterable

from edgesched._protocol import wire
from edgesched._protocol.attempts import AttemptRecord
from edgesched_coordinator.ledger.rows import read
from edgesched_coordinator.usage.records import USAGE_SERVICE


def describe(message: object) -> str | None:
    """None for a message that would only clutter the trace."""
    match message:
        case wire.Offer(rows, last):
            return f"offer{'' if last else ' (part)'} {_rows(rows)}"
        case wire.Commit(number, rows, drops, copies):
            dropped = "".join(f" drop {task_id}" for _, task_id in drops)
            return f"commit {number} {_rows(rows)}{dropped}" + (f" copies {_rows(copies)}" if copies else "")
        case wire.Found(number, None, rows) if rows:
            return f"found {number} {_rows(rows)}"
        case wire.Assign():
            return f"assign {message.task.id} to {message.device} as attempt {message.attempt}"
        case wire.Finished():
            ending = "refused" if message.refused else message.failure.code if message.failure else "success"
            return f"attempt {message.attempt} ended: {'preempted' if message.preempted else ending}"
        case wire.Vote(number, claim=claim):
            return f"vote {number} on {_attempts([claim.attempt] if claim else [])}"
        case wire.Voted(number, _, granted, problem):
            return f"voted {number} for {problem or _attempts([granted.attempt] if granted else [])}"
        case wire.Host(replica, _, version, device):
            return f"host {replica[-4:]} of {version.token} on {device}"
        case wire.Retire(replica):
            return f"retire {replica[-4:]}"
        case wire.Hosting(replicas):
            states = (f"{one.id[-4:]}:{one.state}" for one in replicas)
            return f"hosting [{' '.join(states)}] holds [{' '.join(key[-4:] for key in message.holds)}]"
        case wire.Routes(models):
            routes = (f"{one.model}:{one.version}@{[route.device for route in one.routes]}" for one in models)
            return f"routes {' '.join(routes)}" if models else None
        case wire.Submit():
            return f"submit {message.id}"
        case wire.Ended(_, report):
            return f"{report.id} {report.state} {report.error or ''}"
        case (wire.Join(), list(running)):
            return "join " + " ".join(
                f"{one.assign.task.id}{'(ended)' * bool(one.finished)}" for one in running
            )
        case wire.Routes(()) | wire.Measure() | wire.Measured():
            return None
        case wire.Records() | wire.StoreChanged() | wire.Keep() | wire.More():
            return None
    return repr(message)


def _attempts(records: Iterable[AttemptRecord]) -> str:
    return ",".join(f"{one.node}#{one.number}={one.fate.name.lower()}" for one in records) or "-"


def _rows(rows: Iterable[wire.Row]) -> str:
    texts = []
    for row in rows:
        if row.service == USAGE_SERVICE:
            texts.append("usage")
            continue
        record = read(row)
        state = record.report.state if record.report else f"live@{_attempts(record.records)}"
        texts.append(f"{row.id}:{state}/{record.dispatches}{'p' * record.history.preemptions}")
    return f"[{' '.join(texts)}]"
