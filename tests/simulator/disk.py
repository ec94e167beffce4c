"""What outlives an agent: its ledger, its records and its stored data."""

from collections.abc import Callable

from edgesched._protocol.data import Holding
from edgesched._protocol.records import Record
from edgesched._protocol.wire import Commit, Release, Row
from edgesched_coordinator.ledger.rows import Key
from tests.simulator.timeline import Process, Timeline


class Disk:
    def __init__(self, timeline: Timeline, name: str) -> None:
        self.name = name
        self.rows: dict[Key, Row] = {}  # synced ones only
        self.records: tuple[Record, ...] = ()
        self.epoch = 0
        self.holdings: dict[str, Holding] = {}
        self.full = False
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

    def page(self, start: int, then: Callable[[tuple[Row, ...], int | None], None]) -> None:
        self._in_turn(self._disk.sync_s / 4, self._read, start, then)

    def write(self, request: Commit | Release, then: Callable[[str | None], None]) -> None:
        self._unsynced.append(request)
        self._in_turn(self._disk.sync_s, self._sync, then)

    def crash(self) -> None:
        """The write under way may have reached the disk. Those behind it have not."""
        timeline = self._process.timeline
        if self._unsynced and not self._disk.full and timeline.chance(0.3):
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

    def _read(self, start: int, then: Callable[[tuple[Row, ...], int | None], None]) -> None:
        disk, now_s, end = self._disk, self._process.now + self._offset_s, start + self._page_rows
        rows = tuple(
            Row(row.service, row.id, row.rank, max(0.0, now_s - disk.stamps[key]), row.body)
            for key, row in list(disk.rows.items())[start:end]
        )
        then(rows, end if len(rows) == self._page_rows else None)

    def _sync(self, then: Callable[[str | None], None]) -> None:
        request = self._unsynced.pop(0)
        if self._disk.full:
            self._disk.missed_release |= isinstance(request, Release)
            self._process.timeline.note("write failed", self._disk.name)
            then("cannot write its ledger: the disk is full")
        else:
            self._apply(request)
            then(None)

    def _apply(self, request: Commit | Release) -> None:
        disk = self._disk
        before: dict[Key, Row | None]
        if isinstance(request, Release):
            before, disk.rows, disk.missed_release = dict(disk.rows), {}, False
        else:
            disk.clock_s = self._process.now + self._offset_s
            before = {key: disk.rows.pop(key, None) for key in request.drops}
            for row in request.rows:
                key = (row.service, row.id)
                before.setdefault(key, disk.rows.get(key))
                disk.rows[key], disk.stamps[key] = row, disk.clock_s - row.age_s
        self._on_change(disk, before, isinstance(request, Release))
