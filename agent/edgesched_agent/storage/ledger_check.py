"""Looks at the ledger's files before SQLite does, since opening them changes them.

SQLite takes damage in its write-ahead log for the log's end: it silently drops every later commit,
and then deletes the log. The layouts are those of sqlite.org/fileformat.html.
"""

import contextlib
import struct
from pathlib import Path
from typing import BinaryIO

_MAGIC = b"SQLite format 3\0"
_WORD_PAIRS = {0x377F0682: "<II", 0x377F0683: ">II"}  # by the log's magic number
_LOG_HEADER = struct.Struct(">IIII8sII")
_FRAME_HEADER = struct.Struct(">II8sII")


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
