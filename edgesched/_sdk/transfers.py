"""Moves a client's data straight to and from the nodes that hold it."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

from edgesched._errors import TaskError, Unreachable
from edgesched._protocol.data import Holding
from edgesched._protocol.wire import ChooseHolders, DeleteData, Holder, Locate, Located, Ready, Stored, Upload
from edgesched._sdk.connection import FOR_EVER_S, Connection
from edgesched._spec.schema import new_id
from edgesched._transport.blob_fetch import fetch_whole
from edgesched._transport.blob_stream import Progress, ReadAt, send_blob
from edgesched._transport.dial import dial

_UPLOAD_TRIES = 8
_PATIENT_TRIES = 120  # a node that the coordinator reaches and this client cannot is given up at last
_RETRY_S = 0.5  # with _UPLOAD_TRIES, longer than the mesh takes to notice a dead node
_STAGED_S = 6 * 3600.0  # should this client die before it deletes its staged files


async def upload(
    connection: Connection,
    read: ReadAt,
    what: Upload,
    node: str | None = None,
    copies: int = 1,
    progress: Progress | None = None,
    *,
    patient: bool = False,
) -> tuple[Holding, list[str]]:
    """Stores data on `copies` nodes, and names them. Progress counts every copy.

    A `patient` upload waits through an outage, as a task's handle does.
    """
    problem, wanted = "", ChooseHolders(node, copies, what.size_bytes, or_fewer=what.purpose == "input")
    for _ in range(_PATIENT_TRIES if patient else _UPLOAD_TRIES):
        holders = await connection.call(wanted, list[Holder], FOR_EVER_S if patient else None)
        try:
            for done, holder in enumerate(holders):
                holding = await _upload_to(
                    connection, holder, read, what, _after(done * what.size_bytes, progress)
                )
        except ConnectionError as error:
            problem = f"{holder.node}: {error}"
            await asyncio.sleep(_RETRY_S)
        else:
            return holding, [holder.node for holder in holders]
    raise Unreachable(f"cannot store the data on {problem}")


def _after(earlier_bytes: int, progress: Progress | None) -> Progress | None:
    return (lambda sent: progress(earlier_bytes + sent)) if progress else None


async def _upload_to(
    connection: Connection, holder: Holder, read: ReadAt, what: Upload, progress: Progress | None
) -> Holding:
    with closing(await dial(holder.addresses, connection.context, what)) as link:
        await link.expect(Ready)
        try:
            await send_blob(link, read, what.size_bytes, progress=progress)
        except ConnectionError:
            await link.receive()  # raises the holder's reason, if it gave one
            raise
        return (await link.expect(Stored)).holding


@asynccontextmanager
async def staged(
    connection: Connection, files: Mapping[str, Path], progress: Progress | None = None
) -> AsyncIterator[None]:
    """Keeps a deployment's files on one node, from which the coordinator has them copied.

    `files` are by their SHA-256. Raises TaskError if one has changed since that was taken.
    """
    refs, sent_bytes = [], 0
    try:
        for digest, path in files.items():
            with path.open("rb") as file:
                size_bytes, read = os.fstat(file.fileno()).st_size, partial(os.pread, file.fileno())
                what = Upload(size_bytes, "bytes", (size_bytes,), "scratch", _STAGED_S, new_id())
                holding, _ = await upload(connection, read, what, progress=_after(sent_bytes, progress))
            refs.append(holding.ref)
            sent_bytes += size_bytes
            if holding.digest != digest:
                raise TaskError("invalid", f"{path} changed while it was being sent")
        yield
    finally:
        await discard(connection, refs)


async def discard(connection: Connection, refs: Iterable[str]) -> None:
    """Deletes data that would expire anyway, if there is a coordinator to ask."""
    for ref in refs:
        if connection.link:
            with suppress(TaskError, Unreachable):
                await connection.call(DeleteData(ref), str)


async def read_all(
    connection: Connection, ref: str, timeout_s: float | None = None
) -> tuple[Holding, bytearray]:
    """If no holder can supply it, it is asked of any that have moved or taken a copy meanwhile."""
    located = await connection.call(Locate(str(ref)), Located, timeout_s)
    while True:
        try:
            return located.holding, await fetch_whole(connection.context, located)
        except TaskError:
            tried, located = located.holders, await connection.call(Locate(str(ref)), Located, timeout_s)
            if set(located.holders) <= set(tried):
                raise
