"""Holds the mesh to what it promises of commands' logs: two copies, where a reader looks for them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from edgesched._protocol.wire import Assign
from edgesched_coordinator.data.log_ring import copy_holders
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.state.cluster_state import ClusterState
from tests.simulator.node.disk import Disk
from tests.simulator.node.logs import Name
from tests.simulator.timeline import Violation

if TYPE_CHECKING:
    from tests.simulator.checks.checker import Checker


class LogChecks:
    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._opened_at: dict[Key, dict[Name, float]] = {}  # by task, until its result is given

    def opened(self, assign: Assign) -> None:
        assert assign.launch is not None
        logs = self._opened_at.setdefault((assign.service, assign.task.id), {})
        logs[assign.attempt, assign.launch.rank] = self._checker.timeline.now

    def result_given(self, key: Key) -> None:
        checker = self._checker
        for name, at in self._opened_at.pop(key, {}).items():
            if not checker.troubled_since(at):
                checker.timeline.counts["log copied first"] += 1
                holders = [disk.name for disk in checker.disks if name in disk.logs]
                if len(holders) < min(2, len(checker.troubled_until)):
                    raise Violation("log copied first", f"{key[1]} has ended, with a log on {holders}")


def uncopied_log(disks: dict[str, Disk], cluster: ClusterState) -> Violation | None:
    """Once every node is back: a log that a reader could not find twice."""
    origins = {name: origin for disk in disks.values() for name, origin in disk.logs.items()}
    places = copy_holders(cluster, set(origins.values()))
    for name, origin in origins.items():
        found = [node for node in (origin, *(one.node for one in places[origin])) if name in disks[node].logs]
        if len(found) < min(2, len(disks)):
            return Violation("logs replaced", f"a log of {origin} is only on {found}")
    return None
