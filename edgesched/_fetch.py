"""Gets a blob from the first of its holders that can supply it."""

import ssl
import time
from collections.abc import Callable

from edgesched._dial import dial
from edgesched._errors import TaskError
from edgesched._stream import Progress, receive_blob
from edgesched._wire import Download, Located, Ready, Source


async def fetch_blob(
    context: ssl.SSLContext,
    source: Source,
    ref: str,
    start: Callable[[], Callable[[bytes], object]],
    progress: Progress | None = None,
) -> tuple[str, float]:
    """Returns the node that supplied it and how many ms the bytes took.

    `start` is called before each holder is tried, and returns where to write from the top.
    """
    problems = []
    for holder in source.holders:
        link = None
        try:
            link = await dial(holder.addresses, context, Download(source.digest, ref))
            await link.expect(Ready)
            began = time.perf_counter()
            await receive_blob(link, start(), source.size_bytes, source.digest, progress)
        except (ConnectionError, TaskError) as error:
            if isinstance(error, BrokenPipeError):
                raise  # the writer's: a link that breaks is a LinkClosed
            problems.append(f"{holder.node}: {error.message if isinstance(error, TaskError) else error}")
        else:
            return holder.node, (time.perf_counter() - began) * 1000
        finally:
            if link:
                link.close()
    raise TaskError("data_lost", f"no node could supply {ref} ({'; '.join(problems) or 'none holds it'})")


async def fetch_whole(context: ssl.SSLContext, located: Located) -> bytearray:
    holding, data = located.holding, bytearray()

    def start() -> Callable[[bytes], object]:
        data.clear()
        return data.extend

    await fetch_blob(context, Source(holding.digest, holding.size_bytes, located.holders), holding.ref, start)
    return data
