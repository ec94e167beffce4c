"""Who waits to hear of which task."""

from collections.abc import Callable, Hashable

from edgesched._spec.task import Report
from edgesched_coordinator.events import Key

Watcher = Callable[[Report], None]


class Watchers:
    def __init__(self) -> None:
        self._by_task: dict[Key, dict[Hashable, Watcher]] = {}

    def add(self, task: Key, name: Hashable, watcher: Watcher, known: Report | None) -> None:
        """It replaces any watcher of that name, and is told at once what is `known` already."""
        self._by_task.setdefault(task, {})[name] = watcher
        if known and known.final:
            self.tell(task, known)
        elif known:
            watcher(known)

    def remove(self, task: Key, name: Hashable) -> None:
        if (watchers := self._by_task.get(task)) and watchers.pop(name, None) and not watchers:
            del self._by_task[task]

    def tell(self, task: Key, report: Report) -> None:
        for watcher in (
            self._by_task.pop(task, {}) if report.final else self._by_task.get(task, {})
        ).values():
            watcher(report)
