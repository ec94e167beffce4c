"""A version's files, under the names by which its graph knows them."""

import asyncio
import os
import secrets
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from edgesched._errors import TaskError
from edgesched._protocol.wire import Host
from edgesched._spec.models import is_inside
from edgesched._text import quoted
from edgesched_agent.storage.blob_fetcher import BlobFetcher
from edgesched_agent.storage.blob_store import BlobStore

FILES, CACHE = "files", "cache"


@asynccontextmanager
async def laid_out(host: Host, store: BlobStore, fetcher: BlobFetcher) -> AsyncIterator[Path]:
    """Gives a folder that has them in FILES. It is in the spool, which a start clears. Raises TaskError."""
    files, folder = host.version.files, store.spool / f"model-{secrets.token_hex(8)}"
    with store.pinned(*(source.digest for source in host.sources)):
        try:
            for file, source in zip(files, host.sources, strict=True):
                if not is_inside(file.path):
                    raise TaskError("invalid", f"the file {quoted(file.path)} is outside the model's folder")
                blob = await fetcher.gather(f"the model's file {quoted(file.path)}", source)
                try:
                    await _place(blob, folder / FILES / file.path, store)
                except OSError as error:
                    problem = f"cannot store the model's file {quoted(file.path)}: {error.strerror}"
                    raise TaskError("unplaceable", problem) from None
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


async def _place(blob: Path, path: Path, store: BlobStore) -> None:
    """onnxruntime refuses a symbolic link that leaves the graph's folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(blob, path)
    except OSError:  # FAT has no hard links
        with store.new_file(blob.stat().st_size) as copy:
            await asyncio.to_thread(shutil.copyfile, blob, copy)
            copy.replace(path)
