"""Every task that the coordinator knows, with the bounds on how many."""

from collections import Counter, deque

from edgesched import _limits
from edgesched._errors import TaskError
from edgesched._records import OPERATOR
from edgesched._text import quoted, size_text
from edgesched_coordinator.entry import Entry


class Table:
    def __init__(self) -> None:
        self.entries: dict[tuple[str, str], Entry] = {}  # by (service, id), the oldest first
        self.ended: Counter[str] = Counter()  # by state
        self._live: Counter[str] = Counter()  # by service
        self._live_bytes: Counter[str] = Counter()
        self._finished: deque[Entry] = deque()
        self._finished_bytes = 0

    @property
    def live(self) -> int:
        return self._live.total()

    def find(self, service: str, task_id: str) -> Entry:
        """The operator may name any service's task, as SERVICE/ID or by an id that only one uses."""
        if entry := self.entries.get((service, task_id)):
            return entry
        if service == OPERATOR:
            owner, _, bare = task_id.rpartition("/")
            owners = [owner] if owner else sorted(self._live)
            found = [entry for name in owners if (entry := self.entries.get((name, bare)))]
            if len(found) == 1:
                return found[0]
            if found:
                choices = ", ".join(f"{entry.service.name}/{bare}" for entry in found[:8])
                raise TaskError(
                    "conflict", f"several services have a task {quoted(bare)}; name one: {choices}"
                )
        raise TaskError("not_found", f"the coordinator knows no task {quoted(task_id)}")

    def check_room(self, service: str, size_bytes: int) -> None:
        if self._live[service] >= _limits.WAITING_TASKS:
            limit = f"{_limits.WAITING_TASKS:,} tasks"
        elif self._live_bytes[service] + size_bytes > _limits.WAITING_BYTES:
            limit = f"{size_text(_limits.WAITING_BYTES)} of tasks"
        else:
            return
        raise TaskError("overloaded", f"the service {service!r} already has its limit of {limit} unfinished")

    def add(self, entry: Entry) -> None:
        self.entries[entry.service.name, entry.task.id] = entry
        self._live[entry.service.name] += 1
        self._live_bytes[entry.service.name] += entry.size_bytes

    def retire(self, entry: Entry, now: float) -> None:
        assert entry.report is not None
        self._live[entry.service.name] -= 1
        self._live_bytes[entry.service.name] -= entry.size_bytes
        self.ended[entry.report.state] += 1
        entry.size_bytes = sum(len(output.data or b"") for output in entry.report.outputs)
        entry.size_bytes += len(entry.report.error.message) if entry.report.error else 0
        self._finished.append(entry)
        self._finished_bytes += entry.size_bytes
        self.expire(now)

    def expire(self, now: float) -> None:
        finished = self._finished
        while finished and (
            len(finished) > _limits.FINISHED_TASKS
            or self._finished_bytes > _limits.FINISHED_BYTES
            or now - finished[0].ended_at > _limits.RETENTION_S
        ):
            entry = finished.popleft()
            self._finished_bytes -= entry.size_bytes
            del self.entries[entry.service.name, entry.task.id]
