"""Holds the mesh to what it has promised of stored data and large outputs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from edgesched._protocol.data import Holding, tombstone_ref
from edgesched._protocol.wire import Assign
from edgesched._spec.task import Report
from edgesched_coordinator.ledger.rows import Key, read
from tests.simulator.timeline import Violation

if TYPE_CHECKING:
    from tests.simulator.checks.checker import Checker
    from tests.simulator.node.disk import Disk

TTL_S = 86_400.0  # of all data that has one
_DATA = ("stored", "result")


class DataChecks:
    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self.promised: dict[str, int] = {}  # by ref: the copies that it had when it was acknowledged
        self.deleted: dict[str, tuple[int, int]] = {}  # by ref: up to which version, and on how many disks
        self.released: set[str] = set()  # a user has asked to delete these, or has read them
        self.made: dict[str, tuple[Key, float, str]] = {}  # outputs, by ref: of which task, when and where

    def holders(self, ref: str) -> list[str]:
        """A destroyed disk counts: it is the loss that two copies allow for."""
        deleted = self.deleted.get(ref, (-1, 0))[0]
        disks = self._checker.disks
        return [disk.name for disk in disks if ref in disk.holdings and disk.holdings[ref].version > deleted]

    def acknowledged(self, ref: str, since: float, coordinator: str, origin: str, copies: int = 2) -> None:
        """Two copies are due if no fault has touched the coordinator, the first holder and another node."""
        checker, found = self._checker, self.holders(ref)
        calm = checker.troubled_until.keys() - checker.troubled_since(since) - checker.drained
        due = min(copies, len(calm)) if {coordinator, origin} <= calm else 0
        if len(found) < due and ref not in self.released:
            raise Violation(
                "copied first", f"{ref} was acknowledged with {due} copies due, and is on {found}"
            )
        if ref not in self.released:
            self.promised[ref] = max(self.promised.get(ref, 0), min(copies, len(found)))
            checker.timeline.counts[f"data acknowledged with {min(2, len(found))} copies"] += 1

    def announced(self, report: Report, coordinator: str) -> None:
        for ref in (output.ref for output in report.outputs if output.ref):
            key, made_at, node = self.made[ref]
            if key in self._checker.durable and ref not in self.promised:
                self.acknowledged(ref, made_at, coordinator, node)

    def started(self, assign: Assign) -> None:
        """`TASK/0` must not stand for an output that another run could yet replace."""
        checker = self._checker
        for ref in sorted(assign.sources.keys() & self.made.keys()):
            key = self.made[ref][0]
            if key in checker.durable:
                checker.timeline.counts["output passed on"] += 1
                rows = (row for row in checker.versions.values() if (row.service, row.id) == key)
                reports = (report for row in rows if (report := read(row).report))
                if not any(output.ref == ref for report in reports for output in report.outputs):
                    raise Violation(
                        "one content", f"{assign.task.id} reads {key[1]}/0, which no disk records"
                    )

    def held(self, name: str, holding: Holding) -> None:
        """Whatever the dates, no more of its time to live has gone than the history has taken."""
        if holding.purpose in _DATA and holding.ttl_s is not None:
            self._checker.timeline.counts["time to live counted"] += holding.ttl_s < TTL_S
            if not TTL_S - self._checker.timeline.now <= holding.ttl_s <= TTL_S + 1e-3:
                raise Violation("time to live", f"{name} gives {holding.ref} {holding.ttl_s:.0f} s")

    def dropped(self, name: str, holding: Holding) -> None:
        """Call before the disk lets go of it."""
        if holding.version <= self.deleted.get(holding.ref, (-1, 0))[0]:
            return
        if holding.purpose == "result" and self.made[holding.ref][0] in self._checker.read:
            self.released.add(holding.ref)  # a result's blob joins the cache once its service has read it
        left = [other for other in self.holders(holding.ref) if other != name]
        if len(left) < self.promised.get(holding.ref, 0) and holding.ref not in self.released:
            raise Violation("data kept", f"{name} dropped {holding.ref}, and left it on {left}")

    def unsettled(self, disks: dict[str, Disk]) -> Violation | None:
        """Once every node is back: what is not yet copied, or not yet deleted."""
        held: dict[str, list[Holding]] = {}
        for disk in disks.values():
            for holding in disk.holdings.values():
                held.setdefault(holding.ref, []).append(holding)
        has_lost_a_disk = len(self._checker.disks) > len(disks)
        for ref, (version, copies) in self.deleted.items():
            if any(one.version <= version for one in held.get(ref, ())) and copies > has_lost_a_disk:
                return Violation("stays deleted", f"{ref} was deleted, and is still held")
        for ref, copies in self.promised.items():
            if ref not in held and ref not in self.released and copies > has_lost_a_disk:
                return Violation("data kept", f"{ref} had {copies} copies, and is gone")
        for ref, (first, *others) in held.items():
            if first.purpose in _DATA and 1 + len(others) < min(first.copies_due, len(disks)):
                return Violation(
                    "copies replaced", f"{ref} has {1 + len(others)} of {first.copies_due} copies"
                )
        return None

    def was_deleted(self, ref: str, version: int) -> None:
        self.deleted[ref] = version, max(1, len(self.holders(tombstone_ref(ref))))
        self.promised.pop(ref, None)
