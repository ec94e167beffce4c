"""The claims that this node has granted, in SQLite. All its I/O happens on one thread, in the order asked.

A voter must never forget a grant. So nothing is saved of a damaged file: the new one has a new id, and tasks
that name the old one do without this node's vote.
"""

import asyncio
import contextlib
import logging
import math
import secrets
import sqlite3
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from edgesched._protocol.wire import Claim, Vote, Voted
from edgesched._spec import limits
from edgesched._state_dir import sync_path
from edgesched_agent.storage.ledger_file import HUNG_S
from edgesched_agent.storage.record_store import damaged_name
from edgesched_agent.storage.sqlite_files import SQLITE_ERRORS, connect, is_damage, move
from edgesched_coordinator.node import voter

log = logging.getLogger(__name__)

VOTES_FILE = "votes.sqlite"
FORMAT = 2
KEPT_GRANTS = 100_000  # whatever their age, since a command may run for weeks

# `at` counts only the time that its agent has run, so a grant never expires early.
_SCHEMA = """
BEGIN;
CREATE TABLE grants (
    service TEXT NOT NULL, fingerprint BLOB NOT NULL, at REAL NOT NULL, claim BLOB NOT NULL,
    checksum INTEGER NOT NULL, UNIQUE (service, fingerprint)
);
CREATE TABLE file (id TEXT NOT NULL);
INSERT INTO file VALUES ('{id}');
PRAGMA user_version = {format};
COMMIT;
"""
_EXPIRE = """
DELETE FROM grants WHERE rowid IN (SELECT rowid FROM grants ORDER BY rowid LIMIT ?)
AND rowid <= (SELECT max(rowid) FROM grants) - ? AND at < ?
"""
_decode = msgspec.msgpack.Decoder(Claim).decode


class VoteFile:
    def __init__(self, folder: Path) -> None:
        self.id = ""  # until the file has been read or made
        self._path = folder / VOTES_FILE
        self._thread = ThreadPoolExecutor(1, "votes")
        self._overdue: Future[Any] | None = None
        self._db: sqlite3.Connection | None = None
        self._opened_s = self._clock_offset_s = 0.0

    async def open(self) -> None:
        """Checks the whole file. If it cannot be used now, each vote tries again."""
        await asyncio.wrap_future(self._thread.submit(self._guarded, ()))

    async def cast(self, votes: Sequence[Vote]) -> list[Voted]:
        """Returns once the grants are synced to disk, or cannot be."""
        if not self._overdue or self._overdue.done():
            job = self._thread.submit(self._guarded, votes)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HUNG_S):
                    return await asyncio.wrap_future(job)
            self._overdue = job
        return voter.failures(votes, self.id, f"the disk has not answered for {HUNG_S:g} s")

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._disconnect))
        self._thread.shutdown()

    def _guarded(self, votes: Sequence[Vote]) -> list[Voted]:
        try:
            try:
                return self._cast(self._db or self._connect(), votes)
            except (*SQLITE_ERRORS, TypeError) as error:
                if not is_damage(error):
                    raise
                self._set_aside(error)
                return self._cast(self._connect(), votes)
        except (sqlite3.Error, OSError) as error:
            return voter.failures(votes, self.id, str(error))

    def _connect(self) -> sqlite3.Connection:
        db = connect(self._path, FORMAT)
        try:
            for setting in ("locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = FULL"):
                db.execute(f"PRAGMA {setting}")
            db.execute("PRAGMA cache_size = -128")
            if db.execute("PRAGMA user_version").fetchone() == (0,):
                db.executescript(_SCHEMA.format(id=secrets.token_hex(6), format=FORMAT))
                sync_path(self._path.parent)
            if (verdict := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(verdict)
            self._opened_s = 0.0
            for service, fingerprint, at, body, checksum in db.execute("SELECT * FROM grants"):
                _check(service, fingerprint, body, checksum)
                self._opened_s = max(self._opened_s, at)
            (file_id,) = db.execute("SELECT id FROM file").fetchone()
        except BaseException:
            db.close()
            raise
        self._db, self.id, self._clock_offset_s = db, str(file_id), self._opened_s - time.monotonic()
        return db

    def _cast(self, db: sqlite3.Connection, votes: Sequence[Vote]) -> list[Voted]:
        now = time.monotonic() + self._clock_offset_s
        with db:
            db.execute("BEGIN")
            answers = [self._cast_one(db, vote, now) for vote in votes]
            db.execute(_EXPIRE, (2 * len(votes), KEPT_GRANTS, now - limits.RETENTION_S))
        return answers

    def _cast_one(self, db: sqlite3.Connection, vote: Vote, now: float) -> Voted:
        key, held, held_s = (vote.service, vote.fingerprint), None, math.inf
        query = "SELECT at, claim, checksum FROM grants WHERE service = ? AND fingerprint = ?"
        for at, body, checksum in db.execute(query, key).fetchall():
            _check(*key, body, checksum)
            held, held_s = _decode(body), now - at if at > self._opened_s else math.inf
        answer = voter.answer(vote, self.id, held, held_s)
        if answer.granted and answer.granted is not held:
            body = msgspec.msgpack.encode(answer.granted)
            db.execute("REPLACE INTO grants VALUES (?, ?, ?, ?, ?)", (*key, now, body, _checksum(*key, body)))
        return answer

    def _set_aside(self, error: Exception) -> None:
        self._disconnect()
        self.id, aside = "", damaged_name(self._path)
        move(self._path, aside)
        log.warning("%s was damaged (%.200s), and is now %s", VOTES_FILE, error, aside.name)

    def _disconnect(self) -> None:
        if self._db:
            self._db.close()
            self._db = None


def _checksum(service: str, fingerprint: bytes, body: bytes) -> int:
    return zlib.crc32(body, zlib.crc32(fingerprint, zlib.crc32(str(service).encode())))


def _check(service: str, fingerprint: bytes, body: bytes, checksum: int) -> None:
    if _checksum(service, fingerprint, body) != checksum:
        raise sqlite3.DatabaseError("a grant fails its checksum")
