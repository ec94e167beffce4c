"""The ledger as a whole: its rows, of tasks and of usage, and which nodes hold them."""

from collections.abc import Callable, Iterator
from itertools import chain

from edgesched._protocol.records import ETCD, Holders
from edgesched._protocol.wire import More, Offer, Row
from edgesched_coordinator.cluster.registry import Registry
from edgesched_coordinator.effects import Effect, Publish, Send
from edgesched_coordinator.ledger.recovery import Recovery, RecoveryWait
from edgesched_coordinator.ledger.replication import EtcdReplication, Replication
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.ledger.table import Table
from edgesched_coordinator.usage.records import USAGE_SERVICE
from edgesched_coordinator.usage.store import UsageStore

_SECOND_NODE_WAIT_S = 0.5  # before a coordinator that knows of other nodes settles for one copy


class Ledger:
    def __init__(
        self,
        name: str,
        registry: Registry,
        table: Table,
        usage: UsageStore,
        emit: Callable[[Effect], None],
        now: float,
        restarted: bool,
        etcd_copies: int,
    ) -> None:
        self.recovery = Recovery(table)
        self.replication: Replication
        if etcd_copies:
            self.replication = EtcdReplication(self._row, self._keys, emit, etcd_copies)
        else:
            has_peers = any(profile.name != name for profile in registry.profiles())
            alone_from = now + _SECOND_NODE_WAIT_S if has_peers else 0.0
            self.replication = Replication(self._row, self._keys, emit, alone_from)
        self._usage = usage
        self._emit = emit
        self._recorded_holders = registry.holders()
        self._wait = RecoveryWait(ETCD if etcd_copies else name, registry.holders(), restarted, now)

    @property
    def opens_by(self) -> float:
        """When `has_heard_enough` may next come true by the clock alone."""
        return self._wait.wake_at

    def has_heard_enough(self, now: float) -> bool:
        return self._wait.is_complete(self.replication.offering, now)

    def expects_rows(self, now: float) -> bool:
        """Whether a task that is unknown now may yet be offered."""
        return bool(self.replication.offering or self._wait.missing(now))

    def merge(self, node: str, offer: Offer, merge_task: Callable[[Row, float], bool], now: float) -> None:
        """Takes in the rows that a node holds. `merge_task` returns whether a task's row was news."""
        for row in offer.rows:
            key = (row.service, row.id)
            if row.service == USAGE_SERVICE:
                news, rank = self._usage.merge(row, now, offered=True), self._usage.rank(row.id)
            else:
                news, rank = merge_task(row, now), self.recovery.rank(key)
            self.replication.offered(node, key, news=news, current=rank == row.rank)
        if offer.last:
            self.replication.offering.discard(node)
            self._wait.offered(node)
        else:
            self._emit(Send(node, More()))

    def write_usage(self, window_s: float, now: float) -> None:
        for record_id in self._usage.due(window_s, now):
            self.replication.spread((USAGE_SERVICE, record_id))

    def holders_recorded(self, holders: tuple[str, ...]) -> None:
        """The records now name these holders, perhaps as another coordinator had them."""
        if holders != self._recorded_holders:
            self._recorded_holders = holders
            self._wait.expect(holders)

    def publish_holders(self, now: float) -> None:
        """Tells the next coordinator whom to wait for."""
        holders = tuple(sorted(self.replication.holders.keys() | self._wait.missing(now)))
        if holders != self._recorded_holders:
            self._recorded_holders = holders
            self._emit(Publish(Holders(holders)))

    def _row(self, key: Key, now: float) -> Row | None:
        return self._usage.row(key[1], now) if key[0] == USAGE_SERVICE else self.recovery.row(key, now)

    def _keys(self) -> Iterator[Key]:
        return chain(self.recovery.keys(), ((USAGE_SERVICE, record_id) for record_id in self._usage.ids()))
