"""What outlives an agent: its ledger, its records and its stored data."""

from collections.abc import Callable

from edgesched._protocol.data import Holding
from edgesched._protocol.records import Record
from edgesched._protocol.wire import Commit, Release, Row
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.node.ledger_holder import DiskJob, Effect, LedgerHolder, ReadPage, Write
from edgesched_coordinator.usage.records import USAGE_SERVICE
from tests.simulator.timeline import Process, Timeline


class Disk:
    def __init__(self, timeline: Timeline, name: str) -> None:
        self.name = name
        self.rows: dict[Key, Row] = {}  # of tasks; synced ones only
        self.usage: dict[Key, Row] = {}  # the other rows, of which nothing is promised
        self.records: tuple[Record, ...] = ()
        self.epoch = 0
        self.holdings: dict[str, Holding] = {}
        self.full = False
        self.failing = False  # every read and write is an I/O error
        self.damage: Callable[[], None] | None = None  # what the next use of the ledger will find
        self.sync_s = self.usual_sync_s = timeline.random.choice((0.001, 0.005, 0.04))
        self.clock_s = 0.0  # counts only the time that an agent has run, as of the last commit
        self.stamps: dict[Key, float] = {}
        self.missed_release = False
        self.held: list[Callable[[], None]] | None = None  # while a scenario holds it: the work that waits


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
            disk.missed_release |= isinstance(request, Release)  # until it is applied
        if not isinstance(job, Write | ReadPage):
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
            self._apply(request)
            return holder.written()
        return holder.read(*self._read(job.start))

    def _read(self, start: int) -> tuple[tuple[Row, ...], int | None]:
        disk, now_s, end = self._disk, self._process.now + self._offset_s, start + self._page_rows
        rows = tuple(
            Row(row.service, row.id, row.rank, max(0.0, now_s - disk.stamps[key]), row.body)
            for key, row in list((disk.usage | disk.rows).items())[start:end]
        )
        return rows, end if len(rows) == self._page_rows else None

    def _apply(self, request: Commit | Release) -> None:
        disk = self._disk
        before: dict[Key, Row | None]
        if isinstance(request, Release):
            before, disk.rows, disk.usage, disk.missed_release = dict(disk.rows), {}, {}, False
        else:
            disk.clock_s = self._process.now + self._offset_s
            before = {}
            changes = [(key, None) for key in request.drops]
            changes += [((row.service, row.id), row) for row in request.rows]
            for key, row in changes:
                if key[0] == USAGE_SERVICE:
                    self._process.timeline.counts["usage written"] += 1
                    rows = disk.usage
                else:
                    before.setdefault(key, disk.rows.get(key))
                    rows = disk.rows
                if row is None:
                    rows.pop(key, None)
                else:
                    rows[key], disk.stamps[key] = row, disk.clock_s - row.age_s
        self._on_change(disk, before, isinstance(request, Release))
