"""This node's copy of the mesh's records, kept on disk."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec import Struct

from edgesched._records import Record
from edgesched._state import FORMAT, read_state, write_state
from edgesched_coordinator.registry import Registry

log = logging.getLogger(__name__)

RECORDS_FILE = "records.json"
_RETRY_S = 5.0


class _Saved(Struct, kw_only=True):
    format: int = FORMAT
    epoch: int = 0
    records: tuple[Record, ...] = ()


def has_company(folder: Path) -> bool:
    """Whether the folder knows of any service, or of a second node."""
    records = (read_state(folder / RECORDS_FILE, _Saved) or _Saved()).records
    registry = Registry(records)
    return len(registry.profiles()) > 1 or bool(registry.services())


class RecordStore:
    def __init__(self, folder: Path) -> None:
        self._path = folder / RECORDS_FILE
        self._saved = read_state(self._path, _Saved) or _Saved()
        self.registry = Registry(self._saved.records)
        self.epoch = self._saved.epoch
        self.watchers: list[Callable[[tuple[Record, ...]], None]] = []  # told of each batch of news
        self._changed = asyncio.Event()
        self._saving = asyncio.Lock()

    def merge(self, records: Iterable[Record]) -> None:
        if news := self.registry.merge(records):
            self._changed.set()
            for watcher in self.watchers:
                watcher(news)

    def see_epoch(self, epoch: int) -> None:
        if epoch > self.epoch:
            self.epoch = epoch
            self._changed.set()

    async def save(self) -> None:
        """Writes only if something changed: SD cards wear out."""
        async with self._saving:
            current = _Saved(epoch=self.epoch, records=self.registry.records())
            if current != self._saved:
                await asyncio.to_thread(write_state, self._path, current)
                self._saved = current

    async def keep_saved(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            try:
                await self.save()
            except OSError as error:
                log.error("cannot write %s: %s; trying again", self._path, error.strerror)
                self._changed.set()
                await asyncio.sleep(_RETRY_S)
