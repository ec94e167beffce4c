"""Takes in the rows that come from the disks: those that nodes offer, and the results that lookups find."""

from collections.abc import Callable, Collection

from edgesched._protocol.records import ETCD
from edgesched._protocol.wire import Row
from edgesched._spec import limits
from edgesched_coordinator.ledger.clashes import renamed
from edgesched_coordinator.ledger.lookups import Lookups
from edgesched_coordinator.ledger.recovery import Recovery
from edgesched_coordinator.ledger.renaming import Renaming
from edgesched_coordinator.ledger.repair import Repair
from edgesched_coordinator.ledger.replication import LedgerReplication
from edgesched_coordinator.ledger.results import Results
from edgesched_coordinator.ledger.rows import is_final
from edgesched_coordinator.ledger.table import Table


class Merging:
    def __init__(
        self,
        table: Table,
        recovery: Recovery,
        replication: LedgerReplication,
        repair: Repair,
        lookups: Lookups,
        results: Results,
    ) -> None:
        self.renaming = Renaming(table.cache, recovery, replication, lookups, results, self.merge)
        # Takes in another coordinator's row, and says whether it was news. `Adoption` puts its own here.
        self.merge_task: Callable[[Row, float, int], bool] = recovery.merge
        # Is given each row that has lost to a result. `Adoption` sets it too.
        self.on_rival: Callable[[Row, float], None] = lambda row, now: None
        self._table, self._recovery, self._replication = table, recovery, replication
        self._repair, self._lookups, self._results = repair, lookups, results

    def take(self, results: list[tuple[Row, set[str]]], now: float) -> bool:
        """See `lookups.Take`."""
        if self._replication.etcd_copies:
            results = [(row, nodes & {ETCD}) for row, nodes in results]
        results = [(row, nodes) for row, nodes in results if row.age_s <= limits.RETENTION_S]
        # The greatest first. Of equals, one that still has its payload, and will have it longest.
        results.sort(key=lambda one: (one[0].rank, one[0].payload != (), -one[0].age_s), reverse=True)
        if results and self._takes_the_id(results[0][0], now):
            if any(row.payload is None for row, _ in results):  # or the id would be free meanwhile
                return False
            self._make_way(results[0][0])
        seen = set()
        for row, _ in results:
            key = (row.service, row.id)
            if second_id := self.renaming.unfinished_as(row):
                if row.payload is None:
                    return False
                self.merge(renamed(row, second_id), now)
            if row.rank in seen or self.renaming.was_moved(row, now):
                continue
            seen.add(row.rank)
            nodes = set().union(*(others for same, others in results if same.rank == row.rank))
            known = self._table.cache.results.get(key)
            is_settled = known and (
                known.row.rank > row.rank or (known.is_unsaved and known.row.rank == row.rank)
            )
            is_short = len(nodes) < self._replication.needed and not is_settled
            if row.payload is None and (is_short or self.renaming.clashes(row, now)):
                return False
            if not self.merge(row, now, nodes) and not is_settled:
                self._results.seen(row, nodes, is_short=is_short)
        return True

    def replace_result(self, row: Row, now: float) -> None:
        """By a whole one that outranks it."""
        self.merge(row, now)

    def _takes_the_id(self, greatest: Row, now: float) -> bool:
        """Of two tasks with one id that have both ended, the greater keeps it, whichever was met first."""
        known = self._table.cache.results.get((greatest.service, greatest.id))
        is_lesser = known is not None and known.copies > 0 and known.row.rank < greatest.rank
        return is_lesser and self.renaming.clashes(greatest, now)

    def _make_way(self, greatest: Row) -> None:
        self._results.give_up(key := (greatest.service, greatest.id))
        self._table.forget_ended(key)
        self._table.cache.drop(key)

    def merge(self, row: Row, now: float, held_by: Collection[str] = ()) -> bool:
        """Returns whether the row was news. A result that too few disks have is written."""
        key = (row.service, row.id)
        if self.renaming.clashes(row, now):
            self.renaming.move(row, now)
            return False
        is_safe, was_known = len(held_by) >= self._replication.needed, self._lookups.knows(key)
        result = self._table.cache.results.get(key)
        ours = result.row if result else self._recovery.row(key, now) if is_final(row) else None
        if is_news := self.merge_task(row, now, is_safe * (self._replication.etcd_copies or len(held_by))):
            if result and result.durable:
                self._results.give_up(key)
                self._repair.review(now)
            if was_known:
                self._replication.changed(key)
            self._results.save(key, held_by)
        if ours and ours.rank != row.rank:
            self.on_rival(ours if is_news else row, now)
        return is_news
