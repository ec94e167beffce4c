"""A result from its task's end on: it is written, announced, read, and kept for the tasks that name it."""

import math
from collections.abc import Callable, Collection, Iterable
from functools import partial

from msgspec.structs import replace

from edgesched._errors import Failure
from edgesched._protocol.wire import Row
from edgesched._spec import limits
from edgesched._spec.task import Report
from edgesched._text import quoted
from edgesched_coordinator.effects import Announce, Emit
from edgesched_coordinator.ledger import payloads
from edgesched_coordinator.ledger.clashes import other_key
from edgesched_coordinator.ledger.lookups import Lookups
from edgesched_coordinator.ledger.repair import Repair
from edgesched_coordinator.ledger.replication import LedgerReplication, OnSafe
from edgesched_coordinator.ledger.result_cache import Result
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.ledger.table import Table
from edgesched_coordinator.tasks.state import TaskState

_REVIEW_S = 3600.0  # of the results that waiting tasks name

_Then = Callable[[Report | Failure, float], None]


class Results:
    def __init__(
        self, table: Table, replication: LedgerReplication, repair: Repair, lookups: Lookups, emit: Emit
    ) -> None:
        self._table, self._cache = table, table.cache
        self._replication, self._repair, self._lookups = replication, repair, lookups
        self._emit = emit
        self._readers: dict[Key, set[TaskState]] = {}  # the unfinished tasks that need each one's payload
        self.named: dict[TaskState, dict[Key, bytes]] = {}  # the same, the other way, with fingerprints
        self._review_at = math.inf

    def save(self, key: Key, held_by: Collection[str] = (), then: OnSafe | None = None) -> None:
        """Writes the task's result, if it has one that is not safe yet."""
        if (result := self._cache.results.get(key)) and result.is_unsaved:
            self._replication.write(key, partial(self._saved, key, result, then), held_by)

    def save_again(self, keys: Iterable[Key], now: float) -> None:
        """Those of the results that have only one copy, and are whole here."""
        for key in () if self._replication.etcd_copies else keys:
            result = self._cache.results.get(key)
            if result and result.copies == 1 and result.row.payload is not None:
                self._cache.keep(result.row_at(now), now)
                self.save(key)

    def announce(self, task: TaskState, now: float) -> None:
        """Tells its service, with all the outputs, once the result is safe."""
        result = self._cache.results[key := task.key]
        if result.row.payload is None:
            return self._lookups.load(key, partial(self._announce_loaded, key), now)
        assert task.report is not None
        whole, rank = _whole(task.report, result.row), result.row.rank

        def tell(copies: int) -> None:
            # A durable result stays in memory while it is being written, unless another supersedes it.
            if (latest := self._table.rank(key)) == rank or not (latest or result.durable):
                task.ledger.copies, task.ledger.told = copies, True
                self._tell(key, whole)

        if result.is_unsaved:
            return self.save(key, then=tell)
        if self._replication.etcd_copies and not result.durable:  # a deposed coordinator announces nothing
            return self._replication.write(key, lambda copies: tell(0))
        return tell(result.copies)

    def load_named(
        self, task: TaskState, then: Callable[[dict[str, Report] | Failure, float], None], now: float
    ) -> None:
        """Calls back, perhaps at once, with the whole reports that were kept for the task, by id."""
        named, reports = self.named[task].copy(), {}
        failures: list[Failure] = []

        def loaded(key: Key, whole: Report | Failure, now: float) -> None:
            if isinstance(whole, Report):
                reports[key[1]] = whole
            else:
                failures.append(whole)
            if len(reports) + len(failures) == len(named):
                then(failures[0] if failures else reports, now)

        for key in sorted(named):
            self._lookups.load(key, partial(self._loaded, key, key, named[key], partial(loaded, key)), now)

    def seen(self, row: Row, held_by: Collection[str], *, is_short: bool) -> None:
        """A lookup has found a result that memory may have already, perhaps without its payload.

        If too few disks have it, as when a second node has come, it is whole, and is written again.
        """
        result = self._cache.results.get(key := (row.service, row.id))
        if result and result.row.rank == row.rank and (is_short or result.row.payload is None):
            self._cache.keep(row, result.ended_at + row.age_s, copies=0 if is_short else result.copies)
            self.save(key, held_by)

    def mark_read(self, keys: Iterable[Key]) -> None:
        """Their service has them, so their payloads may make room for others."""
        for key in keys:
            if key not in self._readers and not self._table.unfinished_task(key):
                if result := self._cache.results.get(key):
                    result.row = replace(result.row, is_read=True)
                self._replication.mark_read(key)

    def keep_for(self, task: TaskState, earlier: TaskState, now: float) -> None:
        """Sees to it that the earlier one's payload lasts until the task has ended."""
        self.named.setdefault(task, {})[earlier.key] = earlier.ledger.fingerprint
        self._add_reader(earlier.key, task, now)

    def follow(self, old: Key, fingerprint: bytes, now: float) -> None:
        """A task has been renamed. Its payload is kept under the new key too."""
        for task in [one for one in self._readers.get(old, ()) if self.named[one].get(old) == fingerprint]:
            self._add_reader(other_key(old, fingerprint), task, now)

    def let_go(self, task: TaskState) -> None:
        for named in self.named.pop(task).items() if task in self.named else ():
            for key in {named[0], other_key(*named)} & self._readers.keys():
                self._readers[key].discard(task)
                if not self._readers[key]:
                    del self._readers[key]

    def tick(self, now: float) -> None:
        for key in self._cache.expired(now):
            self._cache.drop(key)
            self._table.forget_ended(key)
        if now >= self._review_at:
            self._review_at = now + _REVIEW_S if self._readers else math.inf
            for key in list(self._readers):
                self._lookups.find([key], partial(self._renew_if_needed, key), now)

    def trim(self, now: float) -> None:
        repair, version, was_needed = self._repair, self._repair.version, self._repair.is_needed

        def evict(key: Key, result: Result) -> None:
            if not result.durable and key in self._readers:
                return self._renew(key, None, now)
            self._table.forget_ended(key)
            if result.durable:
                self.give_up(key)
            return None

        self._cache.trim(evict)
        if (version, was_needed) != (repair.version, repair.is_needed):
            repair.review(now)

    def give_up(self, key: Key) -> None:
        """A durable result leaves memory, or is replaced there. Holders that lack it must copy it."""
        self._repair.is_needed = True
        for name in self._replication.give_up(key):
            self._repair.missed(name)

    def _add_reader(self, key: Key, task: TaskState, now: float) -> None:
        self._readers.setdefault(key, set()).add(task)
        self._review_at = min(self._review_at, now + _REVIEW_S)
        self._renew_if_needed(key, None, now)

    def _loaded(
        self, key: Key, at: Key, fingerprint: bytes, then: _Then, problem: str | None, now: float
    ) -> None:
        """Gives the whole report of the task that had this key, even if another has taken that since.

        Closures that call each other would be a cycle, and keep `then`'s outputs until it was collected.
        """
        task, result = self._table.get(at, now), self._cache.results.get(at)
        is_own = task is not None and task.ledger.fingerprint == fingerprint
        if task and not is_own and at == key:  # comparing renames it, if that is yet to be done
            self._lookups.compare([key], partial(self._load_renamed, key, fingerprint, then), now)
        elif task and is_own and task.report and result and result.row.payload is not None:
            then(_whole(task.report, result.row), now)
        else:
            then(_out_of_reach(at, problem), now)

    def _load_renamed(
        self, key: Key, fingerprint: bytes, then: _Then, problem: str | None, now: float
    ) -> None:
        loaded = partial(self._loaded, key, new := other_key(key, fingerprint), fingerprint, then)
        self._lookups.find([new], lambda _, now: self._lookups.load(new, loaded, now), now)

    def _saved(self, key: Key, result: Result, then: OnSafe | None, copies: int) -> None:
        if self._cache.results.get(key) is result:
            self._cache.saved(key, result, copies)
        if then:
            then(copies)

    def _announce_loaded(self, key: Key, problem: str | None, now: float) -> None:
        task, result = self._table.get(key, now), self._cache.results.get(key)
        if task and result and result.row.payload is not None:
            return self.announce(task, now)
        if task:
            task.ledger.confirming = False  # so that the next to ask has it tried again
        return self._tell(key, _out_of_reach(key, problem))

    def _tell(self, key: Key, whole: Report | Failure) -> None:
        report = whole if isinstance(whole, Report) else Report(key[1], "rejected", error=whole)
        self._emit(Announce(key[0], report))

    def _renew_if_needed(self, key: Key, problem: str | None, now: float) -> None:
        if (result := self._cache.results.get(key)) and self._may_go_early(key, result, now):
            self._lookups.load(key, partial(self._renew, key), now)

    def _may_go_early(self, key: Key, result: Result, now: float) -> bool:
        if result.row.is_read or now - result.ended_at > limits.RETENTION_S / 2:
            return True
        return not result.durable and any(task.ledger.durable for task in self._readers.get(key, ()))

    def _renew(self, key: Key, problem: str | None, now: float) -> None:
        """Stores it again, as a result that is new and unread."""
        if (result := self._cache.results.get(key)) and result.row.payload and not result.is_unsaved:
            self._cache.keep(replace(result.row, age_s=0.0, number=0, is_read=False), now)
            self.save(key)


def _whole(report: Report, row: Row) -> Report | Failure:
    if row.payload:
        return payloads.join(report, row.payload)
    if not payloads.has_payload(report):
        return report
    gone = "succeeded and its result was read, so its outputs have made room for newer ones"
    return Failure("expired", f"the task {quoted(row.id)} {gone}")


def _out_of_reach(key: Key, problem: str | None) -> Failure:
    why = problem or "no node that is up has it"
    return Failure("overloaded", f"the result of {quoted(key[1])} cannot be read now: {why}")
