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
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from edgesched._protocol.wire import Row
from edgesched._spec import limits
from edgesched._state_dir import StateError, sync_path, too_new
from edgesched_agent.node.warnings import Warn, log_only
from edgesched_agent.storage.ledger_check import examine
from edgesched_agent.storage.record_store import damaged_name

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
T = TypeVar("T")

# `at` is by the ledger's own clock, which counts only the time that its agent has run. So no wall clock
# is trusted, and a result never expires early.
_SCHEMA = f"""
BEGIN;
CREATE TABLE tasks (
    service TEXT NOT NULL, id TEXT NOT NULL, rank BLOB NOT NULL, at REAL NOT NULL, body BLOB NOT NULL,
    checksum INTEGER NOT NULL, UNIQUE (service, id)
);
CREATE TABLE clock (seconds REAL NOT NULL);
INSERT INTO clock VALUES (0);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_SELECT = "SELECT rowid, service, id, rank, at, body, checksum FROM tasks WHERE rowid > ? ORDER BY rowid"
_REPLACING = (
    "ON CONFLICT (service, id) DO UPDATE SET "
    "rank = excluded.rank, at = excluded.at, body = excluded.body, checksum = excluded.checksum"
)
# SQLite's complaint may quote a damaged schema, which Python then fails to decode.
_SQLITE_ERRORS = (sqlite3.DatabaseError, UnicodeDecodeError)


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

    async def open(self) -> str | None:
        """Checks the whole file, and returns why it cannot be used. Raises StateError for a newer format."""
        try:
            with contextlib.suppress(LedgerDamaged):  # it has been replaced
                await self._do(self._verify, patient=True)
        except LedgerUnwritable as error:
            return f"cannot open its ledger: {error}"
        return None

    async def rows(self) -> AsyncIterator[Row]:
        after: int | None = 0
        while after is not None:
            rows, after = await self.page(after)
            for row in rows:
                yield row

    async def page(self, after: int) -> tuple[list[Row], int | None]:
        """Some rows, and where the next page starts, if there is one. The first starts at 0."""
        if not (self._db or self._unsalvaged.exists() or (self._path.exists() and self._path.stat().st_size)):
            return [], None  # it could not be made
        return await self._do(lambda db: self._page(db, after))

    async def commit(self, rows: Sequence[Row], drops: Sequence[tuple[str, str]]) -> None:
        """Returns once it is synced to disk."""
        await self._do(lambda db: self._commit(db, rows, drops))

    async def clear(self) -> None:
        await self._do(lambda db: db.executescript("DELETE FROM tasks; PRAGMA incremental_vacuum;"))

    async def close(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._disconnect)
        self._thread.shutdown()

    async def _do(self, work: Callable[[sqlite3.Connection], T], *, patient: bool = False) -> T:
        hung = LedgerUnwritable(f"the disk has not answered for {HUNG_S:g} s")
        if self._overdue and not self._overdue.done():
            raise hung
        job = self._thread.submit(self._guarded, work)
        try:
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
            except _SQLITE_ERRORS as error:
                # A full disk, an I/O error and the like have their own codes. The rest mean damage.
                if isinstance(error, sqlite3.OperationalError) and _code(error) != sqlite3.SQLITE_ERROR:
                    raise
                self._disconnect()
                self._cause = " ".join(str(error).split())[:200]
                # With a salvage under way, this file has nothing that the earlier one lacks.
                _move(self._path, damaged_name(self._path) if self._unsalvaged.exists() else self._unsalvaged)
                raise LedgerDamaged(self._salvage(self._connect())) from None
        except (sqlite3.Error, OSError) as error:
            full = _code(error) == sqlite3.SQLITE_FULL or getattr(error, "errno", None) == errno.ENOSPC
            raise LedgerUnwritable("the disk is full" if full else str(error)) from None

    def _sound_db(self) -> sqlite3.Connection:
        if self._db:
            return self._db
        db = self._connect()
        if self._unsalvaged.exists():  # a full disk or a power cut came in between
            raise LedgerDamaged(self._salvage(db))
        return db

    def _connect(self) -> sqlite3.Connection:
        stored_format, log_is_damaged = examine(self._path)
        if stored_format > FORMAT:
            raise StateError(too_new(self._path, stored_format, FORMAT))
        if log_is_damaged:
            raise sqlite3.DatabaseError("its write-ahead log fails a checksum")
        os.close(os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600))
        db = sqlite3.connect(self._path, isolation_level=None)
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
                db.executescript(_SCHEMA)
                sync_path(self._path.parent)
            (seconds,) = db.execute("SELECT coalesce(max(seconds), 0) FROM clock").fetchone()
            if not isinstance(seconds, int | float):
                raise sqlite3.DatabaseError("its clock is not a number")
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
        if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)
        after: int | None = 0
        while after is not None:
            _, after = self._page(db, after)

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

    def _commit(self, db: sqlite3.Connection, rows: Sequence[Row], drops: Sequence[tuple[str, str]]) -> None:
        """In few statements: around each, this thread and the loop's trade the interpreter several times."""
        now = self._clock()
        with db:
            db.execute("BEGIN")
            if self._clock_saved_s == -math.inf:  # the first write: until then, a full disk can be read
                db.execute(f"PRAGMA user_version = {FORMAT}")
            for start in range(0, len(drops), _STATEMENT_ROWS):
                keys = drops[start : start + _STATEMENT_ROWS]
                matches = " OR ".join(["service = ? AND id = ?"] * len(keys))
                db.execute(f"DELETE FROM tasks WHERE {matches}", list(chain.from_iterable(keys)))
            for start in range(0, len(rows), _STATEMENT_ROWS):
                _insert(db, rows[start : start + _STATEMENT_ROWS], now)
            if now - self._clock_saved_s >= _CLOCK_STEP_S:
                db.execute("UPDATE clock SET seconds = ?", (now,))
        if now - self._clock_saved_s >= _CLOCK_STEP_S:
            self._clock_saved_s = now

    def _salvage(self, db: sqlite3.Connection) -> str:
        """Nothing else is written until this has succeeded, so it can start over at any point."""
        try:
            for rows in _sound_rows(self._unsalvaged):
                self._commit(db, rows, ())
            (saved,) = db.execute("SELECT count(*) FROM tasks").fetchone()
            Path(f"{self._unsalvaged}-shm").unlink(missing_ok=True)
            _move(self._unsalvaged, aside := damaged_name(self._path))
        except BaseException:
            self._disconnect()
            raise
        return f"the ledger was damaged ({self._cause}); {saved} tasks were saved, and it is now {aside.name}"


