"""Moves a client's data straight to and from the nodes that hold it."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from edgesched._errors import Unreachable
from edgesched._protocol.data import Holding
from edgesched._protocol.wire import ChooseHolders, Holder, Locate, Located, Ready, Source, Stored, Upload
from edgesched._sdk.connection import FOR_EVER_S, Connection
from edgesched._transport.blob_fetch import fetch_blob, fetch_whole
from edgesched._transport.blob_stream import Progress, send_blob
from edgesched._transport.dial import dial

_UPLOAD_TRIES = 8
_PATIENT_TRIES = 120  # a node that the coordinator reaches and this client cannot is given up at last
_RETRY_S = 0.5  # with _UPLOAD_TRIES, longer than the mesh takes to notice a dead node


class Readable(Protocol):
    def seek(self, offset: int, /) -> int: ...
    def read(self, size: int, /) -> bytes: ...


async def upload(
    connection: Connection,
    file: Readable,
    what: Upload,
    node: str | None = None,
    copies: int = 1,
    progress: Progress | None = None,
    *,
    patient: bool = False,
) -> tuple[Holding, list[str]]:
    """Stores a seekable file on `copies` nodes, and names them. Progress counts every copy.

    A `patient` upload waits through an outage, as a task's handle does.
    """
    timeout_s = FOR_EVER_S if patient else None
    problem, wanted = "", ChooseHolders(node, copies, what.size_bytes, or_fewer=what.purpose == "input")
    for _ in range(_UPLOAD_TRIES if timeout_s is None else _PATIENT_TRIES):
        holders = await connection.call(wanted, list[Holder], timeout_s)
        try:
            for done, holder in enumerate(holders):
                file.seek(0)
                holding = await _upload_to(connection, holder, file, what, _offset(progress, done, what))
        except ConnectionError as error:
            problem = f"{holder.node}: {error}"
            await asyncio.sleep(_RETRY_S)
        else:
            return holding, [holder.node for holder in holders]
    raise Unreachable(f"cannot store the data on {problem}")


def _offset(progress: Progress | None, copies_done: int, what: Upload) -> Progress | None:
    if progress is None:
        return None
    return lambda sent: progress(copies_done * what.size_bytes + sent)


async def _upload_to(
    connection: Connection, holder: Holder, file: Readable, what: Upload, progress: Progress | None
) -> Holding:
    link = await dial(holder.addresses, connection.context, what)
    try:
        await link.expect(Ready)
        try:
            await send_blob(link, file.read, what.size_bytes, progress=progress)
        except ConnectionError:
            await link.receive()  # raises the holder's reason, if it gave one
            raise
        return (await link.expect(Stored)).holding
    finally:
        link.close()


async def locate(connection: Connection, ref: str, timeout_s: float | None = None) -> Located:
    return await connection.call(Locate(str(ref)), Located, timeout_s)


async def download(
    connection: Connection,
    located: Located,
    start: Callable[[], Callable[[bytes], object]],
    progress: Progress | None = None,
) -> None:
    """`start` is called before each holder is tried, and returns where to write from the top."""
    holding = located.holding
    source = Source(holding.digest, holding.size_bytes, located.holders)
    await fetch_blob(connection.context, source, holding.ref, start, progress)


async def read_all(
    connection: Connection, ref: str, timeout_s: float | None = None
) -> tuple[Holding, bytearray]:
    located = await locate(connection, ref, timeout_s)
    return located.holding, await fetch_whole(connection.context, located)


class MemoryFile:
    """Reads an array's memory without copying all of it first, as BytesIO would."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._at = 0

    def seek(self, offset: int, /) -> int:
        self._at = offset
        return offset

    def read(self, size: int, /) -> bytes:
        part = self._data[self._at : self._at + size]
        self._at += len(part)
        return bytes(part)
