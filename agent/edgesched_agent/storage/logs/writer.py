"""The part of a log that is not on disk yet. A command waits for a slow disk, but never for a reader."""

import asyncio
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from itertools import islice, takewhile
from pathlib import Path

from edgesched_agent.storage.logs.segments import CLOSED, PIECE_BYTES, Appender, Piece

_OVERHEAD_BYTES = 160  # what Python takes for a piece, besides its data


class LogWriter:
    def __init__(self, folder: Path, on_write: Callable[[], None], hold: Callable[[bool], None]) -> None:
        self.name = folder.name
        self.appender = Appender(folder)
        self.backlog: deque[Piece] = deque()
        self.backlog_bytes = 0
        self.stored = 0  # the offset below which the disk has all that there still is
        self.end = 0
        self.closed = False
        self.grown = asyncio.Event()
        self.hold = hold
        self._on_write = on_write

    def write(self, stream: int, data: bytes) -> None:
        """1 is stdout, and 2 stderr. Never raises."""
        if self.closed:
            return
        for at in range(0, len(data), PIECE_BYTES):
            piece = Piece(stream, self.end, bytes(data[at : at + PIECE_BYTES]))
            self.backlog.append(piece)
            self.backlog_bytes += len(piece.data) + _OVERHEAD_BYTES
            self.end = piece.end
        self.closed = stream == CLOSED
        self.grown.set()
        self.grown.clear()  # those who wait are woken all the same
        self._on_write()

    def close(self) -> None:
        self.write(CLOSED, b"\n")

    def after(self, offset: int, size_bytes: int) -> list[Piece]:
        """The next pieces of the backlog that end past the offset, until they have about that size."""
        first = bisect_right(self.backlog, offset, key=lambda piece: piece.end)
        until = self.backlog[first].start + size_bytes if first < len(self.backlog) else 0
        return list(takewhile(lambda piece: piece.start < until, islice(self.backlog, first, None)))

    def note_stored(self, offset: int) -> None:
        self.stored = offset
        while self.backlog and self.backlog[0].end <= offset:
            self._drop_oldest()

    def shed(self, room_bytes: int) -> None:
        while self.backlog_bytes > room_bytes and len(self.backlog) > 1:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        self.backlog_bytes -= len(self.backlog.popleft().data) + _OVERHEAD_BYTES
