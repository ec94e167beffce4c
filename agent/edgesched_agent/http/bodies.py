"""The bodies of requests and replies: their bounds, their compression, and threads for the large ones."""

import asyncio
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError

from edgesched._errors import TaskError
from edgesched._spec.limits import CHUNK_BYTES
from edgesched._text import quoted, size_text
from edgesched._transport.link import STALL_TIMEOUT_S
from edgesched_agent.http import limits

T = TypeVar("T")
Hold = Callable[[int], None]

_WINDOW_BITS = {"gzip": 31, "x-gzip": 31, "deflate": 15}
_QUICK_DEFLATED_BYTES = 1024  # inflates to 1 MiB at most


class Bodies:
    def __init__(self) -> None:
        self._held_bytes = 0
        # Few, as each competes with the loop for the interpreter. The loop's own must stay free for the disk.
        self._threads = ThreadPoolExecutor(2, "http")

    async def work(self, quick: bool, job: Callable[[], T]) -> T:
        return job() if quick else await asyncio.get_running_loop().run_in_executor(self._threads, job)

    @contextmanager
    def room(self) -> Iterator[Hold]:
        """Gives a function that counts bytes against the bound of all requests, until the block ends."""
        mine = 0

        def hold(size_bytes: int) -> None:
            nonlocal mine
            if self._held_bytes + size_bytes > limits.HELD_BYTES:
                limit = size_text(limits.HELD_BYTES)
                raise TaskError("overloaded", f"this agent holds its limit of {limit} of HTTP requests")
            mine += size_bytes
            self._held_bytes += size_bytes

        try:
            yield hold
        finally:
            self._held_bytes -= mine

    async def read(self, request: web.Request, hold: Hold) -> bytes:
        coding = request.headers.get("Content-Encoding", "").strip().lower()
        if coding not in ("", "identity", *_WINDOW_BITS):
            problem = f"the Content-Encoding {quoted(coding)} is not supported; use gzip or deflate"
            raise web.HTTPUnsupportedMediaType(text=problem)
        _check_size(request.content_length or 0)
        stream = zlib.decompressobj(_WINDOW_BITS[coding]) if coding in _WINDOW_BITS else None
        parts, sent_bytes, size_bytes = [], 0, 0
        while chunk := await _next_chunk(request):
            _check_size(sent_bytes := sent_bytes + len(chunk))
            while chunk:
                part, chunk = chunk, b""
                if stream:
                    quick = sent_bytes <= _QUICK_DEFLATED_BYTES
                    part, chunk = await self.work(quick, partial(_inflate, stream, part, coding))
                _check_size(size_bytes := size_bytes + len(part))
                hold(len(part))
                parts.append(part)
        if stream and not stream.eof:
            raise TaskError("invalid", f"the body's {coding} data is cut short")
        return await self.work(size_bytes <= 4 * CHUNK_BYTES, lambda: b"".join(parts))


def _inflate(stream: "zlib._Decompress", data: bytes, coding: str) -> tuple[bytes, bytes]:
    """At most a chunk, and the data that is still to be inflated."""
    try:
        part = stream.decompress(data, CHUNK_BYTES)
    except zlib.error as error:
        raise TaskError("invalid", f"the body is not {coding} data: {error}") from None
    if stream.unused_data:
        raise TaskError("invalid", f"the body goes on after the end of its {coding} data")
    return part, stream.unconsumed_tail


def wanted_coding(accept_encoding: str) -> str | None:
    """Libraries list several by default. On a local network, taking that offer costs more than it saves."""
    offers = [offer.partition(";") for offer in accept_encoding.lower().replace(" ", "").split(",")]
    names = [name for name, _, weight in offers if weight.rstrip("0.") != "q="]
    refuses_plain = len(names) < len(offers) and any(name == "identity" for name, _, _ in offers)
    if len(names) == 1 or (refuses_plain and "identity" not in names):
        return next((name for name in names if name in ("gzip", "deflate")), None)
    return None


def compress(body: bytes, coding: str) -> bytes:
    return zlib.compress(body, 1, _WINDOW_BITS[coding])


async def _next_chunk(request: web.Request) -> bytes:
    content = request.content
    try:
        if (chunk := content.read_nowait()) or content.at_eof():
            return chunk
        async with asyncio.timeout(STALL_TIMEOUT_S):
            return await content.readany()
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"no more of the body came for {STALL_TIMEOUT_S:.0f} s") from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise TaskError("invalid", "the body's chunks are malformed or cut short") from None


def _check_size(size_bytes: int) -> None:
    if size_bytes > limits.BODY_BYTES:
        raise TaskError("too_large", f"the body is over the limit of {size_text(limits.BODY_BYTES)}")
