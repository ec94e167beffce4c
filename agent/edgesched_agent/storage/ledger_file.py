"""This node's copy of the ledger, in SQLite. All its I/O happens on one thread, in the order asked."""

import asyncio
import contextlib
import errno
import logging
import math
import os
import shutil
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from edgesched._protocol.wire import Commit, Committed, Found, Query, Row
from edgesched._spec import limits
from edgesched._state_dir import sync_path
from edgesched_agent.node.warnings import Warn, log_only
from edgesched_agent.storage import result_tables
from edgesched_agent.storage.record_store import damaged_name
from edgesched_agent.storage.result_tables import checksum
from edgesched_agent.storage.sqlite_files import SQLITE_ERRORS, connect, error_code, is_damage, move

log = logging.getLogger(__name__)

LEDGER_FILE = "ledger.sqlite"
FORMAT = 2
_UNSALVAGED_FILE = "ledger-damaged.sqlite"  # it gets a number once its rows are in the new ledger
HUNG_S = 5.0
_PAGE_ROWS = 2000
_PAGE_BYTES = limits.MIB
_STATEMENT_ROWS = 32
_STATEMENT_BYTES = 64 * limits.KIB  # each cached statement keeps a copy of its last values
_CLOCK_STEP_S = 1.0  # it is saved no more often, as that writes another page
_CHECKED_SEGMENTS = 32  # the newest, at the start. The other results are checked as they are read
_CHECKED_BYTES = 64 * limits.MIB  # a smaller file is checked whole
_RESERVE_BYTES = 16 * limits.MIB  # of the disk, that a large ledger leaves: even a delete needs room
_IDLE_PAGES = 4096  # of a file that has shrunk, which are kept for use again
T = TypeVar("T")

# `tasks` has the unfinished tasks and the usage records. In format 1 it had the results too, and those are
# offered like the rest, which makes the coordinator store them as results.
# `at` is by the ledger's own clock, which counts only the time that its agent has run. So no wall clock
# is trusted, and a result never expires early.
_SCHEMA = """
CREATE TABLE tasks (
    service TEXT NOT NULL, id TEXT NOT NULL, rank BLOB NOT NULL, at REAL NOT NULL, body BLOB NOT NULL,
    checksum INTEGER NOT NULL, UNIQUE (service, id)
);
CREATE TABLE clock (seconds REAL NOT NULL);
INSERT INTO clock VALUES (0);
"""
_SELECT = "SELECT rowid, service, id, rank, at, body, checksum FROM tasks WHERE rowid > ? ORDER BY rowid"
_REPLACING = (
    "ON CONFLICT (service, id) DO UPDATE SET "
    "rank = excluded.rank, at = excluded.at, body = excluded.body, checksum = excluded.checksum"
)


class LedgerDamaged(Exception):
    """The file was set aside, and a new one has what could be read of it. Offer the ledger again."""


class LedgerUnwritable(Exception):
    pass


