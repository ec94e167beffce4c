"""Rebuilds the table of tasks from the rows that nodes offer to a new coordinator.

This module decides which row of a task stands, and when enough rows are in. `lifecycle/adoption.py` then
acts on the tasks.
"""

import math
from collections.abc import Collection, Iterable, Iterator

from edgesched._protocol.wire import Row
from edgesched._spec import limits
from edgesched_coordinator.ledger.rows import Key, is_final, read, supersedes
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
        self._disputed: set[Key] = set()  # those of them that two coordinators each sent somewhere

    def rank(self, key: Key) -> bytes | None:
        return self.offered[key][0].rank if key in self.offered else self._table.rank(key)

    def row(self, key: Key, now: float) -> Row | None:
        if key not in self.offered:
            return self._table.row(key, now)
        row, at = self.offered[key]
        return Row(row.service, row.id, row.rank, row.age_s + now - at, row.body)

    def keys(self) -> Iterator[Key]:
        yield from self.offered
        yield from self._table.durable_keys()

    def merge(self, row: Row, now: float) -> bool:
        """Returns whether the row was news. If so, and the task is live, the caller must update that."""
        key = (row.service, row.id)
        known, live = self.rank(key), self._table.unfinished_task(key)
        if live:
            live.ledger.recovered = live.ledger.durable = True
        elif key in self.offered and row.rank == known and row.body != self.offered[key][0].body:
            self._disputed.add(key)
            if read(row).node:  # of equals, the one that may have started must stand
                self.offered[key] = (row, now)
        if known is not None and not supersedes(row.rank, known):
            return False
        if not is_final(row):
            if not live:
                self.offered[key] = (row, now)
        elif row.age_s > limits.RETENTION_S:
            return False
        elif live:
            live.ledger.fingerprint = read(row).fingerprint
        else:
            self.offered.pop(key, None)
            self._table.keep_result(row, now)
        return True

    def take(self) -> list[tuple[Row, float, bool]]:
        """Empties `offered`, the oldest first: each row, when it came, and whether it is disputed."""
        rows = [(row, at, key in self._disputed) for key, (row, at) in self.offered.items()]
        self.offered, self._disputed = {}, set()
        return sorted(rows, key=lambda one: one[1] - one[0].age_s)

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
        self._since = now
        self.wake_at = now + GATHER_S  # when to ask `is_complete` again

    def expect(self, holders: Iterable[str]) -> None:
        """A node that joined knows of these holders."""
        self._missing |= set(holders) - self._offered

    def offered(self, name: str) -> None:
        self._offered.add(name)
        self._missing.discard(name)

    def missing(self, now: float) -> set[str]:
        """The holders that may yet return with rows that no other has."""
        return self._missing if len(self._missing) > self._spare and now < self._since + RETURN_S else set()

    def is_complete(self, offering: Collection[str], now: float) -> bool:
        since = self._since
        self.wake_at = next((since + wait for wait in (GATHER_S, OFFER_S) if since + wait > now), math.inf)
        if self._name not in self._offered:
            return False
        return now >= since + OFFER_S or (not offering and (now >= since + GATHER_S or not self.missing(now)))
