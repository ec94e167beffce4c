"""Brings the files of a deployment to one node, from which the coordinator has them copied."""

import contextlib
import os
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from edgesched._errors import TaskError, Unreachable
from edgesched._protocol.wire import DeleteData, Upload
from edgesched._sdk import transfers
from edgesched._sdk.connection import Connection
from edgesched._spec.schema import new_id
from edgesched._transport.blob_stream import Progress

_LIFE_S = 6 * 3600.0  # should this client die before it deletes them


@contextlib.asynccontextmanager
async def staged(
    connection: Connection, files: Mapping[str, Path], progress: Progress | None = None
) -> AsyncIterator[None]:
    """`files` are by their SHA-256. Raises TaskError if one has changed since that was taken."""
    refs, sent_bytes = [], 0

    def report(part_bytes: int) -> None:
        if progress:
            progress(sent_bytes + part_bytes)

    try:
        for digest, path in files.items():
            with path.open("rb") as file:
                size_bytes = os.fstat(file.fileno()).st_size
                what = Upload(size_bytes, "bytes", (size_bytes,), "scratch", _LIFE_S, new_id())
                holding, _ = await transfers.upload(connection, file, what, progress=report)
            refs.append(holding.ref)
            sent_bytes += size_bytes
            if holding.digest != digest:
                raise TaskError("invalid", f"{path} changed while it was being sent")
        yield
    finally:
        with contextlib.suppress(TaskError, Unreachable):  # then they expire
            for ref in refs if connection.link else ():
                await connection.call(DeleteData(ref), str)
