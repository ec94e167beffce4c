"""Moves a client's data straight to and from the nodes that hold it."""

import asyncio
import os
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from edgesched._errors import TaskError, Unreachable
from edgesched._protocol.data import COPIES, Holding
from edgesched._protocol.wire import (
    AwaitCopies,
    ChooseHolders,
    DeleteData,
    Holder,
    Locate,
    Located,
    Ready,
    Stored,
    Upload,
    UploadTo,
)
from edgesched._sdk.connection import FOR_EVER_S, Connection
from edgesched._spec import limits
from edgesched._spec.schema import new_id
from edgesched._transport.blob_fetch import HolderAway, fetch_whole
from edgesched._transport.blob_stream import Progress, ReadAt, send_blob
from edgesched._transport.dial import dial

T = TypeVar("T")

_UPLOAD_TRIES = 8
_PATIENT_TRIES = 120  # a node that the coordinator reaches and this client cannot is given up at last
_RETRY_S = 0.5  # with _UPLOAD_TRIES, longer than the mesh takes to notice a dead node
_STAGED_S = 6 * 3600.0  # should this client die before it deletes its staged files


async def upload(
    connection: Connection,
    read: ReadAt,
    what: Upload,
    node: str | None = None,
    copies: int | None = None,
    progress: Progress | None = None,
    *,
    patient: bool = False,
) -> tuple[Holding, list[str]]:
    """Sends data to one node, waits until the mesh has copied it, and names its holders.

    With no `copies`, there are two, or one while only one node is up. A `patient` upload waits through an
    outage, as a task's handle does.
    """
    what = replace(what, copies=COPIES if copies is None else copies, home=node)
    problem, wanted = "", ChooseHolders(node, what.copies, what.size_bytes, or_fewer=copies is None)
    outage_s = FOR_EVER_S if patient else None
    for _ in range(_PATIENT_TRIES if patient else _UPLOAD_TRIES):
        target, began = await connection.call(wanted, UploadTo, outage_s), time.monotonic()
        try:
            sent = replace(what, version=target.version)
            holding = await _upload_to(connection, target.holder, read, sent, progress)
        except ConnectionError as error:
            problem = f"{target.holder.node}: {error}"
            await asyncio.sleep(_RETRY_S)
            continue
        if not holding.is_synced:
            return holding, [target.holder.node]
        try:
            copied = AwaitCopies(holding.ref, target.version)
            return holding, await connection.call_long(copied, list[str], outage_s or 0.0)
        except TaskError as error:
            if error.code not in ("data_lost", "not_found"):
                raise
            if what.ttl_s is not None and time.monotonic() - began >= what.ttl_s:
                return holding, []
            problem, wanted = f"{target.holder.node}: {error.message}", replace(wanted, ref=holding.ref)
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


async def download(
    connection: Connection,
    ref: str,
    fetch: Callable[[ssl.SSLContext, Located], Awaitable[T]],
    outage_s: float = 0.0,
) -> tuple[Holding, T]:
    """Has `fetch` get the data from its holders, and again while one of them may be restarting."""
    give_up_at = None
    while True:
        located = await connection.call_long(Locate(str(ref)), Located, outage_s)
        try:
            return located.holding, await fetch(connection.context, located)
        except HolderAway:
            give_up_at = give_up_at or time.monotonic() + limits.DATA_WAIT_S
            if time.monotonic() >= give_up_at:
                raise
        await asyncio.sleep(_RETRY_S)


async def read_all(connection: Connection, ref: str, outage_s: float = 0.0) -> tuple[Holding, bytearray]:
    return await download(connection, ref, fetch_whole, outage_s)


async def read_output(connection: Connection, ref: str, outage_s: float = 0.0) -> bytearray:
    """Of a task that has succeeded, so the ref was there once."""
    try:
        return (await read_all(connection, ref, outage_s))[1]
    except TaskError as error:
        if error.code != "not_found":
            raise
        problem = "it was read before and then evicted, or was deleted, or its time is up"
        raise TaskError("expired", f"the task succeeded, but its output {ref} is gone: {problem}") from None
