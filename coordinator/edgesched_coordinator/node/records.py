"""What a node knows of its mesh: the records, and the highest epoch that it has seen."""

from collections.abc import Callable, Iterable

from edgesched._protocol.records import Record
from edgesched_coordinator.cluster.registry import Registry


class NodeRecords:
    def __init__(self, records: Iterable[Record], epoch: int, save_soon: Callable[[], None]) -> None:
        self.registry = Registry(records)
        self.epoch = epoch
        self.watchers: list[Callable[[tuple[Record, ...]], None]] = []  # told of each batch of news
        self._save_soon = save_soon

    def merge(self, records: Iterable[Record]) -> None:
        if news := self.registry.merge(records):
            self._save_soon()
            for watcher in self.watchers:
                watcher(news)

    def see_epoch(self, epoch: int) -> None:
        if epoch > self.epoch:
            self.epoch = epoch
            self._save_soon()
