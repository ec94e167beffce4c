"""Which blobs a node keeps: those that a ref holds or a task needs, and of the rest the recently used."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._protocol.data import NO_BLOB, Holding, deleted_ref, merged
from edgesched._protocol.wire import StoreChanged
from edgesched._spec import limits


class StoreClock:
    """Counts only the time that agents have run on a store. Each saved holding is stamped with it.

    The date is never used: a box may boot with any, and data must not expire for that.
    """

    def __init__(self, stamps_s: Iterable[float], now: float) -> None:
        """It goes on from the latest stamp on the disk."""
        self._offset_s = max(stamps_s, default=0.0) - now

    def stamp_s(self, now: float) -> float:
        return now + self._offset_s

    def aged(self, holding: Holding, stamp_s: float, now: float) -> Holding:
        """A saved holding, with the time to live that it has left."""
        if holding.ttl_s is None:
            return holding
        return replace(holding, ttl_s=holding.ttl_s - max(0.0, self.stamp_s(now) - stamp_s))


@dataclass(slots=True)
class _Held:
    holding: Holding
    expires_at: float
    evictable_at: float

    def as_of(self, now: float) -> Holding:
        return replace(
            self.holding, ttl_s=None if self.expires_at == math.inf else max(0.0, self.expires_at - now)
        )


@dataclass(slots=True)
class _Blob:
    size_bytes: int
    refs: dict[str, None] = field(default_factory=dict)
    firm_refs: int = 0  # those that are not evictable
    unwanted: bool = False  # it goes with its last pin


class BlobCache:
    def __init__(
        self,
        cache_bytes: int,
        on_change: Callable[[StoreChanged], None],
        on_unwanted: Callable[[str], None] = lambda digest: None,
    ) -> None:
        """`on_change` removes the files of what is gone, and tells the coordinator.

        `on_unwanted` hears of a blob that has lost its last ref, and stays only while it is pinned.
        """
        self.needed: frozenset[str] = frozenset()  # by waiting tasks, and so not to be evicted
        self.protected_refs: Counter[str] = Counter()  # `discard` leaves these, to be asked for again
        self._on_unwanted = on_unwanted
        self._cache_bytes = cache_bytes
        self._on_change = on_change
        self._blobs: dict[str, _Blob] = {}
        self._evictable: dict[str, _Blob] = {}  # those with no firm ref, the least recently used first
        self._held: dict[str, _Held] = {}
        self._pins: Counter[str] = Counter()
        self._disowned: set[str] = set()  # pinned, and yet to arrive
        self._evictable_bytes = 0
        self._next_expiry = math.inf

    def inventory(self, now: float) -> StoreChanged:
        cached = tuple(digest for digest, blob in self._evictable.items() if not blob.refs)
        return StoreChanged(tuple(held.as_of(now) for held in self._held.values()), cached)

    def use(self, digest: str) -> bool:
        """Whether the blob is here. If so, it is now the most recently used."""
        if (blob := self._evictable.pop(digest, None)) is not None:
            self._evictable[digest] = blob
        return digest in self._blobs

    def holding(self, ref: str, now: float) -> Holding | None:
        return held.as_of(now) if (held := self._held.get(ref)) else None

    def pin(self, digests: Iterable[str]) -> None:
        """Keeps these blobs, also those that are yet to arrive."""
        self._pins.update(digests)

    def unpin(self, digests: Iterable[str], now: float) -> None:
        for digest in digests:
            self._pins[digest] -= 1
            if self._pins[digest] <= 0:
                del self._pins[digest]
                if digest in self._disowned:
                    self._disowned.remove(digest)
                    self.disown(digest)
                elif self.is_unwanted(digest):
                    self.remove(digest)
        self.trim(self._cache_bytes, now)

    def add(self, digest: str, size_bytes: int) -> None:
        """`size_bytes` is what it takes on the disk, which changes when an unsaved blob is saved."""
        if self.use(digest):
            if digest in self._evictable:
                self._evictable_bytes += size_bytes - self._blobs[digest].size_bytes
            self._blobs[digest].size_bytes = size_bytes
        else:
            self._blobs[digest] = self._evictable[digest] = _Blob(size_bytes)
            self._evictable_bytes += size_bytes
            self._on_change(StoreChanged(blobs=(digest,)))

    def to_hold(self, holding: Holding, now: float) -> Holding:
        """What to store for a new holding, given the one that is here. Raises TaskError."""
        if known := self.holding(holding.ref, now):
            return merged(known, holding)
        spare = limits.TOMBSTONES_KEPT if holding.purpose == "deleted" else 0  # so a full node can delete
        if len(self._held) >= limits.HOLDINGS + spare:
            raise TaskError("too_large", f"the node already holds its limit of {limits.HOLDINGS:,} refs")
        return holding

    def hold(self, holding: Holding, now: float) -> None:
        """Gives a blob that is here a ref. A tombstone needs no blob, and drops what it covers."""
        ref, digest = holding.ref, holding.digest
        expires_at = math.inf if holding.ttl_s is None else now + holding.ttl_s
        evictable_at = now + limits.UNREAD_OUTPUT_S if holding.purpose == "output" else -math.inf
        if digest == NO_BLOB and digest not in self._blobs:
            self.add(digest, 0)
        self._unhold(ref)
        self._held[ref] = _Held(holding, expires_at, evictable_at)
        self._blobs[digest].refs[ref] = None
        self._blobs[digest].unwanted = False
        self._count_ref(holding, 1)
        self._next_expiry = min(self._next_expiry, expires_at)
        self._on_change(StoreChanged(holdings=(holding,)))
        if holding.purpose == "deleted" and (deleted := self._held.get(deleted_ref(ref))):
            self.discard(deleted.holding.ref, deleted.holding.digest, holding.version)

    def set_checksum(self, digest: str, sha256: str, now: float) -> None:
        """For a blob with a made-up name, whose content is now known."""
        if helds := [self._held[ref] for ref in self._blobs[digest].refs]:
            for held in helds:
                held.holding = replace(held.holding, checksum=sha256)
            self._on_change(StoreChanged(holdings=tuple(held.as_of(now) for held in helds)))

    def is_unwanted(self, digest: str) -> bool:
        return (blob := self._blobs.get(digest)) is not None and blob.unwanted

    def unheld_bytes(self, digests: Iterable[str]) -> int:
        """Of those that no ref holds."""
        return sum(blob.size_bytes for blob in map(self._blobs.get, digests) if blob and not blob.refs)

    def was_read(self, ref: str) -> None:
        """A service has fetched it. That is enough to evict it only if its task is not durable."""
        if held := self._held.get(ref):
            held.evictable_at = -math.inf

    def discard(self, ref: str, digest: str, version: float = math.inf) -> None:
        """Drops a ref up to a version, and its blob or a cached copy once no other ref or task needs that."""
        held = self._held.get(ref)
        if ref in self.protected_refs or (held and held.holding.version > version):
            return
        if held:
            self._unhold(ref)
            self._on_change(StoreChanged(gone_refs=(ref,)))
        self.disown(digest)

    def disown(self, digest: str) -> None:
        """If no ref holds the blob, it is not to stay as a cached copy."""
        if (blob := self._blobs.get(digest)) is None and digest in self._pins:
            self._disowned.add(digest)
        elif blob and not blob.refs:
            if digest in self._pins:
                blob.unwanted = True
                self._on_unwanted(digest)
            else:
                self.remove(digest)

    def remove(self, digest: str) -> None:
        """Drops a blob and its refs, needed or not."""
        if blob := self._blobs.pop(digest, None):
            if self._evictable.pop(digest, None):
                self._evictable_bytes -= blob.size_bytes
            for ref in blob.refs:
                del self._held[ref]
            self._on_change(StoreChanged(gone_refs=tuple(blob.refs), gone_blobs=(digest,)))

    def expire(self, now: float) -> None:
        if now >= self._next_expiry:
            for held in [held for held in self._held.values() if held.expires_at <= now]:
                self.discard(held.holding.ref, held.holding.digest)
            self._next_expiry = min((held.expires_at for held in self._held.values()), default=math.inf)

    def trim(self, limit_bytes: int, now: float) -> None:
        """Evicts cached blobs until they fit the limit, or only pinned ones are left."""
        if self._evictable_bytes <= limit_bytes:
            return
        cached = [
            (digest, blob.size_bytes)
            for digest, blob in self._evictable.items()
            if all(self._held[ref].evictable_at <= now for ref in blob.refs)
        ]
        excess = sum(size_bytes for _, size_bytes in cached) - limit_bytes
        for digest, size_bytes in cached:
            if excess > 0 and digest not in self._pins and digest not in self.needed:
                excess -= size_bytes
                self.remove(digest)

    def _unhold(self, ref: str) -> None:
        if held := self._held.pop(ref, None):
            del self._blobs[held.holding.digest].refs[ref]
            self._count_ref(held.holding, -1)

    def _count_ref(self, holding: Holding, change: int) -> None:
        if holding.is_evictable:
            return
        blob = self._blobs[holding.digest]
        blob.firm_refs += change
        if not blob.firm_refs:
            self._evictable[holding.digest] = blob
            self._evictable_bytes += blob.size_bytes
        elif self._evictable.pop(holding.digest, None):
            self._evictable_bytes -= blob.size_bytes
