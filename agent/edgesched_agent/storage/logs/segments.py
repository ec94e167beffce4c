"""One attempt's log on disk: a folder of segments, each named for the offset at which it starts.

Offsets count the bytes that the command printed, so whatever is missing shows as a gap between pieces.
All of this blocks, and is for a thread.
"""

import contextlib
import errno
import logging
import shutil
import struct
import threading
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from edgesched._errors import TaskError
from edgesched._spec import limits
from edgesched._state_dir import sync_path

log = logging.getLogger(__name__)

PIECE_BYTES = 256 * limits.KIB
SEGMENT_BYTES = 2 * limits.MIB
CLOSED = 0  # in place of a stream, in the last piece of a complete log
_NAME = b"edgesched-log-"
FORMAT = 1
_MAGIC = _NAME + b"%d\n" % FORMAT
_HEADER = struct.Struct("<BQII")  # stream, offset, length, CRC-32
_BLOCK_BYTES = 4 * limits.KIB


class Piece(NamedTuple):
    stream: int
    start: int
    data: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.data)


def _checksum(piece: Piece) -> int:
    return zlib.crc32(piece.data, (piece.start + piece.stream) & 0xFFFFFFFF)


def stored_format(path: Path) -> int:
    """0 for a file that is no segment."""
    with path.open("rb") as file:
        name, _, number = file.readline(len(_MAGIC) + 8).rpartition(b"-")
    return int(number) if name + b"-" == _NAME and number.strip().isdigit() else 0


def _starts(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.iterdir() if path.name.isdecimal())


def measure(folder: Path) -> tuple[int, float]:
    """The room that a log takes, and when it was last written, by the wall clock."""
    stats = [path.stat() for path in (folder, *folder.iterdir())]
    return sum(max(stat.st_size, _BLOCK_BYTES) for stat in stats), max(stat.st_mtime for stat in stats)


def sync_log(folder: Path) -> None:
    """A log that the disk fails to take is no reason to fail its command."""
    with contextlib.suppress(OSError):
        for path in (*folder.iterdir(), folder, folder.parent):
            sync_path(path)


def check_room(folder: Path, size_bytes: int) -> None:
    disk = shutil.disk_usage(folder)
    if disk.free - size_bytes < min(limits.SPARE_DISK_BYTES, disk.total // 8):
        raise OSError(errno.ENOSPC, "the disk is nearly full")


def room_taken(sizes: Iterable[int]) -> int:
    return sum(sizes) + 2 * _BLOCK_BYTES


class Appender:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sizes: dict[int, int] = {}  # of the segments, by start
        self._end = 0
        self._lock = threading.Lock()  # an agent that stops appends without waiting for its thread
        self.size_bytes = 0
        self.failing = False

    @property
    def can_shrink(self) -> bool:
        return len(self._sizes) > 3

    def append(self, pieces: Iterable[Piece], room_bytes: int) -> int:
        """Returns the offset up to which the log is now stored. That falls short where the disk fails."""
        with self._lock:
            try:
                self._make_room(room_bytes)
                for batch in self._batches(pieces):
                    self._write(batch)
                    self._make_room(room_bytes)
                self.failing = False
            except OSError as error:
                if not self.failing:
                    log.warning("cannot save a command's log: %s", error.strerror)
                self.failing = True
            self.size_bytes = sum(self._sizes.values()) + _BLOCK_BYTES * bool(self._sizes)
            return self._end

    def _batches(self, pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
        batch: list[Piece] = []
        for piece in pieces:
            if piece.end > self._end:
                batch.append(piece)
                if piece.end - batch[0].start >= SEGMENT_BYTES:  # each system call waits for the GIL
                    yield batch
                    batch = []
        if batch:
            yield batch

    def _write(self, batch: list[Piece]) -> None:
        data = b"".join(
            _HEADER.pack(one.stream, one.start, len(one.data), _checksum(one)) + one.data for one in batch
        )
        if not self._sizes:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder.parent.mkdir(0o700, exist_ok=True)
        check_room(self._folder.parent, len(data))
        self._folder.mkdir(0o700, exist_ok=True)
        start = next(reversed(self._sizes), None)
        if start is None or self._sizes[start] >= SEGMENT_BYTES:
            start, data = batch[0].start, _MAGIC + data
        size_bytes = self._sizes.get(start, 0)
        with (self._folder / str(start)).open("r+b" if size_bytes else "wb") as file:
            file.seek(size_bytes)  # over whatever a failed write left
            file.write(data)
        self._sizes[start] = size_bytes + len(data)
        self._end = batch[-1].end

    def _make_room(self, room_bytes: int) -> None:
        """The start says how it was set up, and the end how it went, so the middle goes."""
        while self.can_shrink and sum(self._sizes.values()) > room_bytes:
            second = list(self._sizes)[1]
            (self._folder / str(second)).unlink(missing_ok=True)
            del self._sizes[second]


class Cursor:
    """Reads forwards. It holds no file open, so a slow reader keeps nothing from being deleted."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._positions: dict[int, int] = {}  # in the segment that was read last

    def read(self, offset: int) -> list[Piece]:
        """The next pieces that end past the offset; none at the end. Raises TaskError."""
        try:
            starts = _starts(self._folder)
            first = max((start for start in starts if start <= offset), default=0)
            for start in starts:
                with contextlib.suppress(FileNotFoundError):  # dropped since it was listed
                    if start >= first and (pieces := self._read_segment(start, offset)):
                        return pieces
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            raise TaskError("data_lost", f"it cannot be read: {error.strerror}") from None
        return []

    def _read_segment(self, start: int, offset: int) -> list[Piece]:
        pieces: list[Piece] = []
        with (self._folder / str(start)).open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                return []
            file.seek(self._positions.get(start, len(_MAGIC)))
            while piece := _read_piece(file):
                self._positions = {start: file.tell()}
                if piece.end > offset:
                    pieces.append(piece)
                    if piece.end - pieces[0].start >= PIECE_BYTES:
                        break
        return pieces


def _read_piece(file: BinaryIO) -> Piece | None:
    """None at the end, and where a power cut has torn the file."""
    if len(header := file.read(_HEADER.size)) < _HEADER.size:
        return None
    stream, start, length, checksum = _HEADER.unpack(header)
    if not 0 < length <= PIECE_BYTES:
        return None
    piece = Piece(stream, start, file.read(length))
    return piece if len(piece.data) == length and _checksum(piece) == checksum else None
