"""Rebuilds the table of tasks from the rows that nodes offer to a new coordinator.

This module decides which row of a task stands, and when enough rows are in. `lifecycle/adoption.py` then
acts on the tasks.
"""

import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator

from edgesched._protocol.wire import Row
from edgesched._spec import limits
from edgesched_coordinator.ledger.rows import Key, fingerprint_in, is_final, read, supersedes
from edgesched_coordinator.ledger.table import Table
from edgesched_coordinator.tasks.state import TaskState

GATHER_S = 1.0  # for the earlier holders to join, before tasks are taken without them
OFFER_S = 10.0  # for those that joined to finish their offers
RETURN_S = 60.0


class Recovery:
    def __init__(self, table: Table) -> None:
        self._table = table
        # Unfinished tasks wait here until the offers are in: a later row may say that one has ended.
        self.offered: dict[Key, tuple[Row, float]] = {}

    def rank(self, key: Key) -> bytes | None:
        return self.offered[key][0].rank if key in self.offered else self._table.rank(key)

    def fingerprint(self, key: Key, now: float) -> bytes | None:
        if key in self.offered:
            return read(self.offered[key][0]).fingerprint
        return task.ledger.fingerprint if (task := self._table.get(key, now)) else None

    def unfinished(self, key: Key) -> bytes | None:
        """How the fingerprint of the task begins, unless it has ended."""
        if key in self.offered:
            return fingerprint_in(self.offered[key][0].rank)
        return task.ledger.fingerprint if (task := self._table.unfinished_task(key)) else None

    def row(self, key: Key, now: float) -> Row | None:
        if key not in self.offered:
            return self._table.row(key, now)
        row, at = self.offered[key]
        return Row(row.service, row.id, row.rank, row.age_s + now - at, row.body)

    def keys(self) -> Iterator[Key]:
        yield from self.offered
        yield from self._table.durable_keys()

    def merge(self, row: Row, now: float, copies: int = 0) -> bool:
        """Returns whether the row was news. If so, and the task is live, the caller must update that.

        `copies` is for a result that is safe already.
        """
        key = (row.service, row.id)
        known, live = self.rank(key), self._table.unfinished_task(key)
        if live:
            live.ledger.recovered = live.ledger.durable = True
        if known is not None and not supersedes(row.rank, known):
            return False
        if not is_final(row):
            if not live:
                self.offered[key] = (row, now)
        elif row.age_s > limits.RETENTION_S:
            return False
        elif not live:
            self.offered.pop(key, None)
            self._table.keep_result(row, now, copies=copies)
        return True

    def take(self) -> Iterator[tuple[Row, float]]:
        """Empties `offered`, the oldest first: each row, and when it came.

        It keeps no row that it has given, or every input would be in memory twice: in its row and its task.
        """
        rows = deque(sorted(self.offered.values(), key=lambda one: one[1] - one[0].age_s))
        self.offered = {}
        return (rows.popleft() for _ in range(len(rows)))

    def adopted(self, task: TaskState) -> None:
        """A node runs it for another coordinator, which may have accepted it."""
        task.ledger.recovered = True


class RecoveryWait:
    """Whether a new coordinator has heard enough to go on, and to say that a task is unknown."""

    def __init__(self, name: str, holders: Iterable[str], restarted: bool, now: float) -> None:
        """`name` is the holder that it never goes on without: the coordinator's own node, or etcd.

        `restarted`: this agent has followed no coordinator since it started, so its news may be old.
        """
        self._name = name
        self._missing = set(holders)
        # Every safe write is on two holders, so one may stay away. After a restart that cannot be known:
        # the missing one may have gone on alone.
        self._spare = 0 if restarted or len(self._missing) < 2 else 1
        self._offered: set[str] = set()
        self._since, self._returns_by = now, now + RETURN_S
        self.wake_at = now + GATHER_S  # when to ask `is_complete` again

    def expect(self, holders: Iterable[str]) -> None:
        """A node that joined knows of these holders."""
        self._missing |= set(holders) - self._offered

    def lost(self, name: str, now: float) -> None:
        """A node has left that may have results which no other member has."""
        self._offered.discard(name)
        self._missing, self._spare, self._returns_by = self.missing(now) | {name}, 0, now + RETURN_S

    def offered(self, name: str) -> None:
        self._offered.add(name)
        self._missing.discard(name)

    def missing(self, now: float) -> set[str]:
        """The holders that may yet return with rows that no other has."""
        return self._missing if len(self._missing) > self._spare and now < self._returns_by else set()

    def is_complete(self, offering: Collection[str], now: float) -> bool:
        since = self._since
        self.wake_at = next((since + wait for wait in (GATHER_S, OFFER_S) if since + wait > now), math.inf)
        if self._name not in self._offered:
            return False
        return now >= since + OFFER_S or (not offering and (now >= since + GATHER_S or not self.missing(now)))
