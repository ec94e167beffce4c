"""What the files of the ledger and of the votes share: opening one, telling damage, and moving one aside.

A file is examined before SQLite opens it. SQLite takes damage in its write-ahead log for the log's end:
it silently drops every later commit, and then deletes the log.
The layouts are those of sqlite.org/fileformat.html.
"""

import contextlib
import os
import sqlite3
import struct
from pathlib import Path
from typing import BinaryIO

from edgesched._state_dir import StateError, sync_path, too_new

# SQLite's complaint may quote a damaged schema, which Python then fails to decode.
SQLITE_ERRORS = (sqlite3.DatabaseError, UnicodeDecodeError)
_MAGIC = b"SQLite format 3\0"
_WORD_PAIRS = {0x377F0682: "<II", 0x377F0683: ">II"}  # by the log's magic number
_LOG_HEADER = struct.Struct(">IIII8sII")
_FRAME_HEADER = struct.Struct(">II8sII")


def connect(path: Path, newest_format: int) -> sqlite3.Connection:
    """Makes the file if there is none. Raises StateError for a newer format."""
    stored_format, log_is_damaged = examine(path)
    if stored_format > newest_format:
        raise StateError(too_new(path, stored_format, newest_format))
    if log_is_damaged:
        raise sqlite3.DatabaseError("its write-ahead log fails a checksum")
    os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    return sqlite3.connect(path, isolation_level=None)


def is_damage(error: Exception) -> bool:
    """A full disk, an I/O error and the like have their own codes. The rest mean damage."""
    return not isinstance(error, sqlite3.OperationalError) or error_code(error) == sqlite3.SQLITE_ERROR


def error_code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)) & 0xFF


def move(database: Path, to: Path) -> None:
    for suffix in ("", "-wal"):
        with contextlib.suppress(FileNotFoundError):
            Path(f"{database}{suffix}").replace(f"{to}{suffix}")
    sync_path(to.parent)


def examine(path: Path) -> tuple[int, bool]:
    """The format (SQLite's user_version, or 0 if there is none to read), and whether the log is damaged."""
    first_page, damaged = b"", False
    with contextlib.suppress(FileNotFoundError), Path(f"{path}-wal").open("rb") as log:
        first_page, damaged = _read_log(log)
    if not first_page:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            first_page = file.read(100)
    return int.from_bytes(first_page[60:64]) if first_page.startswith(_MAGIC) else 0, damaged


def _read_log(log: BinaryIO) -> tuple[bytes, bool]:
    """The database's first page, if the log has it, and whether any commit lies beyond a broken frame."""
    header = log.read(_LOG_HEADER.size)
    if len(header) < _LOG_HEADER.size:
        return b"", False
    magic, _, page_bytes, _, salt, *stated = _LOG_HEADER.unpack(header)
    pair = _WORD_PAIRS.get(magic)
    if pair is None or (sums := _checksum(header[:24], pair, [0, 0])) != stated:
        return b"", True
    committed, latest, broken = b"", b"", False
    while len(frame := log.read(_FRAME_HEADER.size + page_bytes)) == _FRAME_HEADER.size + page_bytes:
        number, ends_commit, frame_salt, *stated = _FRAME_HEADER.unpack_from(frame)
        page = frame[_FRAME_HEADER.size :]
        # A log is reused, so frames with an earlier salt may follow its end.
        broken = broken or frame_salt != salt or (sums := _checksum(frame[:8] + page, pair, sums)) != stated
        if number == 1:
            latest = page
        if ends_commit and frame_salt == salt:
            if broken:
                return committed, True
            committed = latest
    return committed, False


def _checksum(data: bytes, pair: str, start: list[int]) -> list[int]:
    one, other = start
    for even, odd in struct.iter_unpack(pair, data):
        one = (one + even + other) & 0xFFFFFFFF
        other = (other + odd + one) & 0xFFFFFFFF
    return [one, other]
