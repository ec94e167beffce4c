"""A blob over a link: in chunks, in constant memory, with its checksum."""

import asyncio
import hashlib
from collections.abc import Callable

from edgesched._errors import TaskError
from edgesched._protocol.wire import Chunk, End
from edgesched._spec import limits
from edgesched._transport.link import Link, LinkClosed

Progress = Callable[[int], None]  # called with the bytes moved so far
ReadAt = Callable[[int, int], bytes]  # given a size and an offset, as `os.pread` is
_CHUNKS_AHEAD = 2


async def send_blob(
    link: Link, read: ReadAt, size_bytes: int, digest: str | None = None, progress: Progress | None = None
) -> None:
    """Without a digest, it is worked out on the way."""
    checksum = hashlib.sha256()

    def take(count: int, offset: int) -> bytes:
        data = read(count, offset)
        if digest is None:
            checksum.update(data)
        return data

    sent = 0
    while sent < size_bytes:
        data = await asyncio.to_thread(take, min(limits.CHUNK_BYTES, size_bytes - sent), sent)
        if not data:
            raise TaskError("data_lost", f"the data ended after {sent:,} of {size_bytes:,} bytes")
        link.send(Chunk(data))
        await link.drain()
        sent += len(data)
        if progress:
            progress(sent)
    link.send(End(digest or checksum.hexdigest()))


async def receive_blob(
    link: Link,
    write: Callable[[bytes], object],
    size_bytes: int,
    digest: str | None = None,
    progress: Progress | None = None,
) -> str:
    """Returns the digest, checked against the given one or else the sender's."""
    checksum = hashlib.sha256()

    def keep(chunks: list[bytes]) -> None:
        for data in chunks:
            checksum.update(data)
            write(data)

    received, chunks, loop = 0, [], asyncio.get_running_loop()
    keeping: asyncio.Future[None] | None = None  # on a thread, while the next chunks come
    try:
        while isinstance(message := await link.receive(), Chunk):
            received += len(message.data)
            if received > size_bytes:
                raise TaskError("invalid", f"the sender went past the {size_bytes:,} bytes that it announced")
            chunks.append(message.data)
            if keeping is None or keeping.done() or len(chunks) >= _CHUNKS_AHEAD or received == size_bytes:
                if keeping:
                    await keeping
                keeping, chunks = loop.run_in_executor(None, keep, chunks), []
            if progress:
                progress(received)
    except asyncio.CancelledError:
        if keeping:  # a write that hangs or fails must not take the place of this
            keeping.cancel()
            keeping = None
        raise
    finally:
        if keeping:  # or it might write into the next holder's copy
            await keeping
    if not isinstance(message, End):
        raise LinkClosed(f"expected End, got {type(message).__name__}")
    if received != size_bytes or checksum.hexdigest() != (digest or message.digest):
        raise TaskError("data_lost", "the data fails its checksum")
    return checksum.hexdigest()
