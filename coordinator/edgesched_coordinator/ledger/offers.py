"""Takes in, page by page, the unfinished rows that a node offers as it joins."""

from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from edgesched._protocol.wire import ANY_SERVICE, Latest, More, Offer
from edgesched._spec import limits
from edgesched_coordinator.effects import Emit, Send
from edgesched_coordinator.ledger.lookups import Lookups
from edgesched_coordinator.ledger.merging import Merging
from edgesched_coordinator.ledger.recovery import Recovery, RecoveryWait
from edgesched_coordinator.ledger.repair import Repair
from edgesched_coordinator.ledger.replication import LedgerReplication
from edgesched_coordinator.ledger.table import Table
from edgesched_coordinator.usage.records import USAGE_SERVICE
from edgesched_coordinator.usage.store import UsageStore


@dataclass
class Offers:
    _table: Table
    _usage: UsageStore
    _recovery: Recovery
    _wait: RecoveryWait
    _replication: LedgerReplication
    _repair: Repair
    _lookups: Lookups
    _merging: Merging
    _emit: Emit
    _offers: dict[str, Offer] = field(default_factory=dict)  # each node's page that waits for a lookup

    def offered(self, node: str, offer: Offer, now: float) -> None:
        """A page is taken in only once it is known which of its tasks have ended."""
        self._repair.offered(node, has_results=offer.has_results)
        if offer.has_results:
            self._replication.has_results(node)
        self._offers[node] = offer
        keys = [(row.service, row.id) for row in offer.rows if row.service != USAGE_SERVICE]
        asked = [
            key for key in keys if not (key in self._recovery.offered or self._table.unfinished_task(key))
        ]
        self._lookups.compare(keys, partial(self._merge_offer, node, offer), now, only=asked)

    def forget(self, node: str) -> None:
        self._offers.pop(node, None)

    def _merge_offer(self, node: str, offer: Offer, problem: str | None, now: float) -> None:
        if self._offers.get(node) is not offer:
            return None
        for row in offer.rows:
            key = (row.service, row.id)
            if row.service == USAGE_SERVICE:
                news, rank = self._usage.merge(row, now, offered=True), self._usage.rank(row.id)
            else:
                news, rank = self._merging.merge(row, now), self._recovery.rank(key)
            # A result that is offered was stored in format 1, and must be stored anew.
            is_current = rank == row.rank and key not in self._table.cache.results
            self._replication.offered(node, key, news=news, current=is_current)
        if not offer.last:
            return self._emit(Send(node, More()))
        # The node is not written to before its renamed tasks are taken in: they would be overwritten.
        keys = [key for key in self._merging.renaming.renamed if key in self._table.cache.pins]
        if offer.has_results:
            # Even a task that is not durable has a stored result, if a durable one has named it.
            unfinished = (key for key, task in self._table.tasks.items() if not task.report)
            keys = list(dict.fromkeys(chain(self._recovery.keys(), self._table.cache.pins, unfinished)))
        keys += self._merging.renaming.second_keys(keys if offer.has_results else self._recovery.offered)
        self._lookups.compare(keys, partial(self._end_offer, node, offer), now)
        return None

    def _end_offer(self, node: str, offer: Offer, problem: str | None, now: float) -> None:
        """Whatever is in memory has been compared with the node's results."""
        if self._offers.get(node) is offer:
            del self._offers[node]
            self._replication.offering.discard(node)
            self._wait.offered(node)
            self._repair.review(now)
            if offer.has_results:
                failures = Latest(ANY_SERVICE, limits.CACHED_FAILURES, True)
                self._lookups.latest(failures, lambda problem, now: None, now)
