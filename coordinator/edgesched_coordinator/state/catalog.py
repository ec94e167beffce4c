"""Which node has which data. The nodes' own stores are the truth; this is what they last reported."""

from collections.abc import Iterator

import msgspec

from edgesched._protocol.data import Holding
from edgesched._protocol.wire import StoreChanged


class Catalog:
    def __init__(self) -> None:
        self._holdings: dict[str, dict[str, tuple[Holding, float]]] = {}  # ref, node: with when it was told
        self._copies: dict[str, set[str]] = {}  # digest: nodes, caches included

    def update(self, node: str, change: StoreChanged, now: float) -> None:
        for ref in change.gone_refs:
            self._holdings.get(ref, {}).pop(node, None)
            if not self._holdings.get(ref, True):
                del self._holdings[ref]
        for digest in change.gone_blobs:
            self._copies.get(digest, set()).discard(node)
            if not self._copies.get(digest, True):
                del self._copies[digest]
        for holding in change.holdings:
            self._holdings.setdefault(holding.ref, {})[node] = (holding, now)
        for digest in (*change.blobs, *(holding.digest for holding in change.holdings)):
            self._copies.setdefault(digest, set()).add(node)

    def drop_node(self, node: str) -> None:
        self.update(node, StoreChanged(gone_refs=tuple(self._holdings), gone_blobs=tuple(self._copies)), 0.0)

    def drop_ref(self, ref: str) -> None:
        self._holdings.pop(ref, None)

    def holding(self, ref: str) -> Holding | None:
        held = self._holdings.get(ref)
        return next(iter(held.values()))[0] if held else None

    def holders(self, ref: str) -> list[str]:
        return sorted(self._holdings.get(ref, ()))

    def copies(self, digest: str) -> set[str]:
        return self._copies.get(digest, set())

    def listing(self, now: float) -> Iterator[Holding]:
        """Each ref once, with the time that its longest-lived copy has left."""
        for held in self._holdings.values():
            left = [None if h.ttl_s is None else max(0.0, h.ttl_s - (now - at)) for h, at in held.values()]
            ttl_s = None if None in left else max(seconds or 0.0 for seconds in left)
            yield msgspec.structs.replace(next(iter(held.values()))[0], ttl_s=ttl_s)