def _insert(db: sqlite3.Connection, rows: Sequence[Row], now: float) -> None:
    if len(rows) > 1 and sum([len(row.body) for row in rows]) > _STATEMENT_BYTES:
        for row in rows:
            _insert(db, [row], now)
        return
    values = [(row.service, row.id, row.rank, now - row.age_s, row.body, _checksum(row)) for row in rows]
    places = ", ".join(["(?, ?, ?, ?, ?, ?)"] * len(values))
    db.execute(f"INSERT INTO tasks VALUES {places} {_REPLACING}", list(chain.from_iterable(values)))


def _move(database: Path, to: Path) -> None:
    for suffix in ("", "-wal"):
        with contextlib.suppress(FileNotFoundError):
            Path(f"{database}{suffix}").replace(f"{to}{suffix}")
    sync_path(to.parent)


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)) & 0xFF


def _checksum(row: Row) -> int:
    return zlib.crc32(row.body, zlib.crc32(f"{row.service}/{row.id}".encode() + row.rank))


def _checked(cursor: sqlite3.Cursor, now: float) -> Iterator[tuple[int, Row | None]]:
    for number, service, task_id, rank, at, body, checksum in cursor:
        try:
            row = Row(service, task_id, rank, max(0.0, now - at), body)
            yield number, row if _checksum(row) == checksum else None
        except TypeError:  # damage changed a column's type
            yield number, None


def _sound_rows(path: Path) -> Iterator[list[Row]]:
    """From the start up to a page that cannot be read, then from the end. For retention they count as new."""
    rows: list[Row] = []
    for query in (_SELECT, f"{_SELECT} DESC"):
        try:
            with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
                db.text_factory = lambda text: text.decode(errors="replace")
                for _, row in _checked(db.execute(query, (0,)), -math.inf):
                    rows += [row] if row else []
                    if len(rows) >= 100:
                        yield rows
                        rows = []
            break
        except _SQLITE_ERRORS as error:
            # Even to read, SQLite makes an index file.
            if _code(error) == sqlite3.SQLITE_IOERR and shutil.disk_usage(path.parent).free < limits.MIB:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
            log.warning("cannot read further in %s: %s", path, error)
    yield rows
