"""Which node has which data. The nodes' own stores are the truth; this is what they last reported.

Refs that lie on the same nodes form one `Group`. To find what lacks copies takes a look at each group, and
not at each ref. What a node held is remembered while it is away.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from msgspec import Struct
from msgspec.structs import replace

from edgesched._protocol.commands import Owner, RankCheckpoint
from edgesched._protocol.data import Holding, Purpose, deleted_ref, merged, tombstone_ref
from edgesched._protocol.wire import Discard, StoreChanged

Names = frozenset[str]
_NONE: Names = frozenset()


class Spread(NamedTuple):
    purpose: Purpose
    copies_due: int
    holders: Names  # those that are away too
    outdated: Names  # those of them that hold an earlier version
    unread_by: str  # the account, of results that it has yet to read


@dataclass(slots=True, eq=False)
class Group:
    spread: Spread
    refs: dict[str, None] = field(default_factory=dict)
    size_bytes: int = 0


class _Entry(Struct, gc=False):  # there may be so many that collecting would stall a failover
    holding: Holding
    told_at: float  # when its time to live was as the holding says
    group: Group

    def as_of(self, now: float) -> Holding:
        if (ttl_s := self.holding.ttl_s) is None:
            return self.holding
        return replace(self.holding, ttl_s=max(0.0, ttl_s - (now - self.told_at)))


class Catalog:
    def __init__(self) -> None:
        self.groups: dict[Spread, Group] = {}
        self.away: dict[str, float] = {}  # the nodes that have left, and when
        self.undeleted: list[tuple[str, Discard]] = []  # copies of deleted data, for their nodes to drop
        self.seen: set[str] = set()  # the nodes whose stores are known
        self.checkpoints: dict[Owner, dict[str, RankCheckpoint]] = {}  # by task and ref
        self._entries: dict[str, _Entry] = {}
        self._copies: dict[str, Names] = {}  # by digest, caches included
        self._has_tombstones = False
        self._sets: dict[tuple[Names, str], Names] = {}  # so that equal sets are shared

    # What nodes report

    def joined(self, node: str, inventory: StoreChanged, now: float) -> None:
        """Only what has changed while it was away is moved."""
        if node in self.seen:
            self._drop_all(node, {holding.ref for holding in inventory.holdings})
        self.away.pop(node, None)
        self.update(node, inventory, now)

    def left(self, node: str, now: float) -> None:
        self.away[node] = now

    def forget(self, node: str) -> None:
        self._drop_all(node, ())
        self.away.pop(node, None)
        self.seen.discard(node)

    def update(self, node: str, change: StoreChanged, now: float) -> None:
        self.seen.add(node)
        for ref in change.gone_refs:
            self.drop_holder(ref, node)
        for digest in change.gone_blobs:
            self._drop_copy(digest, node)
        copies, plus = self._copies, self._plus
        for digest in change.blobs:
            copies[digest] = plus(copies.get(digest, _NONE), node)
        for holding in change.holdings:
            copies[holding.digest] = plus(copies.get(holding.digest, _NONE), node)
            self._add(node, holding, now)

    # What the coordinator decides

    def drop_holder(self, ref: str, node: str) -> None:
        if (entry := self._entries.get(ref)) and node in (spread := entry.group.spread).holders:
            if len(spread.holders) == 1:
                self.drop_ref(ref)
            else:
                self._move(entry, spread.holders - {node}, spread.outdated - {node})

    def drop_ref(self, ref: str) -> None:
        if entry := self._entries.pop(ref, None):
            self._leave_group(entry)
            if owned := entry.holding.checkpoint:
                del self.checkpoints[key := owned.owner][ref]
                if not self.checkpoints[key]:
                    del self.checkpoints[key]

    # Queries

    def holding(self, ref: str) -> Holding | None:
        """None unless a node that is up holds it."""
        entry = self._entries.get(ref)
        if entry is None or (self.away and not self.up(entry.group.spread.holders)):
            return None
        return entry.holding

    def known(self, ref: str, now: float) -> Holding | None:
        """With the time that it has left, and even if its holders are away."""
        return entry.as_of(now) if (entry := self._entries.get(ref)) else None

    def spread(self, ref: str) -> Spread | None:
        return entry.group.spread if (entry := self._entries.get(ref)) else None

    def holders(self, ref: str) -> list[str]:
        return sorted(self.up(spread.holders)) if (spread := self.spread(ref)) else []

    def copies(self, digest: str) -> Names:
        return self.up(self._copies.get(digest, _NONE))

    def up(self, names: Names) -> Names:
        return names.difference(self.away) if self.away else names

    def deleted_up_to(self, ref: str) -> int:
        """The last version of the ref that was deleted, or -1."""
        return entry.holding.version if (entry := self._entries.get(tombstone_ref(ref))) else -1

    def refs(self, purpose: Purpose) -> Iterator[str]:
        return (ref for spread, one in self.groups.items() if spread.purpose == purpose for ref in one.refs)

    def listing(self, now: float) -> Iterator[Holding]:
        """Each ref that a node which is up holds, with the time that it has left."""
        return (entry.as_of(now) for ref, entry in self._entries.items() if self.holding(ref))

    def _add(self, node: str, holding: Holding, now: float) -> None:
        ref = holding.ref
        if self._has_tombstones and holding.version <= self.deleted_up_to(ref):
            self.drop_holder(ref, node)
            self.undeleted.append((node, Discard(ref, holding.digest, holding.version)))
            return
        if (entry := self._entries.get(ref)) is None:
            self._entries[ref] = _Entry(holding, now, self._join_group(holding, self._plus(_NONE, node)))
            if owned := holding.checkpoint:
                self.checkpoints.setdefault(owned.owner, {})[ref] = owned
        else:
            known, (_, _, holders, outdated, _) = entry.holding, entry.group.spread
            if holding.version < known.version:
                outdated = self._plus(outdated, node)
            elif holding.version > known.version:
                entry.holding, entry.told_at = merged(entry.as_of(now), holding), now
                is_whole = (entry.holding.copies, _ttl_s(entry.holding)) == (holding.copies, _ttl_s(holding))
                outdated = holders - {node} if is_whole else holders | {node}
            else:
                if holding.checksum != known.checksum or holding.copies > known.copies:
                    entry.holding, entry.told_at = merged(entry.as_of(now), holding), now
                elif _ttl_s(holding) > _ttl_s(known) - (now - entry.told_at):
                    entry.holding, entry.told_at = replace(known, ttl_s=holding.ttl_s), now
                outdated = outdated - {node} if outdated else outdated
            self._move(entry, self._plus(holders, node), outdated)
        if holding.purpose == "deleted":
            self._apply_tombstone(holding)

    def _apply_tombstone(self, tombstone: Holding) -> None:
        self._has_tombstones = True
        entry = self._entries.get(ref := deleted_ref(tombstone.ref))
        if entry and entry.holding.version <= tombstone.version:
            discard = Discard(ref, entry.holding.digest, tombstone.version)
            self.undeleted += ((node, discard) for node in sorted(self.copies(discard.digest)))
            self.drop_ref(ref)

    def _plus(self, names: Names, node: str) -> Names:
        if (more := self._sets.get((names, node))) is None:
            if len(self._sets) > len(self._copies) + 1024:
                self._sets.clear()
            more = self._sets[names, node] = names | {node}
        return more

    def _move(self, entry: _Entry, holders: Names, outdated: Names) -> None:
        self._leave_group(entry)
        entry.group = self._join_group(entry.holding, holders, outdated)

    def _join_group(self, holding: Holding, holders: Names, outdated: Names = _NONE) -> Group:
        unread_by = holding.account if holding.purpose == "result" and not holding.was_read else ""
        key = (holding.purpose, holding.copies_due, holders, outdated, unread_by)
        if (group := self.groups.get(cast(Spread, key))) is None:  # a plain tuple is quicker to make
            group = Group(Spread(*key))
            self.groups[group.spread] = group
        group.refs[holding.ref] = None
        group.size_bytes += holding.size_bytes
        return group

    def _leave_group(self, entry: _Entry) -> None:
        group = entry.group
        del group.refs[entry.holding.ref]
        group.size_bytes -= entry.holding.size_bytes
        if not group.refs:
            del self.groups[group.spread]

    def _drop_copy(self, digest: str, node: str) -> None:
        if rest := self._copies.get(digest, _NONE) - {node}:
            self._copies[digest] = rest
        else:
            self._copies.pop(digest, None)

    def _drop_all(self, node: str, but: Collection[str]) -> None:
        groups = [group for spread, group in self.groups.items() if node in spread.holders]
        for ref in [ref for group in groups for ref in group.refs if ref not in but]:
            self.drop_holder(ref, node)
        kept = {entry.holding.digest for ref in but if (entry := self._entries.get(ref))}
        for digest in [one for one, names in self._copies.items() if node in names and one not in kept]:
            self._drop_copy(digest, node)


def _ttl_s(holding: Holding) -> float:
    return math.inf if holding.ttl_s is None else holding.ttl_s
