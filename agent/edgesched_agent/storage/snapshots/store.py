"""This node's snapshots: adds them, fetches and serves them, and deletes the pieces that none needs.

pieces/SHA256 is synced before it gets that name, and a manifest joins the blobs only after all its pieces.
So a node that has the blob has the whole snapshot, and it is kept, copied and dropped like any other.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import shutil
import ssl
import time
from collections.abc import AsyncIterator, Iterator
from functools import partial
from pathlib import Path

from edgesched._errors import TaskError
from edgesched._protocol.data import SNAPSHOT, is_snapshot
from edgesched._protocol.wire import Chunk, End, ReadSnapshot, Ready, Source
from edgesched._state_dir import sync_path
from edgesched._transport.blob_stream import send_blob
from edgesched._transport.dial import dial
from edgesched._transport.link import Link
from edgesched_agent.process.timer import Alarm
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.snapshots import manifest
from edgesched_agent.storage.snapshots.manifest import MANIFEST_FILE, read_piece

log = logging.getLogger(__name__)


_BATCH = 64  # pieces that are asked for, and then synced, together
_RESUMABLE_S = 600.0  # how long the pieces of a transfer that broke off may wait for another try
_READER_PAUSE_S = 600.0  # between batches, while it syncs them


class Snapshots:
    def __init__(self, store: BlobStore, context: ssl.SSLContext) -> None:
        self.pieces = store.spool.with_name("pieces")
        self._store, self._context = store, context
        self._arriving: set[Path] = set()  # manifests that are not blobs yet
        self._sweeping = asyncio.Lock()
        self._has_garbage = asyncio.Event()
        self._has_garbage.set()  # an earlier run may have left some
        self._later = Alarm(self._has_garbage.set)
        store.unwanted_watchers.append(self._on_unwanted)

    async def run(self) -> None:
        while True:
            await self._has_garbage.wait()
            async with self._sweeping:
                self._has_garbage.clear()
                try:
                    await asyncio.to_thread(self._sweep, list(self._arriving))
                except OSError as error:
                    log.error("cannot delete the pieces of old snapshots: %s", error)

    @contextlib.asynccontextmanager
    async def draft(self) -> AsyncIterator[Path]:
        """An empty folder, for a manifest and new pieces. A full disk is a TaskError."""
        with self._store.new_file(0) as name:
            (path := name.with_suffix(".draft")).mkdir(0o700)
            try:
                yield path
            finally:
                self._arriving.discard(path / MANIFEST_FILE)
                await asyncio.to_thread(shutil.rmtree, path, ignore_errors=True)

    async def add(self, draft: Path, digest: str, size_bytes: int) -> None:
        """Pin the digest first, and the snapshot that has the pieces which the draft lacks."""
        await self._protect(draft)
        await asyncio.to_thread(self._take_pieces, draft)
        async with self._sweeping:
            await self._store.adopt(draft / MANIFEST_FILE, digest)
        self._store.cache.add(digest, size_bytes)
        self._has_garbage.set()

    async def fetch(self, source: Source) -> None:
        """Only the pieces that are not here. Pin the digest first. Raises TaskError."""
        problems = []
        for holder in source.holders:
            async with self.draft() as draft:
                try:
                    link = await dial(holder.addresses, self._context, ReadSnapshot(source.digest))
                    with contextlib.closing(link):
                        await self._receive(link, source, draft)
                except (ConnectionError, TaskError, ValueError) as error:
                    self._later.set(time.monotonic() + _RESUMABLE_S)
                    if isinstance(error, TaskError) and error.code == "too_large":
                        raise
                    problems.append(f"{holder.node}: {getattr(error, 'message', error)}")
                else:
                    return await self.add(draft, source.digest, source.size_bytes)
        raise TaskError("data_lost", f"no node could supply it ({'; '.join(problems) or 'none holds it'})")

    async def serve(self, link: Link, request: ReadSnapshot) -> None:
        with self._store.pinned(request.digest):
            if (path := await self._store.checked_path(request.digest)) is None:
                raise TaskError("not_found", "it does not hold that snapshot")
            link.send(Ready())
            with path.open("rb") as file:
                await send_blob(link, partial(os.pread, file.fileno()), path.stat().st_size)
            while isinstance(wanted := await link.receive(_READER_PAUSE_S), Chunk):
                names = manifest.split(wanted.data)
                while pieces := await asyncio.to_thread(self._read_some, names):
                    for data in pieces:
                        if data is None:
                            self._store.cache.remove(request.digest)  # so that a good copy replaces it
                            raise TaskError("data_lost", "its copy is damaged")
                        link.send(Chunk(data))
                    await link.drain()

    async def _receive(self, link: Link, source: Source, draft: Path) -> None:
        await link.expect(Ready)
        listing = bytearray()
        while isinstance(message := await link.receive(), Chunk):
            listing += message.data
        await asyncio.to_thread(_write, draft / MANIFEST_FILE, listing, source.digest.removeprefix(SNAPSHOT))
        await self._protect(draft)
        missing, size_bytes = await asyncio.to_thread(self._missing, draft / MANIFEST_FILE)
        with self._store.new_file(size_bytes):  # refuses at once what cannot fit
            for at in range(0, len(missing), _BATCH * manifest.NAME_BYTES):
                link.send(Chunk(names := missing[at : at + _BATCH * manifest.NAME_BYTES]))
                pieces: dict[str, bytes] = {}
                for name in map(bytes.hex, manifest.split(names)):
                    pieces[name] = (await link.expect(Chunk)).data
                    if sum(map(len, pieces.values())) >= manifest.PIECE_BYTES:
                        await asyncio.to_thread(_write_pieces, draft, pieces)
                        pieces = {}
                await asyncio.to_thread(_write_pieces, draft, pieces)
                await asyncio.to_thread(self._take_pieces, draft)
        link.send(End(""))

    async def _protect(self, draft: Path) -> None:
        """From now on, no sweep takes a piece that its manifest names."""
        async with self._sweeping:
            self._arriving.add(draft / MANIFEST_FILE)

    def _read_some(self, names: Iterator[bytes]) -> list[bytes | None]:
        """Small ones together, since each turn of a thread takes longer than reading one."""
        pieces, size_bytes = [], 0
        while size_bytes < manifest.PIECE_BYTES and (name := next(names, None)):
            try:
                pieces.append(data := read_piece(self.pieces, name))
            except OSError as error:  # which may pass, so the copy is kept
                raise TaskError("data_lost", f"its copy cannot be read: {error.strerror}") from None
            size_bytes += len(data or b"")
        return pieces

    def _missing(self, path: Path) -> tuple[bytes, int]:
        """Their names, and their size."""
        sizes = {
            name: min(manifest.PIECE_BYTES, entry.size_bytes - index * manifest.PIECE_BYTES)
            for entry in manifest.read(path)
            for index, name in enumerate(entry.pieces())
            if not (self.pieces / name.hex()).exists()
        }
        return b"".join(sizes), sum(sizes.values())

    def _take_pieces(self, draft: Path) -> None:
        self.pieces.mkdir(0o700, exist_ok=True)
        for name in (names := [path.name for path in draft.iterdir() if path.name != MANIFEST_FILE]):
            sync_path(draft / name)
        for name in names:  # only now, or each sync would wait for the last rename too
            (draft / name).replace(self.pieces / name)
        sync_path(self.pieces)

    def _on_unwanted(self, digest: str) -> None:
        if is_snapshot(digest):
            self._has_garbage.set()

    def _sweep(self, arriving: list[Path]) -> None:
        if not self.pieces.exists():
            return
        needed: set[bytes] = set()
        for path in (*arriving, *self.pieces.with_name("blobs").glob(f"{SNAPSHOT}*")):
            with contextlib.suppress(FileNotFoundError, ValueError):  # it has gone, or is of no use
                needed.update(name for entry in manifest.read(path) for name in entry.pieces())
        with os.scandir(self.pieces) as found:
            for piece in found:
                with contextlib.suppress(FileNotFoundError, ValueError):
                    if bytes.fromhex(piece.name) not in needed:
                        Path(piece.path).unlink()


def _write_pieces(draft: Path, pieces: dict[str, bytes]) -> None:
    for name, data in pieces.items():
        _write(draft / name, data, name)


def _write(path: Path, data: bytes | bytearray, sha256: str) -> None:
    if hashlib.sha256(data).hexdigest() != sha256:
        raise TaskError("data_lost", "the data fails its checksum")
    path.write_bytes(data)
