"""Finds the rows whose id another task has, and takes them in under their new ids. See `clashes.py`."""

from collections.abc import Callable, Iterable, Iterator

from edgesched._protocol.wire import Row
from edgesched_coordinator.ledger.clashes import other_key, renamed, second_key
from edgesched_coordinator.ledger.lookups import Lookups
from edgesched_coordinator.ledger.recovery import Recovery
from edgesched_coordinator.ledger.replication import LedgerReplication
from edgesched_coordinator.ledger.result_cache import ResultCache
from edgesched_coordinator.ledger.results import Results
from edgesched_coordinator.ledger.rows import Key, read

_SHOWN = 8


class Renaming:
    def __init__(
        self,
        cache: ResultCache,
        recovery: Recovery,
        replication: LedgerReplication,
        lookups: Lookups,
        results: Results,
        merge: Callable[[Row, float], bool],
    ) -> None:
        self.renamed: dict[Key, Key] = {}  # the new keys of tasks whose id another had too, and the old
        self.arriving: set[Key] = set()  # the new keys of rows that wait for a lookup
        self._cache, self._recovery, self._replication = cache, recovery, replication
        self._lookups, self._results, self._merge = lookups, results, merge
        self._moved: set[tuple[Key, bytes]] = set()  # the old keys and ranks of those tasks' results
        self._contested: set[Key] = set()  # old keys whose other task has yet to end

    def clashes(self, row: Row, now: float) -> bool:
        key = (row.service, row.id)
        if self._recovery.rank(key) in (None, row.rank):
            return False
        return self._recovery.fingerprint(key, now) != read(row).fingerprint

    def present_key(self, key: Key, fingerprint: bytes, now: float) -> Key:
        """Of the task that was accepted under this key, as far as memory tells. Any begins with b""."""
        if not fingerprint or (self._recovery.fingerprint(key, now) or b"").startswith(fingerprint):
            return key
        new = other_key(key, fingerprint)
        return new if self._lookups.knows(key) or self._lookups.knows(new) else key

    def second_keys(self, keys: Iterable[Key]) -> list[Key]:
        """Under which the unfinished among these tasks may have ended."""
        return [second_key(key, known) for key in keys if (known := self._recovery.unfinished(key))]

    def unfinished_as(self, result: Row) -> str | None:
        """The id, other than the result's, under which its task is still unfinished."""
        fingerprint = read(result).fingerprint
        known = self._recovery.unfinished(key := second_key((result.service, result.id), fingerprint))
        return key[1] if known and fingerprint.startswith(known) else None

    def was_moved(self, row: Row, now: float) -> bool:
        return ((row.service, row.id), row.rank) in self._moved and self.clashes(row, now)

    def rename(self, key: Key, fingerprint: bytes) -> Key:
        """The key for a task whose id another task has."""
        self.renamed[new := other_key(key, fingerprint)] = key
        return new

    def move(self, row: Row, now: float) -> None:
        new = self.rename(old := (row.service, row.id), fingerprint := read(row).fingerprint)
        if row.number:
            self._moved.add((old, row.rank))
            if not ((known := self._cache.results.get(old)) and known.copies):
                self._contested.add(old)

        def merge(problem: str | None, now: float) -> None:
            self.arriving.discard(new)
            if self._merge(renamed(row, new[1]), now):
                self._replication.write(new, lambda copies: None)  # ahead of whatever replaces the old row
            self._results.follow(old, fingerprint, now)

        self.arriving.add(new)
        self._lookups.find([new], merge, now)

    def tick(self, now: float) -> None:
        for key in sorted(self._contested):
            result = self._cache.results.get(key)
            if result.copies if result else not self._lookups.knows(key):
                self._contested.remove(key)
                self._lookups.compare([key], lambda problem, now: None, now)

    def warnings(self) -> Iterator[str]:
        for (_, new_id), (service, old_id) in list(self.renamed.items())[-_SHOWN:]:
            yield f"two tasks of {service} were given the id {old_id} across a split; one is now {new_id}"
        if (more := len(self.renamed) - _SHOWN) > 0:
            yield f"{more:,} more tasks were renamed so; `edgesched tasks` lists them"
