"""What outlives an agent: its ledger, its records and its stored data."""

import math
from collections.abc import Callable

from edgesched._protocol.data import Holding
from edgesched._protocol.records import Record
from edgesched._protocol.wire import Commit, Committed, Release, Released, Row
from edgesched_coordinator.ledger.clashes import other_key
from edgesched_coordinator.ledger.rows import Key, read
from edgesched_coordinator.node.ledger_holder import (
    DiskJob,
    Effect,
    LedgerHolder,
    Read,
    ReadPage,
    Reopen,
    Write,
)
from edgesched_coordinator.usage.records import USAGE_SERVICE
from tests.simulator.timeline import Process, Timeline
from tests.support.memory_ledger import MemoryLedger

TWIN = "twin"  # the id that clients give to different tasks


def identity(key: Key, fingerprint: bytes) -> Key:
    """What checks know a task by, whether or not it has been renamed."""
    return other_key((key[0], TWIN), fingerprint) if key[1].startswith(TWIN) else key


def identity_of(row: Row) -> Key:
    key = (row.service, row.id)
    return identity(key, read(row).fingerprint) if row.id.startswith(TWIN) else key


class Disk:
    def __init__(self, timeline: Timeline, name: str) -> None:
        self.name = name
        self.ledger = MemoryLedger()  # what is synced
        self.ledger.answer_keys = timeline.random.choice((2, 100))
        self.rows: dict[Key, Row] = {}  # the greatest that it has of each task, by `identity`
        self.failed_at = -math.inf  # when it last could not be read
        self.records: tuple[Record, ...] = ()
        self.epoch = 0
        self.holdings: dict[str, Holding] = {}
        self.stamps_s: dict[str, float] = {}  # of those holdings, by the store's clock
        self.logs: dict[tuple[int, int], str] = {}  # the nodes that they came from
        self.is_real = True
        self.full = False
        self.failing = False  # every read and write is an I/O error
        self.damage: Callable[[], None] | None = None  # what the next use of the ledger will find
        self.sync_s = self.usual_sync_s = timeline.random.choice((0.001, 0.005, 0.04))
        self.clock_s = 0.0  # counts only the time that an agent has run, as of the last commit
        self.held: list[Callable[[], None]] | None = None  # while a scenario holds it: the work that waits

    def index(self) -> dict[Key, Row | None]:
        """Brings `rows` up to date. Returns those that have changed, as they were."""
        before, rows = self.rows, {}
        for row, _ in (*self.ledger.tasks.values(), *self.ledger.results.values()):
            if row.service != USAGE_SERVICE and (
                (key := identity_of(row)) not in rows or row.rank > rows[key].rank
            ):
                rows[key] = row
        self.rows = rows
        return {key: before.get(key) for key in rows | before if before.get(key) is not rows.get(key)}


OnChange = Callable[[Disk, dict[Key, Row | None], bool], None]  # the rows as they were; whether by a release


class Ledger:
    """An agent's open ledger file. One thread does the work, in the order asked."""

    def __init__(self, process: Process, disk: Disk, on_change: OnChange) -> None:
        self._process = process
        self._disk = disk
        self._on_change = on_change
        self._offset_s = disk.clock_s - process.now
        self._free_at = 0.0
        self._unsynced: list[Commit | Release] = []
        self._page_rows = process.timeline.random.choice((3, 100))

    def do(self, job: DiskJob, holder: LedgerHolder, then: Callable[[list[Effect]], None]) -> None:
        """Tells the holder how the job went, and calls back with what it says to that."""
        takes_s = self._disk.sync_s
        if isinstance(job, Write):
            self._unsynced.append(job.request)
        self._in_turn(takes_s if isinstance(job, Write) else takes_s / 4, lambda: then(self._do(job, holder)))

    def crash(self) -> None:
        """The write under way may have reached the disk. Those behind it have not."""
        timeline = self._process.timeline
        if self._unsynced and not (self._disk.full or self._disk.failing) and timeline.chance(0.3):
            self._apply(self._unsynced.pop(0))
        if self._unsynced:
            timeline.note("unsynced write dropped", self._disk.name)

    def _in_turn(self, takes_s: float, work: Callable[..., None], *args: object) -> None:
        timeline = self._process.timeline
        self._free_at = max(self._free_at, timeline.now) + takes_s * (0.5 + timeline.random.random())
        timeline.at(self._free_at, self._process, self._unless_held, work, *args)

    def _unless_held(self, work: Callable[..., None], *args: object) -> None:
        if self._disk.held is None:
            work(*args)
        else:
            self._disk.held.append(lambda: self._process.after(0.0, work, *args))

    def _do(self, job: DiskJob, holder: LedgerHolder) -> list[Effect]:
        disk, now, is_write = self._disk, self._process.now, isinstance(job, Write)
        if is_write:
            request = self._unsynced.pop(0)
        if disk.failing:
            disk.failed_at = self._process.timeline.now
        if isinstance(job, Reopen):
            return holder.reopened("cannot open its ledger: disk I/O error" if disk.failing else None, now)
        if disk.failing or (disk.full and is_write):
            self._process.timeline.note("write failed" if is_write else "read failed", disk.name)
            return holder.failed("disk I/O error" if disk.failing else "the disk is full", now)
        if disk.damage:
            self._process.timeline.note("ledger salvaged", disk.name)
            disk.damage()
            disk.damage = None
            return holder.damaged()
        if is_write:
            return holder.written(self._apply(request))
        if isinstance(job, Read):
            self._process.timeline.counts[f"asked {type(job.query.question).__name__}"] += 1
            return holder.found(disk.ledger.answer(job.query, now + self._offset_s))
        if not isinstance(job, ReadPage):
            disk.ledger.tidy(now + self._offset_s)
            return holder.tidied(False)
        end = job.start + self._page_rows
        rows = disk.ledger.offer(now + self._offset_s)[job.start : end]
        return holder.read(rows, end if len(rows) == self._page_rows else None, bool(disk.ledger.results))

    def _apply(self, request: Commit | Release) -> Committed | Released:
        disk, counts = self._disk, self._process.timeline.counts
        if isinstance(request, Release):
            disk.ledger.clear()
            answer = Released()
        else:
            disk.clock_s = self._process.now + self._offset_s
            answer = disk.ledger.commit(request, disk.clock_s)
            counts["usage written"] += any(row.service == USAGE_SERVICE for row in request.rows)
            counts["result copied"] += len(request.copies)
        self._on_change(disk, disk.index(), isinstance(request, Release))
        return answer
