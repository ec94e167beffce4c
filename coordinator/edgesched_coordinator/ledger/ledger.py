"""The ledger: its rows, of tasks and of usage, which nodes hold them, and what waits for them."""

from collections.abc import Callable, Iterator
from itertools import chain

from edgesched._protocol.records import ETCD, Holders
from edgesched._protocol.wire import More, Offer, Row
from edgesched._spec.task import Report
from edgesched_coordinator.cluster.registry import Registry
from edgesched_coordinator.effects import Announce, Emit, Publish, Send
from edgesched_coordinator.ledger.recovery import Recovery, RecoveryWait
from edgesched_coordinator.ledger.replication import OnSafe, Replication
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.ledger.table import Table
from edgesched_coordinator.tasks.state import TaskState, waiting_reason
from edgesched_coordinator.usage.records import USAGE_SERVICE
from edgesched_coordinator.usage.store import UsageStore

_SECOND_NODE_WAIT_S = 0.5  # before a coordinator that knows of other nodes settles for one copy


class Ledger:
    def __init__(
        self, name: str, registry: Registry, emit: Emit, now: float, *, restarted: bool, etcd_copies: int
    ) -> None:
        self.table, self.usage = Table(), UsageStore()
        self.recovery = Recovery(self.table)
        has_peers = any(profile.name != name for profile in registry.profiles())
        alone_from = now + _SECOND_NODE_WAIT_S if has_peers and not etcd_copies else 0.0
        self.replication = Replication(self._row, self._keys, emit, alone_from, etcd_copies)
        self._emit = emit
        self._recorded_holders = registry.holders()
        self.wait = RecoveryWait(ETCD if etcd_copies else name, registry.holders(), restarted, now)

    def confirm(self, task: TaskState, *, unchanged: bool = False) -> None:
        """Has a task's state announced to its service, once the ledger has it."""
        report = task.report
        is_written = task.ledger.durable or self.replication.etcd_copies
        rank = self.table.rank(task.key) if report and is_written else None

        def announce(copies: int) -> None:
            if report and is_written and self.table.rank(task.key) not in (rank, None):
                return  # superseded while it was being written
            task.ledger.copies, task.ledger.told = copies, task.ledger.told or report is not None
            told = report or Report(task.spec.id, "accepted", reason=waiting_reason(task), copies=copies)
            self._emit(Announce(task.service.name, told))

        task.ledger.confirming = True
        self.once_recorded(task, announce, unchanged=unchanged)

    def once_recorded(self, task: TaskState, then: OnSafe, *, unchanged: bool = False) -> None:
        if task.ledger.durable:
            self.replication.write(task.key, then, unchanged=unchanged)
        elif self.replication.etcd_copies:  # so that a deposed coordinator can start and announce nothing
            self.replication.write(task.key, lambda copies: then(0), unchanged=unchanged)
        else:
            then(0)

    def expects_rows(self, now: float) -> bool:
        """Whether a task that is unknown now may yet be offered."""
        return bool(self.replication.offering or self.wait.missing(now))

    def merge(self, node: str, offer: Offer, merge_task: Callable[[Row, float], bool], now: float) -> None:
        """Takes in the rows that a node holds. `merge_task` returns whether a task's row was news."""
        for row in offer.rows:
            key = (row.service, row.id)
            if row.service == USAGE_SERVICE:
                news, rank = self.usage.merge(row, now, offered=True), self.usage.rank(row.id)
            else:
                news, rank = merge_task(row, now), self.recovery.rank(key)
            self.replication.offered(node, key, news=news, current=rank == row.rank)
        if offer.last:
            self.replication.offering.discard(node)
            self.wait.offered(node)
        else:
            self._emit(Send(node, More()))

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

    def _row(self, key: Key, now: float) -> Row | None:
        return self.usage.row(key[1], now) if key[0] == USAGE_SERVICE else self.recovery.row(key, now)

    def _keys(self) -> Iterator[Key]:
        return chain(self.recovery.keys(), ((USAGE_SERVICE, record_id) for record_id in self.usage.ids()))
