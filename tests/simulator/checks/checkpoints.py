"""Holds the mesh to what it promises of a checkpoint once a task's row has recorded it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from edgesched._protocol.commands import Checkpoint, RankCheckpoint
from edgesched._protocol.wire import Assign, Row
from edgesched_coordinator.ledger.rows import Key, read
from tests.simulator.node.disk import Disk, identity
from tests.simulator.timeline import Violation

if TYPE_CHECKING:
    from tests.simulator.checks.checker import Checker

_Order = tuple[int, int]
_FAILED = 1  # as `Order.state`


class CheckpointChecks:
    def __init__(self, checker: Checker) -> None:
        self._checker, self._troubled_since = checker, checker.troubled_since
        self._copies: dict[tuple[Key, int], dict[_Order, int]] = {}  # by task and rank: as it was recorded
        self._recorded: dict[tuple[Key, int], dict[_Order, dict[str, float]]] = {}  # on which disks, and when
        self._saved_at: dict[tuple[Key, int, _Order], float] = {}
        self._unwanted: set[Key] = set()  # they have succeeded, or were cancelled
        self._ended: set[Key] = set()
        self._dropped: set[str] = set()  # digests

    def saved(self, owned: RankCheckpoint) -> None:
        self._saved_at[_task_of(owned), owned.rank, owned.saved.order] = self._checker.timeline.now

    def row_written(self, disk: Disk, key: Key, row: Row) -> None:
        if self._checker.order(row).state > _FAILED:  # perhaps on one side of a split, before any checkpoint
            self._unwanted.add(key)
        if (key, 0) not in self._copies and b"checkpoints" not in row.body:
            return
        record, timeline = read(row), self._checker.timeline
        if record.report and key not in self._ended:
            self._ended.add(key)
            error = record.report.error
            if error and error.code == "data_lost" and not any(record.history.copied):
                raise Violation("falls back", f"{key[1]} failed for a checkpoint that was never recorded")
            if record.report.exit_code is not None and self._is_wanted(key):
                self._failed(key, record.history.checkpoints)
        self._copies.setdefault((key, 0), {})
        for rank, saved in enumerate(record.history.checkpoints):
            if saved:  # it may have but one copy yet
                self._copies.setdefault((key, rank), {}).setdefault(saved.order, 1)
        for rank, saved in enumerate(record.history.copied):
            if saved is None:
                continue
            disks = self._recorded.setdefault((key, rank), {}).setdefault(saved.order, {})
            if not disks:
                holders = self._holders(key, rank, saved.order)
                self._copies.setdefault((key, rank), {})[saved.order] = min(2, len(holders))
                timeline.note("checkpoint recorded", disk.name, key[1])
                could_have_two = len(self._checker.troubled_until) > 1
                is_calm = not self._troubled_since(self._saved_at[key, rank, saved.order])
                if len(holders) < 2 and could_have_two and is_calm and self._is_wanted(key):
                    raise Violation("checkpoint copied", f"that of {key[1]} is recorded, and is on {holders}")
            disks.setdefault(disk.name, timeline.now)

    def dropped(self, name: str, owned: RankCheckpoint) -> None:
        """Call once the disk has lost it."""
        self._checker.timeline.note("checkpoint dropped", name, owned.id)
        self._dropped.add(owned.saved.digest)
        key = _task_of(owned)
        for order, copies in self._copies.get((key, owned.rank), {}).items():
            if len(holders := self._holders(key, owned.rank, order)) < copies and self._is_wanted(key):
                raise Violation("checkpoint kept", f"{name} left that of {key[1]} on {holders}")

    def was_destroyed(self, digest: str) -> bool:
        """With the one disk that ever had it."""
        held = (holding.digest for disk in self._checker.disks_now() for holding in disk.holdings.values())
        return digest not in self._dropped and digest not in held

    def dispatched(self, assign: Assign, coordinator: str, decided_at: float) -> None:
        """It may go back only if a fault kept its coordinator from every disk that had the record."""
        assert assign.launch is not None
        key, saved = identity((assign.service, assign.task.id), assign.fingerprint), assign.launch.saved
        for order, disks in self._recorded.get((key, assign.launch.rank), {}).items():
            if (saved is None or saved.order < order) and self._is_one_task(key):
                knew = {name for name, at in disks.items() if at < decided_at}
                troubled = self._troubled_since(min(disks.values()))
                if knew - troubled and coordinator not in troubled:
                    raise Violation("never goes back", f"{key[1]} starts from before its recorded checkpoint")

    def _failed(self, key: Key, by_rank: tuple[Checkpoint | None, ...]) -> None:
        """Its result says that it can be resumed."""
        checker = self._checker
        for rank, saved in enumerate(by_rank):
            if saved and not self._troubled_since(self._saved_at[key, rank, saved.order]):
                holders = self._holders(key, rank, saved.order)
                checker.timeline.note("failed with a checkpoint", "", key[1])
                if len(holders) < min(2, len(checker.troubled_until)):
                    raise Violation(
                        "failure copied", f"{key[1]} has failed, with its checkpoint on {holders}"
                    )

    def _is_wanted(self, key: Key) -> bool:
        return key not in self._unwanted and self._is_one_task(key)

    def _is_one_task(self, key: Key) -> bool:
        """Not so if a client has sent its id anew, across a partition."""
        return self._checker.admissions[key] <= 1

    def _holders(self, key: Key, rank: int, least: _Order) -> list[str]:
        return [
            disk.name
            for disk in self._checker.disks
            if any(
                (one := holding.checkpoint)
                and (_task_of(one), one.rank) == (key, rank)
                and one.saved.order >= least
                for holding in disk.holdings.values()
            )
        ]


def _task_of(owned: RankCheckpoint) -> Key:
    return identity((owned.service, owned.id), owned.fingerprint)