class LedgerFile:
    def __init__(self, folder: Path, warn: Warn = log_only) -> None:
        self._warn = warn
        self._path = folder / LEDGER_FILE
        self._unsalvaged = folder / _UNSALVAGED_FILE
        self._cause = "before this start"
        self._thread = ThreadPoolExecutor(1, "ledger")
        self._overdue: Future[Any] | None = None
        self._db: sqlite3.Connection | None = None
        self._clock_offset_s = -time.monotonic()
        self._clock_saved_s = -math.inf
        self._has_result_tables = False  # a file of format 1 gets them with its first write
        self._full: tuple[str, ...] = ()

    async def open(self) -> str | None:
        """Checks the file, and returns why it cannot be used. Raises StateError for a newer format."""
        try:
            with contextlib.suppress(LedgerDamaged):  # it has been replaced
                await self._do(self._verify, patient=True)
        except LedgerUnwritable as error:
            return f"cannot open its ledger: {error}"
        return None

    async def rows(self) -> AsyncIterator[Row]:
        after: int | None = 0
        while after is not None:
            rows, after, _ = await self.page(after)
            for row in rows:
                yield row

    async def page(self, after: int) -> tuple[list[Row], int | None, bool]:
        """Some rows to offer; where the next page starts, if anywhere; and whether there are results."""
        if not (self._db or self._unsalvaged.exists() or (self._path.exists() and self._path.stat().st_size)):
            return [], None, False  # it could not be made
        rows, start, has_results = await self._do(lambda db: (*self._page(db, after), self._has_results(db)))
        # This node's coordinator keeps them all, and frees each as it decodes it. glibc has a heap for each
        # thread, so only a copy made on this one leaves room that the decoded task can take.
        return [replace(row, body=bytes(memoryview(row.body))) for row in rows], start, has_results

    async def commit(self, commit: Commit) -> Committed:
        """Returns once it is synced to disk."""
        return await self._do(lambda db: self._commit(db, commit))

    async def answer(self, query: Query) -> Found:
        def read(db: sqlite3.Connection) -> Found:
            if self._has_result_tables:
                return result_tables.answer(db, query, self._clock())
            return Found(query.number, answered=limits.LOOKED_UP_KEYS)

        return await self._do(read)

    async def tidy(self) -> bool:
        """Drops some results whose time is up, or shrinks the file. Returns whether there may be more."""
        return self._has_result_tables and await self._do(self._tidy)

    async def clear(self) -> None:
        def drop_all(db: sqlite3.Connection) -> None:
            tables = "".join(f"DROP TABLE IF EXISTS {name};" for name in result_tables.TABLES)
            _run_script(db, f"DELETE FROM tasks; {tables}")
            self._has_result_tables, self._full = False, ()
            db.executescript("PRAGMA incremental_vacuum")

        await self._do(drop_all, patient=True)

    async def close(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._disconnect)
        self._thread.shutdown()

    async def _do(self, work: Callable[[sqlite3.Connection], T], *, patient: bool = False) -> T:
        hung = LedgerUnwritable(f"the disk has not answered for {HUNG_S:g} s")
        if self._overdue and not self._overdue.done():
            raise hung
        try:
            if late := self._overdue:  # no one waited to hear of any damage that it found
                self._overdue = None
                if isinstance(damage := late.exception(), LedgerDamaged):
                    raise damage
            job = self._thread.submit(self._guarded, work)
            async with asyncio.timeout(None if patient else HUNG_S):
                return await asyncio.wrap_future(job)
        except TimeoutError:
            self._overdue = job
            raise hung from None
        except LedgerDamaged as error:
            self._warn("ledger", str(error))
            raise

    def _guarded(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            try:
                return work(self._sound_db())
            except SQLITE_ERRORS as error:
                if not is_damage(error):
                    raise
                self._disconnect()
                self._cause = " ".join(str(error).split())[:200]
                # With a salvage under way, this file has nothing that the earlier one lacks.
                move(self._path, damaged_name(self._path) if self._unsalvaged.exists() else self._unsalvaged)
                raise LedgerDamaged(self._salvage(self._connect())) from None
        except (sqlite3.Error, OSError) as error:
            full = error_code(error) == sqlite3.SQLITE_FULL or getattr(error, "errno", None) == errno.ENOSPC
            raise LedgerUnwritable("the disk is full" if full else str(error)) from None

    def _sound_db(self) -> sqlite3.Connection:
        if self._db:
            return self._db
        db = self._connect()
        if self._unsalvaged.exists():  # a full disk or a power cut came in between
            raise LedgerDamaged(self._salvage(db))
        return db

    def _connect(self) -> sqlite3.Connection:
        db = connect(self._path, FORMAT)
        try:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")  # so WAL needs no shared-memory file
            (found,) = db.execute("PRAGMA user_version").fetchone()
            if found == 0:
                db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = FULL")
            db.execute(f"PRAGMA journal_size_limit = {8 * limits.MIB}")
            db.execute("PRAGMA cache_size = -512")
            db.execute("PRAGMA temp_store = MEMORY")  # a statement of many rows has a journal of its own
            if found == 0:
                _run_script(db, _SCHEMA + result_tables.SCHEMA)
                sync_path(self._path.parent)
            (seconds,) = db.execute("SELECT coalesce(max(seconds), 0) FROM clock").fetchone()
            if not isinstance(seconds, int | float):
                raise sqlite3.DatabaseError("its clock is not a number")
            self._has_result_tables = bool(db.execute("PRAGMA table_info(results)").fetchall())
        except BaseException:
            db.close()
            raise
        self._db, self._clock_offset_s, self._clock_saved_s = db, seconds - time.monotonic(), -math.inf
        return db

    def _disconnect(self) -> None:
        if self._db:
            self._db.close()
            self._db = None

    def _clock(self) -> float:
        return time.monotonic() + self._clock_offset_s

    def _verify(self, db: sqlite3.Connection) -> None:
        """In a time that does not grow with the results."""
        query = "SELECT DISTINCT segment FROM segments ORDER BY at DESC LIMIT ?"
        segments = db.execute(query, (_CHECKED_SEGMENTS,)).fetchall() if self._has_result_tables else []
        is_small = len(segments) < _CHECKED_SEGMENTS and self._path.stat().st_size < _CHECKED_BYTES
        if (verdict := db.execute(f"PRAGMA quick_check({1 if is_small else 'tasks'})").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)
        after: int | None = 0
        while after is not None:
            _, after = self._page(db, after)
        for (segment,) in segments:
            result_tables.check(db, segment, whole=is_small)

    def _has_results(self, db: sqlite3.Connection) -> bool:
        return self._has_result_tables and bool(db.execute("SELECT 1 FROM segments LIMIT 1").fetchone())

    def _page(self, db: sqlite3.Connection, after: int) -> tuple[list[Row], int | None]:
        rows, size_bytes = [], 0
        with contextlib.closing(db.execute(_SELECT, (after,))) as cursor:
            for number, row in _checked(cursor, self._clock()):
                if row is None:
                    raise sqlite3.DatabaseError("a row fails its checksum")
                rows.append(row)
                size_bytes += len(row.body)
                if len(rows) >= _PAGE_ROWS or size_bytes >= _PAGE_BYTES:
                    return rows, number
        return rows, None

    def _commit(self, db: sqlite3.Connection, commit: Commit) -> Committed:
        """In few statements: around each, this thread and the loop's trade the interpreter several times."""
        if not self._has_result_tables:  # until the first write, a full disk can be read
            _run_script(db, result_tables.SCHEMA)
            self._has_result_tables = True
        now, ended = self._clock(), [row for row in commit.rows if row.number]
        drops, results = [*commit.drops, *[(row.service, row.id) for row in ended]], [*ended, *commit.copies]
        is_due = now - self._clock_saved_s >= _CLOCK_STEP_S
        with db:
            db.execute("BEGIN")
            for start in range(0, len(drops), _STATEMENT_ROWS):
                keys = drops[start : start + _STATEMENT_ROWS]
                matches = " OR ".join(["service = ? AND id = ?"] * len(keys))
                db.execute(f"DELETE FROM tasks WHERE {matches}", list(chain.from_iterable(keys)))
            for rows in _statements([row for row in commit.rows if not row.number]):
                _insert(db, rows, now)
            for rows in _statements(results):
                result_tables.insert(db, rows, now)
            if commit.read:
                result_tables.mark_read(db, commit.read)
            if is_due or commit.read or any(row.payload for row in results):
                self._full = result_tables.make_room(db, self._free_bytes(db))
            if is_due:
                db.execute("UPDATE clock SET seconds = ?", (now,))
        if is_due:
            self._clock_saved_s = now
        return Committed(commit.number, None, self._full, result_tables.clashes(db, commit.copies))

    def _free_bytes(self, db: sqlite3.Connection) -> int:
        """On the disk and in the file. Raises OSError if the ledger has filled the disk to its reserve."""
        query = "SELECT * FROM pragma_page_size, pragma_page_count, pragma_freelist_count"
        page_bytes, pages, free_pages = db.execute(query).fetchone()
        free_bytes: int = shutil.disk_usage(self._path.parent).free + page_bytes * free_pages
        if free_bytes < _RESERVE_BYTES < page_bytes * pages // 4:
            self._clock_saved_s = -math.inf  # so that the next commit looks again
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return free_bytes

    def _tidy(self, db: sqlite3.Connection) -> bool:
        with db:
            db.execute("BEGIN")
            if result_tables.expire(db, self._clock()):
                return True
        if is_slack := bool(db.execute("PRAGMA freelist_count").fetchone()[0] > 2 * _IDLE_PAGES):
            db.executescript(f"PRAGMA incremental_vacuum({_IDLE_PAGES})")
        return is_slack

    def _salvage(self, db: sqlite3.Connection) -> str:
        """Nothing else is written until this has succeeded, so it can start over at any point."""
        try:
            for rows in _sound_rows(self._unsalvaged, _SELECT, _task_rows):
                self._commit(db, Commit(0, rows, ()))
            for rows in _sound_rows(self._unsalvaged, result_tables.SELECT_ALL, result_tables.sound_rows):
                self._commit(db, Commit(0, (), (), rows))
            query = "SELECT count(*) + (SELECT count(*) FROM results) FROM tasks"
            (saved,) = db.execute(query).fetchone()
            Path(f"{self._unsalvaged}-shm").unlink(missing_ok=True)
            move(self._unsalvaged, aside := damaged_name(self._path))
        except BaseException:
            self._disconnect()
            raise
        return f"the ledger was damaged ({self._cause}); {saved} tasks were saved, and it is now {aside.name}"


def _run_script(db: sqlite3.Connection, statements: str) -> None:
    """As one transaction, which leaves the file in today's format."""
    with db:
        db.executescript(f"BEGIN; {statements} PRAGMA user_version = {FORMAT};")


def _statements(rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
    """The rows in groups, each for one statement."""
    for start in range(0, len(rows), _STATEMENT_ROWS):
        group = rows[start : start + _STATEMENT_ROWS]
        if sum([len(row.body) for row in group]) > _STATEMENT_BYTES:
            yield from ([row] for row in group)
        else:
            yield group


def _insert(db: sqlite3.Connection, rows: Sequence[Row], now: float) -> None:
    values = [(row.service, row.id, row.rank, now - row.age_s, row.body, checksum(row)) for row in rows]
    places = ", ".join(["(?, ?, ?, ?, ?, ?)"] * len(values))
    db.execute(f"INSERT INTO tasks VALUES {places} {_REPLACING}", list(chain.from_iterable(values)))


def _checked(cursor: sqlite3.Cursor, now: float) -> Iterator[tuple[int, Row | None]]:
    for number, service, task_id, rank, at, body, stated in cursor:
        try:
            row = Row(service, task_id, rank, max(0.0, now - at), body)
            yield number, row if checksum(row) == stated else None
        except TypeError:  # damage changed a column's type
            yield number, None


def _task_rows(cursor: sqlite3.Cursor, now: float) -> Iterator[Row]:
    return (row for _, row in _checked(cursor, now) if row)


def _sound_rows(
    path: Path, select: str, read: Callable[[sqlite3.Cursor, float], Iterator[Row]]
) -> Iterator[tuple[Row, ...]]:
    """From the start up to a page that cannot be read, then from the end. For retention they count as new."""
    rows: list[Row] = []
    size_bytes = 0
    for query in (select, f"{select} DESC"):
        try:
            with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
                db.text_factory = lambda text: text.decode(errors="replace")
                for row in read(db.execute(query, (0,)), -math.inf):
                    rows.append(row)
                    if (size_bytes := size_bytes + row.size_bytes) >= _PAGE_BYTES:
                        yield tuple(rows)
                        rows, size_bytes = [], 0
            break
        except SQLITE_ERRORS as error:
            # Even to read, SQLite makes an index file.
            if error_code(error) == sqlite3.SQLITE_IOERR and shutil.disk_usage(path.parent).free < limits.MIB:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
            log.warning("cannot read further in %s: %s", path, error)
    yield tuple(rows)
