"""The ledger: its rows, of tasks and of usage, which nodes hold them, and what waits for them."""

from collections.abc import Callable, Iterator
from itertools import chain, count

from edgesched._protocol.records import ETCD, Holders
from edgesched._protocol.wire import Committed, Found, Query, Question, Row
from edgesched._spec import limits
from edgesched._spec.task import Report
from edgesched_coordinator.cluster.registry import Registry
from edgesched_coordinator.effects import Announce, Emit, Publish, Send
from edgesched_coordinator.ledger.lookups import Lookups
from edgesched_coordinator.ledger.merging import Merging
from edgesched_coordinator.ledger.offers import Offers
from edgesched_coordinator.ledger.recovery import Recovery, RecoveryWait
from edgesched_coordinator.ledger.repair import Repair
from edgesched_coordinator.ledger.replication import LedgerReplication, OnSafe
from edgesched_coordinator.ledger.results import Results
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.ledger.table import Table
from edgesched_coordinator.tasks.state import TaskState, waiting_reason
from edgesched_coordinator.usage.records import USAGE_SERVICE
from edgesched_coordinator.usage.store import UsageStore

_SECOND_NODE_WAIT_S = 0.5  # before a coordinator that knows of other nodes settles for one copy


class Ledger:
    def __init__(
        self,
        name: str,
        registry: Registry,
        emit: Emit,
        now: float,
        *,
        restarted: bool,
        etcd_copies: int,
        first_number: int,
    ) -> None:
        self.table, self.usage = Table(first_number), UsageStore()
        self.recovery = Recovery(self.table)
        has_peers = any(profile.name != name for profile in registry.profiles())
        alone_from = now + _SECOND_NODE_WAIT_S if has_peers and not etcd_copies else 0.0
        self.replication = LedgerReplication(self._row, self._keys, emit, alone_from, etcd_copies)
        self.repair = Repair(self.replication, self._ask)
        self.lookups = Lookups(name, self.repair, self.table, self._ask, self._knows, self._take)
        self.results = Results(self.table, self.replication, self.repair, self.lookups, emit)
        self.merging = Merging(
            self.table, self.recovery, self.replication, self.repair, self.lookups, self.results
        )
        self.renaming = self.merging.renaming
        self.wait = RecoveryWait(ETCD if etcd_copies else name, registry.holders(), restarted, now)
        self.offers = Offers(
            self.table,
            self.usage,
            self.recovery,
            self.wait,
            self.replication,
            self.repair,
            self.lookups,
            self.merging,
            emit,
        )
        self._name, self._emit = name, emit
        self._withheld: set[Key] = set()
        self._query_numbers = count(1)
        self._recorded_holders = registry.holders()

    @property
    def wake_at(self) -> float:
        return min(self.replication.wake_at, self.lookups.wake_at, self.repair.wake_at)

    def confirm(self, task: TaskState, now: float) -> None:
        """Has a task's state announced to its service, once the ledger has it."""
        task.ledger.confirming = True
        if task.report:
            if task.key in self._withheld:
                return self.results.save(task.key)
            return self.results.announce(task, now)

        def announce(copies: int) -> None:
            task.ledger.copies = copies
            accepted = Report(task.spec.id, "accepted", reason=waiting_reason(task), copies=copies)
            # A result that a lookup has found is told at once, and may have taken this task's place.
            if not task.ledger.told and self.table.tasks.get(task.key) is task:
                self._emit(Announce(task.service.name, accepted))

        return self.once_recorded(task, announce)

    def withhold(self, key: Key) -> None:
        """The task's result is written, but not announced before `release`."""
        self._withheld.add(key)
        self.table.cache.pin([key])

    def release(self, key: Key, now: float) -> None:
        self._withheld.remove(key)
        if self.replication.needed > 1:  # a second node may have come meanwhile
            self.results.save_again([key], now)
        if task := self.table.get(key, now):
            self.confirm(task, now)
        self.table.cache.unpin([key])

    def once_recorded(self, task: TaskState, then: OnSafe) -> None:
        if task.ledger.durable:
            self.replication.write(task.key, then)
        elif self.replication.etcd_copies or (task.graph.dependents and self._is_behind()):
            # So that a deposed coordinator can start nothing; or so that outputs come no faster than the
            # disks take those that wait for their readers.
            self.replication.write(task.key, lambda copies: then(0))
        else:
            then(0)

    def expects_rows(self, now: float) -> bool:
        """Whether a task that is unknown now may yet be offered."""
        return bool(self.replication.offering or self.wait.missing(now))

    def warnings(self) -> Iterator[str]:
        for service in sorted({name for holder in self.replication.holders.values() for name in holder.full}):
            if nodes := " and ".join(self.replication.lacking_room(service)):
                yield f"{service} is refused new tasks: its unread results have used up their room on {nodes}"
        yield from self.renaming.warnings()

    def send(self, now: float, may_gather: Callable[[float], bool] = lambda now: False) -> None:
        """Call after each event."""
        cache, replication = self.table.cache, self.replication
        if cache.is_over:
            self.results.trim(now)
        if replication.to_release:
            for name in replication.release(self.repair.may_release, now):
                self.repair.forget(name)
                self.repair.review(now)
        if self.lookups.is_busy:
            self.lookups.send(now, not self._is_behind())
        replication.send(now, may_gather)

    def review(self, now: float) -> None:
        """Call at `wake_at`."""
        self.repair.review(now)
        self.lookups.review(now)

    def left(self, node: str, now: float) -> None:
        had_more = node in self.repair.sources() and self.repair.is_needed
        self.offers.forget(node)
        self.repair.left(node)
        self.lookups.forget(node)
        self.replication.left(node)
        if node == self._name:  # its ledger may have been damaged
            self.results.save_again(list(self.table.cache.results), now)
        if had_more and not self.repair.complete:
            self.wait.lost(node, now)
        self.review(now)

    def committed(self, node: str, answer: Committed, now: float) -> None:
        if answer.problem:
            self.repair.failed(node)
        self.replication.committed(node, answer, now)
        if not (self.repair.is_settled and node in self.repair.complete) or self.repair.is_running:
            self.repair.review(now)
        if answer.clashes:
            self.lookups.compare(answer.clashes, lambda problem, now: None, now)

    def found(self, node: str, found: Found, now: float) -> None:
        if self.repair.found(node, found, now):
            # Memory may be behind these, if their node could not read them when it was asked.
            ranks = (((row.service, row.id), row.rank) for row in found.rows)
            behind = [key for key, rank in ranks if (self.recovery.rank(key) or rank) < rank]
            self.lookups.compare(behind, lambda problem, now: None, now)
        else:
            self.lookups.found(node, found, now)
        self.review(now)

    def tick(self, now: float) -> None:
        self.results.tick(now)
        self.renaming.tick(now)

    def write_usage(self, window_s: float, now: float) -> None:
        for record_id in self.usage.due(window_s, now):
            self.replication.spread((USAGE_SERVICE, record_id))

    def holders_recorded(self, holders: tuple[str, ...]) -> None:
        """The records now name these holders, perhaps as another coordinator had them."""
        if holders != self._recorded_holders:
            self._recorded_holders = holders
            self.wait.expect(holders)

    def publish_holders(self, now: float) -> None:
        """Tells the next coordinator whom to wait for."""
        holders = tuple(sorted(self.replication.holders.keys() | self.wait.missing(now)))
        if holders != self._recorded_holders:
            self._recorded_holders = holders
            self._emit(Publish(Holders(holders)))

    def _take(self, results: list[tuple[Row, set[str]]], now: float) -> bool:
        return self.merging.take(results, now)

    def _is_behind(self) -> bool:
        """Whether results should wait to come into memory, as so many there are yet to be written."""
        return self.table.cache.unsaved_bytes > limits.CACHED_RESULT_BYTES and not self.replication.is_stuck()

    def _knows(self, key: Key) -> bool:
        return key in self.table.tasks or key in self.table.cache.results or key in self.recovery.offered

    def _ask(self, node: str, question: Question) -> int:
        self._emit(Send(node, Query(number := next(self._query_numbers), question)))
        return number

    def _row(self, key: Key, now: float) -> Row | None:
        return self.usage.row(key[1], now) if key[0] == USAGE_SERVICE else self.recovery.row(key, now)

    def _keys(self) -> Iterator[Key]:
        return chain(self.recovery.keys(), ((USAGE_SERVICE, record_id) for record_id in self.usage.ids()))
