"""Gets a blob from the first of its holders that can supply it."""

import ssl
import time
from collections.abc import Callable
from contextlib import closing

from edgesched._errors import Code, TaskError
from edgesched._protocol.data import is_made_up
from edgesched._protocol.wire import Download, Located, Ready, Source
from edgesched._transport.blob_stream import Progress, receive_blob
from edgesched._transport.dial import dial


class HolderAway(TaskError):
    """A node that may have the blob could not be reached, or has just given its copy up. Ask again."""


async def fetch_blob(
    context: ssl.SSLContext,
    source: Source,
    ref: str,
    start: Callable[[], Callable[[bytes], object]],
    progress: Progress | None = None,
) -> tuple[str, float, str]:
    """Returns the node that supplied it, how many ms the bytes took, and their SHA-256.

    `start` is called before each holder is tried, and returns where to write from the top.
    """
    problems, kind = [], TaskError
    code: Code = "data_lost"
    expected = None if is_made_up(source.digest) else source.digest  # else the holder tells what it saved
    for holder in source.holders:
        try:
            with closing(await dial(holder.addresses, context, Download(source.digest, ref))) as link:
                while not isinstance(await link.receive(), Ready):
                    pass  # it says `Preparing`
                began = time.perf_counter()
                sha256 = await receive_blob(link, start(), source.size_bytes, expected, progress)
        except (ConnectionError, TaskError) as error:
            if isinstance(error, BrokenPipeError):
                raise  # the writer's: a link that breaks is a LinkClosed
            if isinstance(error, TaskError) and error.code == "overloaded":
                code = error.code  # it has the data, but no room to save it
            if isinstance(error, ConnectionError) or error.code == "not_found":
                kind = HolderAway
            problems.append(f"{holder.node}: {error.message if isinstance(error, TaskError) else error}")
        else:
            return holder.node, (time.perf_counter() - began) * 1000, sha256
    raise kind(code, f"no node could supply {ref} ({'; '.join(problems) or 'none holds it'})")


async def fetch_whole(context: ssl.SSLContext, located: Located) -> bytearray:
    data = bytearray()

    def start() -> Callable[[bytes], object]:
        data.clear()
        return data.extend

    await fetch_blob(context, located.source, located.holding.ref, start)
    return data
