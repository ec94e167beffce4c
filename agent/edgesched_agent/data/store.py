"""The files of this node's blobs. `Shelf` decides which stay.

blobs/DIGEST is the content. refs/REF.json is a holding, written after its blob is synced, so a blob with no
such file may be torn and is removed at start. spool/ has files still being written.
"""

import asyncio
import hashlib
import logging
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from edgesched import _limits
from edgesched._data import Holding
from edgesched._errors import TaskError
from edgesched._state import FORMAT, StateError, read_state, sync_path, write_state
from edgesched._text import size_text
from edgesched._wire import Stocked
from edgesched_coordinator.shelf import Shelf

log = logging.getLogger(__name__)

_CLOCK_WAS_SET_AFTER = 1_750_000_000  # mid 2025


class _SavedHolding(Struct, kw_only=True):
    format: int = FORMAT
    holding: Holding
    saved_at: float  # by the wall clock, the only one that runs while the box is off

    def as_of_now(self) -> Holding:
        """A box with no clock battery boots in 1970. Data must not expire for that, nor live for decades."""
        if self.holding.ttl_s is None or self.saved_at < _CLOCK_WAS_SET_AFTER:
            return self.holding
        return replace(self.holding, ttl_s=self.holding.ttl_s - max(0.0, time.time() - self.saved_at))


def holds_data(folder: Path) -> bool:
    return any((folder / "refs").glob("*.json"))


class Store:
    def __init__(self, folder: Path, cache_bytes: int) -> None:
        self.report: Callable[[Stocked], None] = lambda change: None
        folder = folder.absolute()  # workers are given these paths, and a function may change directory
        self.spool = folder / "spool"
        self.shelf = Shelf(cache_bytes, self._on_change)
        self._blob_dir, self._ref_dir = folder / "blobs", folder / "refs"
        self._unchecked: set[str] = set()  # blobs from before this start
        self._writing = asyncio.Lock()
        self._load()

    def path(self, digest: str) -> Path | None:
        return self._blob_dir / digest if self.shelf.use(digest) else None

    async def checked_path(self, digest: str) -> Path | None:
        """For a task, which reads it with no checksum. A blob from before this start is checked once."""
        if (path := self.path(digest)) and digest in self._unchecked:
            if await asyncio.to_thread(_digest_of, path) != digest and digest in self._unchecked:
                log.error("the blob %s is damaged, and is dropped", digest)
                self.shelf.remove(digest)
            self._unchecked.discard(digest)
        return self.path(digest)

    @contextmanager
    def pinned(self, *digests: str) -> Iterator[None]:
        self.shelf.pin(digests)
        try:
            yield
        finally:
            self.shelf.unpin(digests, time.monotonic())

    @contextmanager
    def new_file(self, size_bytes: int) -> Iterator[Path]:
        """A path in the spool with room for this much. A full disk, now or later, is a TaskError."""
        if self._room_bytes() < size_bytes:
            self.shelf.trim(0, time.monotonic())
            if (room := self._room_bytes()) < size_bytes:
                need, free = size_text(size_bytes), size_text(max(room, 0))
                raise TaskError("too_large", f"the data is {need}, and the node's disk has room for {free}")
        path = self.spool / secrets.token_hex(8)
        try:
            with _disk_errors():
                yield path
        finally:
            path.unlink(missing_ok=True)

    async def adopt(self, path: Path, digest: str) -> None:
        """Moves a whole file from the spool into the cache. Pin the digest first."""
        target = self._blob_dir / digest
        with _disk_errors():
            size_bytes = path.stat().st_size
            if self.shelf.use(digest):
                if await asyncio.to_thread(_digest_of, target) == digest:
                    return path.unlink()
                await asyncio.to_thread(sync_path, path)  # it mends a copy that refs may rely on
            path.replace(target)
        self._unchecked.discard(digest)
        return self.shelf.add(digest, size_bytes)

    async def hold(self, holding: Holding) -> None:
        """Gives a pinned blob a ref. Of two lifetimes for one ref, the longer counts."""
        if known := self.shelf.holding(holding.ref, time.monotonic()):
            if known.ttl_s is None or (holding.ttl_s is not None and known.ttl_s > holding.ttl_s):
                holding = known
        elif self.shelf.is_full:
            raise TaskError("too_large", f"the node already holds its limit of {_limits.HOLDINGS:,} refs")
        if holding.is_synced:
            with _disk_errors():
                await asyncio.to_thread(sync_path, self._blob_dir / holding.digest)
                async with self._writing:
                    await asyncio.to_thread(self._save, holding)
        self.shelf.hold(holding, time.monotonic())

    def _on_change(self, change: Stocked) -> None:
        files = [self._ref_dir / f"{ref}.json" for ref in change.gone_refs]
        for path in (*files, *(self._blob_dir / digest for digest in change.gone_blobs)):
            try:
                path.unlink(missing_ok=True)
            except OSError as error:  # a failing card turns read-only
                log.error("cannot remove %s: %s", path, error.strerror)
        self.report(change)

    def _room_bytes(self) -> int:
        return shutil.disk_usage(self.spool).free - _limits.SPARE_DISK_BYTES

    def _save(self, holding: Holding) -> None:
        sync_path(self._blob_dir)
        write_state(
            self._ref_dir / f"{holding.ref}.json", _SavedHolding(holding=holding, saved_at=time.time())
        )

    def _load(self) -> None:
        if self.spool.exists():
            shutil.rmtree(self.spool)
        for folder in (self.spool, self._blob_dir, self._ref_dir):
            folder.mkdir(mode=0o700, exist_ok=True)
        sizes = {path.name: path.stat().st_size for path in self._blob_dir.iterdir()}
        all_read = True
        for path in self._ref_dir.glob("*.json"):
            try:
                saved = read_state(path, _SavedHolding)
            except StateError as error:
                log.error("%s; that data cannot be used, and no blob is removed until the file is", error)
                all_read = False
                continue
            assert saved is not None
            holding = saved.as_of_now()
            if sizes.get(holding.digest) != holding.size_bytes:
                log.error("the content of %s is missing or cut short; put it again", holding.ref)
                path.unlink()
                continue
            self._unchecked.add(holding.digest)
            self.shelf.add(holding.digest, holding.size_bytes)
            self.shelf.hold(holding, time.monotonic())
        if all_read:
            for digest in sizes.keys() - self._unchecked:
                (self._blob_dir / digest).unlink()
        self.shelf.expire(time.monotonic())


def _digest_of(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        log.error("cannot read %s: %s", path, error.strerror)
        return None


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        raise
    except OSError as error:
        raise TaskError("too_large", f"the node cannot write to its disk: {error.strerror}") from None
