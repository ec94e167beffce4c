"""Holds the mesh to giving a task the output of the very task that it was accepted against."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from edgesched._protocol.wire import Assign
from edgesched_coordinator.ledger.rows import Key
from tests.simulator.timeline import Violation

if TYPE_CHECKING:
    from tests.simulator.checks.checker import Checker


class PrerequisiteChecks:
    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        # Fingerprints, by the task that reads: several if it was sent again before its client heard of any.
        self._against: defaultdict[Key, set[bytes]] = defaultdict(set)

    def accepted(self, key: Key, fingerprint: bytes) -> None:
        self._against[key].add(fingerprint)

    def dispatched(self, assign: Assign) -> None:
        """An output begins with the number of the attempt that made it, and a task reads at most one."""
        against = self._against.get((assign.service, assign.task.id))
        for data in (arg.data for arg in assign.task.args if against and arg.data):
            if self._checker.dispatches[int.from_bytes(data[:8])].admission[0] not in against:
                raise Violation("own prerequisite", f"{assign.task.id} is given the output of another task")
            self._checker.timeline.counts["output of a twin passed on"] += 1
