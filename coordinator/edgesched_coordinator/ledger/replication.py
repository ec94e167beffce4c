"""Keeps the ledger on three nodes, and says when a write is safe: once two have synced it.

A holder has one commit in flight. What changes meanwhile is noted by key and goes in its next, so commits
group themselves, and a slow disk costs no memory and holds up no one. A holder is written to only after it
has offered all that it had. From then on the coordinator's row is never the lesser, and simply replaces its.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from edgesched._protocol.records import ETCD
from edgesched._protocol.wire import Commit, Committed, Release, Row
from edgesched._spec import limits
from edgesched_coordinator.effects import Emit, Send
from edgesched_coordinator.ledger.rows import Key

HOLDERS = 3
COPIES = 2
RETRY_S = 1.0
GATHER_S = 0.004  # between commits, while nothing is in a hurry: a commit costs far more than a row
_GROUP_ROWS = 256
_GROUP_BYTES = limits.MIB

OnSafe = Callable[[int], None]  # given the number of copies


@dataclass(slots=True, eq=False)
class _Write:
    then: list[OnSafe]
    row: Row | None = None  # made when first sent, so that changes in quick succession cost one
    synced: set[str] = field(default_factory=set)
    held_by: frozenset[str] = frozenset()  # holders that had this very row before
    outdated: bool = False  # the task's row has changed or gone since `row` was made


@dataclass(slots=True, eq=False)
class _Holder:
    backlog: dict[Key, None]  # what it lacks, and no one waits for
    urgent: dict[Key, None] = field(default_factory=dict)
    number: int = 0
    in_flight: list[tuple[Key, _Write | None]] | None = None
    catching_up: bool = False  # whether the commit in flight has any of the backlog
    problem: str | None = None
    retry_at: float = 0.0
    sent_at: float = -math.inf

    def awaits_any(self, keys: dict[Key, None]) -> bool:
        in_flight = (key for key, _ in self.in_flight or ())
        return not (keys.keys().isdisjoint(in_flight) and keys.keys().isdisjoint(self.urgent.keys()))

    def lacks(self, key: Key) -> bool:
        return key in self.backlog or key in self.urgent or any(key == k for k, _ in self.in_flight or ())


class Replication:
    def __init__(
        self,
        row_of: Callable[[Key, float], Row | None],
        all_keys: Callable[[], Iterable[Key]],
        emit: Emit,
        alone_from: float = 0.0,
        etcd_copies: int = 0,
    ) -> None:
        """Before `alone_from`, a lone node waits for company rather than settle for one copy.

        With `etcd_copies`, etcd is the one holder. What nodes offer then moves there, and is released.
        """
        self.etcd_copies = etcd_copies
        self.holders = {ETCD: _Holder({})} if etcd_copies else {}
        self.offering = set(self.holders)
        self._row_of = row_of
        self._all_keys = all_keys
        self._emit = emit
        self._alone_from = alone_from
        self._members: dict[str, None] = {}
        self._enough = 1 if etcd_copies else COPIES  # holders
        self._gathers_until = math.inf
        self._open: dict[Key, _Write] = {}
        self._to_release: dict[str, dict[Key, None]] = {}  # nodes that are no holders, and their rows

    @property
    def wake_at(self) -> float:
        due = min(self._alone_from or math.inf, self._gathers_until)
        for holder in self.holders.values():
            if holder.problem and holder.in_flight is None:
                due = min(due, holder.retry_at)
        return due

    def problems(self) -> dict[str, str]:
        return {name: holder.problem for name, holder in self.holders.items() if holder.problem}

    def is_stuck(self) -> bool:
        """Whether too few nodes can write for anything to be accepted."""
        if self.etcd_copies:
            return bool(self.problems())
        return len(self._members) - len(self.problems()) < min(COPIES, len(self._members))

    def write(self, key: Key, then: OnSafe, *, unchanged: bool = False) -> None:
        """Calls back once the task's row, as it is now or later, is safe."""
        earlier = self._open.get(key)
        write = self._open[key] = _Write([*earlier.then, then] if earlier else [then])
        if unchanged and not earlier:
            write.held_by = frozenset(name for name, holder in self.holders.items() if not holder.lacks(key))
        for holder in self.holders.values():
            holder.urgent[key] = None

    def is_open(self, key: Key) -> bool:
        return key in self._open

    def abandon(self, key: Key) -> None:
        self._open.pop(key, None)
        self.spread(key)

    def spread(self, key: Key) -> None:
        """Brings every holder's row up to date, or removes it, in no hurry."""
        if write := self._open.get(key):
            write.outdated = True
        for holder in self.holders.values():
            holder.backlog[key] = None

    def joined(self, name: str) -> None:
        self._members[name] = None
        self.offering.add(name)
        self._appoint()

    def left(self, name: str) -> None:
        del self._members[name]
        self.offering.discard(name)
        self._to_release.pop(name, None)
        self.holders.pop(name, None)
        self._appoint()
        self._settle(list(self._open))

    def offered(self, name: str, key: Key, *, news: bool, current: bool) -> None:
        """A node has a row of this task: one that changed the coordinator's, or is the same, or neither."""
        if news and key in self._open:  # the row that was being written is now the lesser
            self.write(key, lambda copies: None)
        if news or key in self._open:
            self.spread(key)
        if (holder := self.holders.get(name)) is None:
            self._to_release.setdefault(name, {})[key] = None
        elif current:
            holder.backlog.pop(key, None)
        else:
            holder.backlog[key] = None

    def committed(self, name: str, answer: Committed, now: float) -> None:
        holder = self.holders.get(name)
        if holder is None or holder.in_flight is None or answer.number != holder.number:
            return
        sent, holder.in_flight, holder.catching_up = holder.in_flight, None, False
        holder.problem = answer.problem
        if answer.problem:
            holder.retry_at = now + RETRY_S
            for key, write in sent:
                if write and name in write.held_by:  # a full disk must not lock away the results on it
                    write.synced.add(name)
                else:
                    (holder.urgent if write else holder.backlog)[key] = None
            self._settle([key for key, write in sent if write])
            self._appoint()
            return
        for _, write in sent:
            if write:
                write.synced.add(name)
        self._settle([key for key, write in sent if write])

    def send(self, now: float, may_gather: Callable[[float], bool] = lambda now: False) -> None:
        """Call after each event."""
        self._gathers_until = math.inf
        if self._alone_from and now >= self._alone_from:
            self._alone_from = 0.0
            self._settle(list(self._open))
        for name, holder in self.holders.items():
            due = now >= holder.retry_at if holder.problem else holder.urgent or holder.backlog
            if due and holder.in_flight is None and name not in self.offering:
                if now < holder.sent_at + GATHER_S and may_gather(now):
                    self._gathers_until = min(self._gathers_until, holder.sent_at + GATHER_S)
                else:
                    self._emit(Send(name, self._next_commit(holder, now)))
        if self._to_release:
            self._release()

    def _next_commit(self, holder: _Holder, now: float) -> Commit:
        sent: list[tuple[Key, _Write | None]] = []
        rows, drops, size_bytes = [], [], 0
        for keys in (holder.urgent, holder.backlog):
            taken: list[Key] = []
            for key in keys:
                if len(taken) >= _GROUP_ROWS or size_bytes >= _GROUP_BYTES:
                    break
                taken.append(key)
                if write := self._open.get(key):
                    row = write.row = write.row or self._row_of(key, now)
                else:
                    row = self._row_of(key, now)
                sent.append((key, write))
                if row:
                    rows.append(row)
                    size_bytes += len(row.body)
                else:
                    drops.append(key)
            for key in taken:
                del keys[key]
            holder.catching_up = bool(taken)  # the backlog's turn is the last
        holder.number += 1
        holder.in_flight, holder.sent_at = sent, now
        return Commit(holder.number, tuple(rows), tuple(drops))

    def _settle(self, keys: list[Key]) -> None:
        needed = 1 if len(self._members) == 1 and not self._alone_from else self._enough
        for key in keys:
            write = self._open.get(key)
            if write and len(write.synced) >= needed:
                del self._open[key]
                if write.outdated:
                    self.spread(key)
                for then in write.then:
                    then(self.etcd_copies or len(write.synced))

    def _appoint(self) -> None:
        """The longest-standing members, with a spare for each holder that cannot write. None for etcd."""
        for name in self._members:
            if self.etcd_copies or len(self.holders) - len(self.problems()) >= HOLDERS:
                break
            if name not in self.holders:
                # What it offered may have expired since, and must then be dropped.
                backlog = dict.fromkeys(self._all_keys()) | self._to_release.pop(name, {})
                self.holders[name] = _Holder(backlog, dict.fromkeys(self._open))

    def _release(self) -> None:
        """A node that is no holder may drop its rows once the holders have caught up."""
        healthy = {name: holder for name, holder in self.holders.items() if not holder.problem}
        if len(healthy) < self._enough or not self.offering.isdisjoint(healthy):
            return
        if not any(holder.backlog or holder.catching_up for holder in healthy.values()):
            for name in sorted(self._to_release.keys() - self.offering):
                # A former holder's row may have been counted as a copy, in place of a slow holder's.
                if not any(holder.awaits_any(self._to_release[name]) for holder in healthy.values()):
                    del self._to_release[name]
                    self._emit(Send(name, Release()))
