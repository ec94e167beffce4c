"""Moves a checkpoint between a command's folder and the node's store."""

import asyncio
import json
from asyncio.subprocess import PIPE
from collections.abc import Callable
from pathlib import Path
from typing import IO

from edgesched._errors import TaskError
from edgesched._protocol.commands import Checkpoint
from edgesched._protocol.wire import Source
from edgesched_agent.drivers.command import archive
from edgesched_agent.process import children
from edgesched_agent.process.users import User
from edgesched_agent.storage.blob_fetcher import BlobFetcher
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_coordinator.data.replication import checkpoint_file


async def restore(source: Source, folder: Path, user: User | None, fetcher: BlobFetcher) -> None:
    """Pin the blob first. Raises TaskError."""
    try:
        path = await fetcher.gather(checkpoint_file(Checkpoint(source.digest, source.size_bytes)).ref, source)
        with path.open("rb") as file:
            await _run("unpack", folder, file, user)
    except TaskError as error:
        code = "overloaded" if error.code == "too_large" else error.code  # another node may have room
        raise TaskError(code, f"cannot restore the checkpoint: {error.message}") from None
    except OSError as error:
        raise TaskError("crashed", f"cannot restore the checkpoint: {error}") from None


async def save(
    folder: Path, user: User | None, store: BlobStore, note: Callable[[str], None], *, even_empty: bool
) -> Checkpoint | None:
    """Raises TaskError."""
    try:
        size_bytes = await asyncio.to_thread(archive.measure, folder)
    except (OSError, ValueError) as error:
        raise TaskError("too_large", str(error)) from None
    if not (size_bytes or even_empty):
        return None
    with store.new_file(size_bytes) as path:
        with path.open("wb") as file:
            digest, skipped, first = json.loads(await _run("pack", folder, file, user))
        packed = Checkpoint(digest, path.stat().st_size)
        with store.pinned(digest):
            await store.adopt(path, digest)
            await store.hold(checkpoint_file(packed).holding)
    if skipped:
        more = f" and {skipped - 1:,} more" if skipped > 1 else ""
        note(f"the checkpoint leaves out {first[0]!r}{more}: it holds files, folders and links within itself")
    return packed


async def _run(verb: str, folder: Path, file: IO[bytes], user: User | None) -> bytes:
    child = await children.spawn_module(
        archive.__name__,
        *(verb, str(folder), str(file.fileno()), json.dumps(user)),
        pass_fds=[file.fileno()],
        stdout=PIPE,
        stderr=PIPE,
    )
    try:
        answer, errors = await child.communicate()
    finally:
        await children.stop(child)
    if child.returncode:
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2][:500]
        raise TaskError("crashed", cause or f"the {verb}er {children.exit_text(child.returncode)}")
    return answer
