"""Brings blobs here from other nodes, and measures the links that they come over."""

import asyncio
import logging
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec.structs import replace

from edgesched._errors import TaskError, failure_of
from edgesched._protocol.data import NO_BLOB, is_snapshot
from edgesched._protocol.wire import Keep, Measure, Measured, Message, NotKept, Ready, Sample, Source
from edgesched._spec import limits
from edgesched._transport.blob_fetch import fetch_blob
from edgesched._transport.blob_stream import receive_blob
from edgesched._transport.dial import dial
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.snapshots.store import Snapshots

log = logging.getLogger(__name__)

_SAMPLE_BYTES = 4 * limits.MIB
_PINGS = 3


class BlobFetcher:
    def __init__(self, store: BlobStore, context: ssl.SSLContext, report: Callable[[Message], None]) -> None:
        self.snapshots = Snapshots(store, context)
        self._store = store
        self._context = context
        self._report = report
        self._fetching: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by digest

    async def gather(self, ref: str, source: Source) -> Path:
        """Pin the digest first. Tasks that need the same blob share one transfer."""
        while (path := await self._store.checked_path(source.digest)) is None:
            async with self._fetching.setdefault(source.digest, asyncio.Lock()):
                if self._store.path(source.digest) is None:
                    await (
                        self.snapshots.fetch(source)
                        if is_snapshot(source.digest)
                        else self._fetch(ref, source)
                    )
        return path

    async def keep(self, request: Keep) -> None:
        """Takes a copy. The store reports it, or else this says why not."""
        holding, began = request.holding, time.monotonic()
        try:
            with self._store.pinned(holding.digest):
                if holding.digest != NO_BLOB:
                    await self.gather(holding.ref, request.source)
                if holding.ttl_s is not None:  # so that it expires with the other copies
                    holding = replace(holding, ttl_s=holding.ttl_s - (time.monotonic() - began))
                await self._store.hold(holding)
        except TaskError as error:
            log.warning("cannot keep a copy of %s: %s", holding.ref, error.message)
            self._report(NotKept(holding.ref, failure_of(error)))

    async def measure(self, request: Measure) -> None:
        size_bytes = _SAMPLE_BYTES if request.bandwidth else 0
        link = None
        try:
            link = await dial(request.peer.addresses, self._context, Sample(size_bytes))
            await link.expect(Ready)
            rtt_ms = min([await link.round_trip() for _ in range(_PINGS)])
            began = time.perf_counter()
            link.send(Ready())
            await receive_blob(link, len, size_bytes)
            elapsed_ms = (time.perf_counter() - began) * 1000
            speed = size_bytes / max(elapsed_ms - rtt_ms, elapsed_ms / 2)
            self._report(Measured(request.peer.node, rtt_ms, speed or None))
        except (ConnectionError, TaskError) as error:
            log.warning("cannot measure the link to %s: %s", request.peer.node, error)
        finally:
            if link:
                link.close()

    async def _fetch(self, ref: str, source: Source) -> None:
        with self._store.new_file(source.size_bytes) as path:
            with path.open("wb") as file:

                def start() -> Callable[[bytes], object]:
                    file.seek(0)
                    return file.write

                node, elapsed_ms, sha256 = await fetch_blob(self._context, source, ref, start)
            await self._store.adopt(path, source.digest, sha256)
        if source.size_bytes >= _SAMPLE_BYTES:  # a smaller one times the round trip, not the bandwidth
            self._report(Measured(node, None, source.size_bytes / elapsed_ms))
