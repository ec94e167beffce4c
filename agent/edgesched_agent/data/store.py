"""The blobs on this node's disk: those that refs hold, and a bounded cache of the rest.

blobs/DIGEST is the content. refs/REF.json is a stored holding, written after its blob is synced, so a blob
with no such file may be torn and is removed at start. spool/ has files still being written.
"""

import asyncio
import logging
import math
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from edgesched import _limits
from edgesched._data import Holding
from edgesched._errors import TaskError
from edgesched._state import FORMAT, StateError, read_state, sync_path, write_state
from edgesched._text import size_text
from edgesched._wire import Stocked

log = logging.getLogger(__name__)

_CLOCK_WAS_SET_AFTER = 1_750_000_000  # mid 2025
_SPARE_DISK_BYTES = 64 * _limits.MIB  # left for the records, and for the rest of the box


class _SavedHolding(Struct, kw_only=True):
    format: int = FORMAT
    holding: Holding
    expires_at: float | None  # by the wall clock, the only one that outlives a reboot


@dataclass(slots=True)
class _Held:
    holding: Holding
    expires_at: float  # monotonic
    evictable_at: float = math.inf


@dataclass(slots=True)
class _Blob:
    size_bytes: int
    refs: set[str] = field(default_factory=set)


def holds_data(folder: Path) -> bool:
    return any((folder / "refs").glob("*.json"))


