"""Keeps the ledger on three nodes, and says when a write is safe: once two have synced it.

A holder has one commit in flight. What changes meanwhile is noted by key and goes in its next, so commits
group themselves, and a slow disk costs no memory and holds up no one. A holder is written to only after it
has offered all that it had. From then on the coordinator's row is never the lesser, and simply replaces its.
Results that have left the coordinator's memory reach a holder through `repair.py`.
"""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice

from msgspec import Struct

from edgesched._protocol.records import ETCD
from edgesched._protocol.wire import Commit, Committed, Release, Released, Row
from edgesched._spec import limits
from edgesched_coordinator.effects import Emit, Send
from edgesched_coordinator.ledger.rows import Key

HOLDERS = 3
COPIES = 2
RETRY_S = 1.0
GATHER_S = 0.006  # between commits, while short tasks stream through: a commit costs far more than a row
_THIRD_GATHER_S = 0.05
_PROMPT_S = 0.01
_ROOM_S = 5.0  # between looks at a disk on which some service has no room
_GROUP_ROWS = 256
_GROUP_BYTES = limits.MIB

OnSafe = Callable[[int], None]  # given the number of copies


class _Write(Struct, eq=False):
    then: list[OnSafe]
    synced: set[str]
    row: Row | None = None  # made when first sent, so that changes in quick succession cost one
    outdated: bool = False  # the task's row has changed or gone since `row` was made


@dataclass(slots=True, eq=False)
class _Holder:
    backlog: dict[Key, None]  # what it lacks, and no one waits for
    urgent: dict[Key, None] = field(default_factory=dict)
    unfinished: set[Key] = field(default_factory=set)  # the tasks that it may have such a row of
    number: int = 0
    in_flight: list[Key] | None = None
    writes: dict[Key, _Write] = field(default_factory=dict)  # those of them that someone waits for
    ended: list[Key] = field(default_factory=list)  # the `unfinished` that the commit in flight removes
    catching_up: bool = False  # whether the commit in flight has any of the backlog
    problem: str | None = None
    retry_at: float = 0.0
    sent_at: float = -math.inf
    is_prompt: bool = False  # with its last commit
    copies: tuple[Row, ...] = ()  # from repair, until they are synced
    copies_sent: tuple[Row, ...] = ()
    read: dict[Key, None] = field(default_factory=dict)
    full: tuple[str, ...] = ()

    def take_read(self) -> tuple[Key, ...]:
        """The marks that can be sent now: each must follow its result."""
        if not (read := self.read):
            return ()
        self.read = {key: None for key in read if key in self.urgent}
        return tuple([key for key in read if key not in self.read])

    def awaits_any(self, keys: dict[Key, None]) -> bool:
        return not (
            keys.keys().isdisjoint(self.in_flight or ()) and keys.keys().isdisjoint(self.urgent.keys())
        )


