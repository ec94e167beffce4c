"""Sends one log to one reader, from disk and then from memory, no faster than it reads."""

import asyncio
from collections.abc import Iterator
from pathlib import Path

from edgesched._errors import TaskError
from edgesched._protocol.wire import End, Printed, ReadLog, Ready
from edgesched._transport.link import STALL_TIMEOUT_S, Link
from edgesched_agent.storage.logs.segments import CLOSED, PIECE_BYTES, Cursor, Piece
from edgesched_agent.storage.logs.writer import LogWriter

_BEAT_S = 1.0


async def send_log(link: Link, request: ReadLog, folder: Path, writer: LogWriter | None) -> None:
    """`writer` is None once all is on disk. An empty `Printed` is a sign of life, or ends a gap."""
    link.send(Ready())
    cursor, offset = Cursor(folder), request.offset
    until = writer.end if writer and not request.follow else None  # or a flood would never end
    while until is None or offset < until:
        pieces = await _next_pieces(cursor, writer, offset)
        for piece in _joined(pieces):
            if piece.stream == CLOSED:
                link.send(Printed(1, b"", piece.start))
                until = 0
            else:
                link.send(Printed(piece.stream, piece.data[max(0, offset - piece.start) :], piece.end))
                offset = piece.end
        await link.drain()
        await asyncio.sleep(0)
    link.send(End(""))
    await asyncio.wait([link.closed], timeout=STALL_TIMEOUT_S)  # the reader may be far behind


async def _next_pieces(cursor: Cursor, writer: LogWriter | None, offset: int) -> list[Piece]:
    if writer is None or offset < writer.stored:
        stored = writer.stored if writer else 0
        if pieces := await asyncio.to_thread(cursor.read, offset):
            return pieces
        if writer is None or (writer.closed and stored == writer.end):
            raise TaskError("data_lost", "its end is missing: the agent died, or its disk failed")
        return [Piece(1, stored, b"")]  # what was saved is gone, but more may come
    if pieces := writer.after(offset, PIECE_BYTES):
        return pieces
    if writer.closed:
        return [Piece(CLOSED, offset, b"")]
    try:
        async with asyncio.timeout(_BEAT_S):
            await writer.grown.wait()
    except TimeoutError:
        return [Piece(1, offset, b"")]
    return []


def _joined(pieces: list[Piece]) -> Iterator[Piece]:
    """A message for each short line would make a reader slower than the command."""
    first = 0
    for index, piece in enumerate(pieces, start=1):
        if index == len(pieces) or (pieces[index].stream, pieces[index].start) != (piece.stream, piece.end):
            yield Piece(piece.stream, pieces[first].start, b"".join(one.data for one in pieces[first:index]))
            first = index