class Store:
    def __init__(self, folder: Path, cache_bytes: int) -> None:
        self.report: Callable[[Stocked], None] = lambda change: None
        folder = folder.absolute()  # workers are given these paths, and a function may change directory
        self.spool = folder / "spool"
        self._blob_dir, self._ref_dir = folder / "blobs", folder / "refs"
        self._cache_bytes = cache_bytes
        self._blobs: dict[str, _Blob] = {}  # the least recently used first
        self._held: dict[str, _Held] = {}
        self._pins: Counter[str] = Counter()
        self._total_bytes = 0
        self._next_expiry = math.inf
        self._writing = asyncio.Lock()
        self._load()

    def inventory(self) -> Stocked:
        return Stocked(tuple(_with_time_left(held) for held in self._held.values()), tuple(self._blobs))

    def path(self, digest: str) -> Path | None:
        if (blob := self._blobs.pop(digest, None)) is None:
            return None
        self._blobs[digest] = blob
        return self._blob_dir / digest

    def holding(self, ref: str) -> Holding | None:
        return held.holding if (held := self._held.get(ref)) else None

    @contextmanager
    def pinned(self, *digests: str) -> Iterator[None]:
        """Keeps these blobs on disk, also those that are yet to arrive."""
        self._pins.update(digests)
        try:
            yield
        finally:
            self._pins -= Counter(digests)
            self._trim(self._cache_bytes)

    @contextmanager
    def new_file(self, size_bytes: int) -> Iterator[Path]:
        """A path in the spool with room for this much. A full disk, now or later, is a TaskError."""
        if self._room_bytes() < size_bytes:
            self._trim(0)
            if (room := self._room_bytes()) < size_bytes:
                need, free = size_text(size_bytes), size_text(max(room, 0))
                raise TaskError("too_large", f"the data is {need}, and the node's disk has room for {free}")
        path = self.spool / secrets.token_hex(8)
        try:
            with _disk_errors():
                yield path
        finally:
            path.unlink(missing_ok=True)

    def adopt(self, path: Path, digest: str) -> None:
        """Moves a whole file from the spool into the cache. Pin the digest first."""
        with _disk_errors():
            if digest in self._blobs:
                path.unlink()
                return
            size_bytes = path.stat().st_size
            path.replace(self._blob_dir / digest)
        self._add_blob(digest, size_bytes)
        self.report(Stocked(blobs=(digest,)))

    async def hold(self, holding: Holding) -> None:
        """Gives a pinned blob a ref. Of two lifetimes for one ref, the longer counts."""
        if len(self._held) >= _limits.HOLDINGS and holding.ref not in self._held:
            raise TaskError("too_large", f"the node already holds its limit of {_limits.HOLDINGS:,} refs")
        now = time.monotonic()
        held = _Held(holding, math.inf if holding.ttl_s is None else now + holding.ttl_s)
        if known := self._held.get(holding.ref):
            held.expires_at = max(held.expires_at, known.expires_at)
        if holding.purpose == "output":
            held.evictable_at = now + _limits.UNREAD_OUTPUT_S
        elif holding.is_synced:
            with _disk_errors():
                await asyncio.to_thread(sync_path, self._blob_dir / holding.digest)
                async with self._writing:
                    await asyncio.to_thread(self._save, held)
        self._add_held(held)
        self.report(Stocked(holdings=(_with_time_left(held),)))

    def was_read(self, ref: str) -> None:
        if (held := self._held.get(ref)) and held.holding.purpose == "output":
            held.evictable_at = 0.0

    def discard(self, ref: str, digest: str) -> None:
        """Drops a ref, and its blob or a cached copy of it, unless another ref or a task needs that."""
        if ref in self._held:
            self._drop_ref(ref)
        if (blob := self._blobs.get(digest)) and not blob.refs and digest not in self._pins:
            self._drop_blob(digest)

    def sweep(self) -> None:
        now = time.monotonic()
        if now >= self._next_expiry:
            for held in [held for held in self._held.values() if held.expires_at <= now]:
                self.discard(held.holding.ref, held.holding.digest)
            self._next_expiry = min((held.expires_at for held in self._held.values()), default=math.inf)

    def _trim(self, limit_bytes: int) -> None:
        if self._total_bytes <= limit_bytes:
            return
        now = time.monotonic()
        cached = [
            (digest, blob)
            for digest, blob in self._blobs.items()
            if all(self._held[ref].evictable_at <= now for ref in blob.refs)
        ]
        excess = sum(blob.size_bytes for _, blob in cached) - limit_bytes
        for digest, blob in cached:
            if excess > 0 and digest not in self._pins:
                excess -= blob.size_bytes
                for ref in list(blob.refs):
                    self._drop_ref(ref)
                self._drop_blob(digest)

    def _room_bytes(self) -> int:
        return shutil.disk_usage(self.spool).free - _SPARE_DISK_BYTES

    def _add_blob(self, digest: str, size_bytes: int) -> None:
        self._blobs[digest] = _Blob(size_bytes)
        self._total_bytes += size_bytes

    def _add_held(self, held: _Held) -> None:
        self._held[held.holding.ref] = held
        self._blobs[held.holding.digest].refs.add(held.holding.ref)
        self._next_expiry = min(self._next_expiry, held.expires_at)

    def _drop_ref(self, ref: str) -> None:
        holding = self._held.pop(ref).holding
        self._blobs[holding.digest].refs.discard(ref)
        if holding.is_synced:
            (self._ref_dir / f"{ref}.json").unlink(missing_ok=True)
        self.report(Stocked(gone_refs=(ref,)))

    def _drop_blob(self, digest: str) -> None:
        self._total_bytes -= self._blobs.pop(digest).size_bytes
        (self._blob_dir / digest).unlink(missing_ok=True)
        self.report(Stocked(gone_blobs=(digest,)))

    def _save(self, held: _Held) -> None:
        left_s = _with_time_left(held).ttl_s
        saved = _SavedHolding(
            holding=_with_time_left(held), expires_at=None if left_s is None else time.time() + left_s
        )
        sync_path(self._blob_dir)
        write_state(self._ref_dir / f"{held.holding.ref}.json", saved)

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
            holding = saved.holding
            if sizes.get(holding.digest) != holding.size_bytes:
                log.error("the content of %s is missing or cut short; put it again", holding.ref)
                path.unlink()
                continue
            if holding.digest not in self._blobs:
                self._add_blob(holding.digest, holding.size_bytes)
            self._add_held(_Held(holding, time.monotonic() + _time_left_s(saved)))
        if all_read:
            for digest in sizes.keys() - self._blobs.keys():
                (self._blob_dir / digest).unlink()
        self.sweep()


def _time_left_s(saved: _SavedHolding) -> float:
    """A box with no clock battery boots in 1970. Data must not expire for that, nor live for decades."""
    if saved.expires_at is None or (ttl_s := saved.holding.ttl_s) is None:
        return math.inf
    if saved.expires_at - ttl_s < _CLOCK_WAS_SET_AFTER:
        return ttl_s
    return min(ttl_s, saved.expires_at - time.time())


def _with_time_left(held: _Held) -> Holding:
    left_s = None if held.expires_at == math.inf else max(0.0, held.expires_at - time.monotonic())
    return replace(held.holding, ttl_s=left_s)


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        raise
    except OSError as error:
        raise TaskError("too_large", f"the node cannot write to its disk: {error.strerror}") from None
