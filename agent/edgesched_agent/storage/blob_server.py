"""Answers uploads, downloads and bandwidth samples."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from functools import partial

from edgesched._errors import TaskError
from edgesched._protocol.data import Holding, make_ref
from edgesched._protocol.records import Service
from edgesched._protocol.wire import Download, Preparing, Ready, Sample, Stored, Upload
from edgesched._spec import limits
from edgesched._spec.arguments import fit_shape
from edgesched._spec.dtypes import ITEM_BYTES
from edgesched._spec.structs import is_struct
from edgesched._text import quoted
from edgesched._transport.blob_stream import receive_blob, send_blob
from edgesched._transport.link import Link
from edgesched_agent.storage.blob_store import BlobStore

_PREPARING_S = 5.0


async def serve_download(link: Link, request: Download, store: BlobStore, service: Service | None) -> None:
    """`service` is None for a node, which may read any blob."""
    holding = store.cache.holding(request.ref or "", time.monotonic())
    allowed = service is None or (
        holding is not None and holding.digest == request.digest and service.reaches(holding.account)
    )
    with store.pinned(request.digest):
        if allowed and store.needs_work(request.digest):
            await _await_saving(link, store, request.digest)
        if (path := store.path(request.digest) if allowed else None) is None:
            raise TaskError("not_found", "it does not hold that data")
        try:
            file, size_bytes = path.open("rb"), path.stat().st_size
        except OSError as error:
            raise TaskError("data_lost", f"it cannot read its copy: {error.strerror}") from None
        with file:
            link.send(Ready())
            await send_blob(link, partial(os.pread, file.fileno()), size_bytes, store.sha256(request.digest))
        if service:
            store.cache.was_read(request.ref or "")


async def _await_saving(link: Link, store: BlobStore, name: str) -> None:
    """That may mean waiting for a device or checking a file, for longer than a silent link is trusted."""
    saving = asyncio.create_task(store.checked_path(name))
    try:
        while not (await asyncio.wait([saving], timeout=_PREPARING_S))[0]:
            link.send(Preparing())
            await link.drain()
        saving.result()
    finally:
        saving.cancel()


async def serve_upload(
    link: Link, request: Upload, store: BlobStore, service: Service, announced: Callable[[], Awaitable[None]]
) -> None:
    """`announced` returns once the coordinator knows all that the store reported."""
    if request.purpose == "checkpoint":
        raise TaskError("invalid", "only a command can save a checkpoint")
    if request.dtype not in ITEM_BYTES and not is_struct(request.dtype):
        raise TaskError("invalid", f"unknown dtype {quoted(request.dtype)}")
    if request.purpose not in ("stored", "input", "scratch"):
        raise TaskError("invalid", f"data cannot be uploaded as {quoted(request.purpose)}")
    shape = fit_shape(request.dtype, request.shape, request.size_bytes, "the data")
    with store.new_file(request.size_bytes) as path:
        with path.open("wb") as file:
            link.send(Ready())
            digest = await receive_blob(link, file.write, request.size_bytes)
        salt = "" if request.purpose == "stored" else f"{request.purpose}/{service.name}/{request.salt}"
        holding = Holding(
            ref=make_ref(service.account, digest, request.dtype, shape, salt),
            account=service.account,
            digest=digest,
            size_bytes=request.size_bytes,
            dtype=request.dtype,
            shape=shape,
            purpose=request.purpose,
            ttl_s=request.ttl_s,
            copies=request.copies,
            version=request.version,
            home=request.home,
        )
        with store.pinned(digest):
            await store.adopt(path, digest)
            await store.hold(holding)
    await announced()  # the client's next message may name the ref
    link.send(Stored(holding))


async def serve_sample(link: Link, request: Sample) -> None:
    link.send(Ready())
    await link.expect(Ready)  # the peer has timed its pings
    await send_blob(link, lambda size, _: bytes(size), min(request.size_bytes, 16 * limits.MIB))
    await asyncio.wait([link.closed], timeout=5)
