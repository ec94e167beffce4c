"""The ledger: its rows, of tasks and of usage, which nodes hold them, and what waits for them."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, count

from edgesched._protocol.records import ETCD, Holders
from edgesched._protocol.wire import (
    ANY_SERVICE,
    Committed,
    Found,
    Latest,
    More,
    Offer,
    Query,
    Question,
    Row,
)
from edgesched._spec import limits
from edgesched._spec.task import Report
from edgesched_coordinator.cluster.registry import Registry
from edgesched_coordinator.effects import Announce, Emit, Publish, Send
from edgesched_coordinator.ledger.clashes import other_key, renamed
from edgesched_coordinator.ledger.lookups import Lookups
from edgesched_coordinator.ledger.recovery import Recovery, RecoveryWait
from edgesched_coordinator.ledger.repair import Repair
from edgesched_coordinator.ledger.replication import OnSafe, Replication
from edgesched_coordinator.ledger.results import Results
from edgesched_coordinator.ledger.rows import Key, is_final, read
from edgesched_coordinator.ledger.table import Table
from edgesched_coordinator.tasks.state import TaskState, waiting_reason
from edgesched_coordinator.usage.records import USAGE_SERVICE
from edgesched_coordinator.usage.store import UsageStore

_RENAMED_SHOWN = 8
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
        self.replication = Replication(self._row, self._keys, emit, alone_from, etcd_copies)
        self.repair = Repair(self.replication, self._ask)
        self.lookups = Lookups(name, self.repair, self.table.cache, self._ask, self._knows, self._take)
        self.results = Results(self.table, self.replication, self.repair, self.lookups, emit)
        # Takes in another coordinator's row, and says whether it was news. `Adoption` puts its own here.
        self.merge_task: Callable[[Row, float, int], bool] = self.recovery.merge
        # Is given each row that has lost to a result. `Adoption` sets it too.
        self.on_rival: Callable[[Row, float], None] = lambda row, now: None
        self.renamed: dict[Key, Key] = {}  # the new keys of tasks whose id another had too, and the old
        self._moved: set[tuple[Key, bytes]] = set()  # the old keys and ranks of those tasks' results
        self._contested: set[Key] = set()  # old keys whose other task has yet to end
        self._emit = emit
        self._query_numbers = count(1)
        self._offers: dict[str, Offer] = {}  # each node's page that waits for a lookup
        self._recorded_holders = registry.holders()
        self.wait = RecoveryWait(ETCD if etcd_copies else name, registry.holders(), restarted, now)

    @property
    def wake_at(self) -> float:
        return min(self.replication.wake_at, self.lookups.wake_at, self.repair.wake_at)

    def confirm(self, task: TaskState, now: float) -> None:
        """Has a task's state announced to its service, once the ledger has it."""
        task.ledger.confirming = True
        if task.report:
            return self.results.announce(task, now)

        def announce(copies: int) -> None:
            task.ledger.copies = copies
            accepted = Report(task.spec.id, "accepted", reason=waiting_reason(task), copies=copies)
            # A result that a lookup has found is told at once, and may have taken this task's place.
            if not (task.ledger.told or self.table.tasks.get(task.key, task).ledger.told):
                self._emit(Announce(task.service.name, accepted))

        return self.once_recorded(task, announce)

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

    def replace_result(self, row: Row, now: float) -> None:
        """By a whole one that outranks it."""
        self._merge(row, set(), now)

    def rename(self, key: Key, fingerprint: bytes) -> Key:
        """The key for a task whose id another task has."""
        self.renamed[new := other_key(key, fingerprint)] = key
        return new

    def warnings(self) -> Iterator[str]:
        for service in sorted({name for holder in self.replication.holders.values() for name in holder.full}):
            if nodes := " and ".join(self.replication.lacking_room(service)):
                yield f"{service} is refused new tasks: its unread results have used up their room on {nodes}"
        for (_, new_id), (service, old_id) in list(self.renamed.items())[-_RENAMED_SHOWN:]:
            yield f"two tasks of {service} were given the id {old_id} across a split; one is now {new_id}"
        if (more := len(self.renamed) - _RENAMED_SHOWN) > 0:
            yield f"{more:,} more tasks were renamed so; `edgesched tasks` lists them"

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
        self._offers.pop(node, None)
        self.repair.left(node)
        self.lookups.forget(node)
        self.replication.left(node)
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

    def offered(self, node: str, offer: Offer, now: float) -> None:
        """A page is taken in only once it is known which of its tasks have ended."""
        self.repair.offered(node, has_results=offer.has_results)
        if offer.has_results:
            self.replication.has_results(node)
        self._offers[node] = offer
        keys = [(row.service, row.id) for row in offer.rows if row.service != USAGE_SERVICE]
        asked = [key for key in keys if not (key in self.recovery.offered or self.table.unfinished_task(key))]
        self.lookups.compare(keys, partial(self._merge_offer, node, offer), now, only=asked)

    def tick(self, now: float) -> None:
        self.results.tick(now)
        for key in sorted(self._contested):
            result = self.table.cache.results.get(key)
            if result.copies if result else not self._knows(key):
                self._contested.remove(key)
                self.lookups.compare([key], lambda problem, now: None, now)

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

    def _merge_offer(self, node: str, offer: Offer, problem: str | None, now: float) -> None:
        if self._offers.get(node) is not offer:
            return None
        for row in offer.rows:
            key = (row.service, row.id)
            if row.service == USAGE_SERVICE:
                news, rank = self.usage.merge(row, now, offered=True), self.usage.rank(row.id)
            else:
                news, rank = self._merge(row, set(), now), self.recovery.rank(key)
            # A result that is offered was stored in format 1, and must be stored anew.
            is_current = rank == row.rank and key not in self.table.cache.results
            self.replication.offered(node, key, news=news, current=is_current)
        if not offer.last:
            return self._emit(Send(node, More()))
        # The node is not written to before its renamed tasks are taken in: they would be overwritten.
        keys = [key for key in self.renamed if key in self.table.cache.pins]
        if offer.has_results:
            keys = list(dict.fromkeys(chain(self.recovery.keys(), self.table.cache.pins)))
        self.lookups.compare(keys, partial(self._end_offer, node, offer), now)
        return None

    def _end_offer(self, node: str, offer: Offer, problem: str | None, now: float) -> None:
        """Whatever is in memory has been compared with the node's results."""
        if self._offers.get(node) is offer:
            del self._offers[node]
            self.replication.offering.discard(node)
            self.wait.offered(node)
            self.repair.review(now)
            if offer.has_results:
                failures = Latest(ANY_SERVICE, limits.CACHED_FAILURES, True)
                self.lookups.latest(failures, lambda problem, now: None, now)

    def _take(self, results: list[tuple[Row, set[str]]], now: float) -> bool:
        """See `lookups.Take`."""
        if self.replication.etcd_copies:
            results = [(row, nodes & {ETCD}) for row, nodes in results]
        results = [(row, nodes) for row, nodes in results if row.age_s <= limits.RETENTION_S]
        # The greatest first. Of equals, one that still has its payload, and will have it longest.
        results.sort(key=lambda one: (one[0].rank, one[0].payload != (), -one[0].age_s), reverse=True)
        if results:
            self._make_way(results[0][0], now)
        seen = set()
        for row, _ in results:
            key = (row.service, row.id)
            if row.rank in seen or ((key, row.rank) in self._moved and self._clashes(row, now)):
                continue
            seen.add(row.rank)
            nodes = set().union(*(others for same, others in results if same.rank == row.rank))
            known = self.table.cache.results.get(key)
            is_settled = known and (
                known.row.rank > row.rank or (known.is_unsaved and known.row.rank == row.rank)
            )
            is_short = len(nodes) < self.replication.needed and not is_settled
            if row.payload is None and (is_short or self._clashes(row, now)):
                return False
            if not self._merge(row, nodes, now) and not is_settled:
                self.results.seen(row, nodes, is_short=is_short)
        return True

    def _make_way(self, greatest: Row, now: float) -> None:
        """Of two tasks with one id that have both ended, the greater keeps it, whichever was met first."""
        known = self.table.cache.results.get(key := (greatest.service, greatest.id))
        if known and known.copies and known.row.rank < greatest.rank and self._clashes(greatest, now):
            self.results.give_up(key)
            self.table.forget_ended(key)
            self.table.cache.drop(key)

    def _merge(self, row: Row, held_by: set[str], now: float) -> bool:
        """Returns whether the row was news. A result that too few disks have is written."""
        key = (row.service, row.id)
        if self._clashes(row, now):
            self._move(row, now)
            return False
        is_safe, was_known = len(held_by) >= self.replication.needed, self._knows(key)
        result = self.table.cache.results.get(key)
        ours = result.row if result else self.recovery.row(key, now) if is_final(row) else None
        if is_news := self.merge_task(row, now, is_safe * (self.replication.etcd_copies or len(held_by))):
            if result and result.durable:
                self.results.give_up(key)
                self.repair.review(now)
            if was_known:
                self.replication.changed(key)
            self.results.save(key, held_by)
        if ours and ours.rank != row.rank:
            self.on_rival(ours if is_news else row, now)
        return is_news

    def _clashes(self, row: Row, now: float) -> bool:
        key = (row.service, row.id)
        if self.recovery.rank(key) in (None, row.rank):
            return False
        return self.recovery.fingerprint(key, now) != read(row).fingerprint

    def _move(self, row: Row, now: float) -> None:
        new = self.rename(old := (row.service, row.id), read(row).fingerprint)
        if row.number:
            self._moved.add((old, row.rank))
            if not ((known := self.table.cache.results.get(old)) and known.copies):
                self._contested.add(old)

        def merge(problem: str | None, now: float) -> None:
            if self._merge(renamed(row), set(), now):
                self.replication.write(new, lambda copies: None)  # ahead of whatever replaces the old row

        self.lookups.find([new], merge, now)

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