class LedgerReplication:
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
        self.enough = 1 if etcd_copies else COPIES  # holders
        self.wake_at = alone_from or math.inf  # when to `send` again
        self._open: dict[Key, _Write] = {}
        self.to_release: dict[str, dict[Key, None]] = {}  # nodes that are no holders, and their rows
        self._release_at: dict[str, float] = {}  # of those that have been told: when to tell them again

    @property
    def needed(self) -> int:
        """How many disks must have a row for it to be safe."""
        return 1 if len(self._members) == 1 and not self._alone_from else self.enough

    def problems(self) -> dict[str, str]:
        return {name: holder.problem for name, holder in self.holders.items() if holder.problem}

    def is_stuck(self) -> bool:
        """Whether too few nodes can write for anything to be accepted."""
        if not (problems := self.problems()):
            return False
        return bool(self.etcd_copies) or len(self._members) - len(problems) < min(COPIES, len(self._members))

    def lacking_room(self, service: str) -> list[str]:
        """The holders on which the service's results have used up their room, if too few others have any."""
        full = [
            name for name, holder in self.holders.items() if service in holder.full and not holder.problem
        ]
        return full if full and len(self.holders) - len(self.problems()) - len(full) < self.needed else []

    def write(self, key: Key, then: OnSafe, synced: Collection[str] = ()) -> None:
        """Calls back once the task's row, as it is now or later, is safe. Some nodes may have `synced` it."""
        earlier = self._open.get(key)
        self._open[key] = _Write([*earlier.then, then] if earlier else [then], set(synced))
        for holder in self.holders.values():
            holder.urgent[key] = None

    def give_up(self, key: Key) -> list[str]:
        """A safe result can no longer be sent. Returns the holders that were yet to get it."""
        lacking = []
        for name, holder in self.holders.items():
            if key in holder.urgent or key in holder.backlog:
                lacking.append(name)
                if key not in holder.unfinished and key not in self._open:  # so it has no row to drop
                    holder.urgent.pop(key, None)
                    holder.backlog.pop(key, None)
        return lacking

    def mark_read(self, key: Key) -> None:
        """A holder that misses this keeps the payload for longer."""
        for holder in self.holders.values():
            if not holder.problem and len(holder.read) < limits.WAITING_TASKS:
                holder.read[key] = None

    def copy(self, name: str, rows: tuple[Row, ...]) -> None:
        self.holders[name].copies = rows

    def is_copying(self, name: str) -> bool:
        return name in self.holders and bool(self.holders[name].copies)

    def stop_copying(self) -> None:
        for holder in self.holders.values():
            holder.copies = ()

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

    def changed(self, key: Key) -> None:
        """Another coordinator's row of the task has taken the place of this one's."""
        if key in self._open:  # the row that was being written is now the lesser
            self.write(key, lambda copies: None)
        self.spread(key)

    def has_results(self, name: str) -> None:
        if name not in self.holders:
            self.to_release.setdefault(name, {})

    def joined(self, name: str) -> None:
        self._members[name] = None
        self.offering.add(name)
        self._appoint()

    def left(self, name: str) -> None:
        del self._members[name]
        self.offering.discard(name)
        self.to_release.pop(name, None)
        self._release_at.pop(name, None)
        self.holders.pop(name, None)
        self._appoint()
        self._settle(list(self._open))

    def offered(self, name: str, key: Key, *, news: bool, current: bool) -> None:
        """A node has a row of this task: one that changed the coordinator's, or is the same, or neither."""
        write = self._open.get(key)
        # An unfinished row that is being written may have been overtaken since, as by a voter's answer.
        if news or (write and write.row and not write.row.number):
            self.changed(key)
        elif write:
            self.spread(key)
        if (holder := self.holders.get(name)) is None:
            self.to_release.setdefault(name, {})[key] = None
            return
        holder.unfinished.add(key)
        if current:
            holder.backlog.pop(key, None)
        else:
            holder.backlog[key] = None

    def committed(self, name: str, answer: Committed, now: float) -> None:
        holder = self.holders.get(name)
        if holder is None or holder.in_flight is None or answer.number != holder.number:
            return
        sent, writes = holder.in_flight, holder.writes
        holder.in_flight, holder.writes, holder.catching_up = None, {}, False
        holder.problem, holder.full, holder.retry_at = answer.problem, answer.full, now + _ROOM_S
        holder.is_prompt = now - holder.sent_at < _PROMPT_S and not answer.problem
        if holder.copies is holder.copies_sent and not answer.problem:
            holder.copies = ()
        holder.copies_sent = ()
        if answer.problem:
            holder.retry_at = now + RETRY_S
            for key in sent:
                (holder.urgent if key in writes else holder.backlog)[key] = None
            holder.unfinished.update(holder.ended)
            self._appoint()
            return
        for write in writes.values():
            write.synced.add(name)
        self._settle(writes)

    def send(self, now: float, may_gather: Callable[[float], bool] = lambda now: False) -> None:
        """Call after each event."""
        if self._alone_from and now >= self._alone_from:
            self._alone_from = 0.0
            self._settle(list(self._open))
        self.wake_at = self._alone_from or math.inf
        for one in self.holders.values():
            if one.in_flight is None and (
                one.urgent or one.backlog or one.copies or one.read or one.problem or one.full
            ):
                self._send_due(now, may_gather)
                break

    def _send_due(self, now: float, may_gather: Callable[[float], bool]) -> None:
        # No write waits for a third holder while the first two are prompt, so its commits may grow.
        prompt, prompt_until = 0, math.inf
        for name, holder in self.holders.items():
            has_news = holder.urgent or holder.backlog or holder.copies or holder.read
            will_retry = holder.problem or holder.full
            is_due = (has_news and not holder.problem) or (will_retry and now >= holder.retry_at)
            if is_due and holder.in_flight is None and name not in self.offering:
                until = holder.sent_at
                if prompt >= self.enough and not (holder.backlog or holder.copies):
                    until = min(until + _THIRD_GATHER_S, prompt_until)
                if until <= now < holder.sent_at + GATHER_S and may_gather(now):
                    until = holder.sent_at + GATHER_S
                if now < until:
                    self.wake_at = min(self.wake_at, until)
                else:
                    self._emit(Send(name, self._next_commit(holder, now)))
            if will_retry and holder.in_flight is None:
                self.wake_at = min(self.wake_at, holder.retry_at)
            if holder.is_prompt:
                prompt += 1
                if holder.in_flight is not None:
                    prompt_until = min(prompt_until, holder.sent_at + _PROMPT_S)

    def release(self, may_release: Callable[[str], bool], now: float) -> list[str]:
        """Tells nodes that are no holders to empty their ledgers once the holders have caught up."""
        healthy = {name: holder for name, holder in self.holders.items() if not holder.problem}
        if len(healthy) < self.enough or not self.offering.isdisjoint(healthy):
            return []
        if any(holder.backlog or holder.catching_up for holder in healthy.values()):
            return []
        released = []
        for name in filter(may_release, sorted(self.to_release.keys() - self.offering)):
            # A former holder's row may have been counted as a copy, in place of a slow holder's.
            is_due = now >= self._release_at.get(name, now)
            if is_due and not any(holder.awaits_any(self.to_release[name]) for holder in healthy.values()):
                self._release_at[name] = math.inf
                self._emit(Send(name, Release()))
                released.append(name)
        return released

    def released(self, name: str, answer: Released, now: float) -> None:
        if answer.problem:
            self._release_at[name] = now + _ROOM_S
        else:
            self.to_release.pop(name, None)

    def _next_commit(self, holder: _Holder, now: float) -> Commit:
        sent: list[Key] = []
        rows, drops, size_bytes, holder.ended = [], [], 0, []
        for keys in (holder.urgent, holder.backlog):
            earlier = len(sent)
            for key in list(islice(keys, _GROUP_ROWS)) if keys else ():
                if size_bytes >= _GROUP_BYTES:
                    break
                del keys[key]
                sent.append(key)
                if write := self._open.get(key):
                    holder.writes[key] = write
                    row = write.row = write.row or self._row_of(key, now)
                else:
                    row = self._row_of(key, now)
                if row and not row.number:
                    holder.unfinished.add(key)
                elif key in holder.unfinished:
                    holder.unfinished.remove(key)
                    holder.ended.append(key)
                if row:
                    rows.append(row)
                    size_bytes += row.size_bytes if row.payload else len(row.body)
                else:
                    drops.append(key)
            holder.catching_up = len(sent) > earlier  # the backlog's turn is the last
        holder.number += 1
        holder.in_flight, holder.sent_at, holder.copies_sent = sent, now, holder.copies
        return Commit(holder.number, tuple(rows), tuple(drops), holder.copies, holder.take_read())

    def _settle(self, keys: Iterable[Key]) -> None:
        needed = self.needed
        for key in keys:
            write = self._open.get(key)
            # A coordinator that is left alone must be able to read back what it calls safe.
            if write and len(write.synced) >= needed and not write.synced.isdisjoint(self.holders):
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
                offered = self.to_release.pop(name, {})
                backlog = dict.fromkeys(self._all_keys()) | offered
                self.holders[name] = _Holder(backlog, dict.fromkeys(self._open), set(offered))
