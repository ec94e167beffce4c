"""This node's copy of the mesh's records, kept on disk."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from msgspec import Struct

from edgesched._keys import Keys
from edgesched._protocol.records import Record
from edgesched._state_dir import FORMAT, StateDamaged, read_state, write_state
from edgesched_agent.node.warnings import Warn, log_only
from edgesched_coordinator.cluster.registry import Registry
from edgesched_coordinator.node.records import NodeRecords

RECORDS_FILE = "records.json"
_RETRY_S = 5.0


class _Saved(Struct, kw_only=True):
    format: int = FORMAT
    epoch: int = 0
    records: tuple[Record, ...] = ()
    pins: dict[str, Keys] = {}


def damaged_name(path: Path) -> Path:
    """A free name under which a damaged file of the state folder is set aside."""
    names = (path.with_stem(f"{path.stem}-damaged-{number}") for number in count(1))
    return next(name for name in names if not name.exists())


def knows_others(folder: Path) -> bool:
    """Whether the folder knows of any service, or of a second node."""
    records = (read_state(folder / RECORDS_FILE, _Saved) or _Saved()).records
    registry = Registry(records)
    return len(registry.profiles()) > 1 or bool(registry.services())


class RecordStore(NodeRecords):
    def __init__(self, folder: Path, warn: Warn = log_only) -> None:
        self._path = folder / RECORDS_FILE
        self._warn = warn
        self._saved = self._load()
        self._changed = asyncio.Event()
        self._saving = asyncio.Lock()
        super().__init__(self._saved.records, self._saved.epoch, self._changed.set)
        self.pins = self._saved.pins  # each node's keys, as this one first saw them. They are never merged.

    def pin(self, pins: Mapping[str, Keys]) -> None:
        if pins:
            self.pins = {**self.pins, **pins}
            self._changed.set()

    async def save(self) -> None:
        """Writes only if something changed: SD cards wear out."""
        async with self._saving:
            current = _Saved(epoch=self.epoch, records=self.registry.records(), pins=self.pins)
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
                self._warn("records", f"cannot write {RECORDS_FILE}: {error.strerror}")
                self._changed.set()
                await asyncio.sleep(_RETRY_S)
            else:
                self._warn("records", None)

    async def close(self) -> None:
        with suppress(OSError):  # it has been warned of
            await self.save()

    def _load(self) -> _Saved:
        """Every node has the records, so damage to this copy must not keep an unattended box down."""
        try:
            return read_state(self._path, _Saved) or _Saved()
        except StateDamaged as error:
            aside = self._path.replace(damaged_name(self._path))
            remedy = "services and peers are learned again from any other node"
            self._warn("damaged records", f"{error}. It is now {aside.name}; {remedy}")
            return _Saved()
