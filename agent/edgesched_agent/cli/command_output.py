"""Shows what a command printed: unchanged to a pipe, and made harmless to a terminal."""

import asyncio
import codecs
import contextlib
import json
import os
import queue
import re
import select
import threading
from concurrent.futures import Future

from edgesched._sdk.logs import Began, Delayed, Event, Missing, Preempted, Text, Waits
from edgesched_agent.config.escaping import printable

_LINE_BYTES = 1 << 16  # a gang's longer line is shown in parts
_COLOUR = r"\x1b\[[0-9;:]{0,64}m"
_SEQUENCE = re.compile(rf"({_COLOUR}|[\t\n\r\x08]+)|\x1b\[[0-?]{{0,64}}[ -/]?[@-~]|\x1b\(B")
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]?|\()?\Z")
_STREAMS = {1: "stdout", 2: "stderr"}


class _TerminalFilter:
    """Passes colours and what a progress bar needs. Drops cursor moves, and spells out the rest."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._held = ""
        self.coloured = False

    def feed(self, data: bytes, *, final: bool) -> bytes:
        text, self._held = self._held + self._decoder.decode(data, final), ""
        if not final and (unfinished := _UNFINISHED.search(text)):
            text, self._held = text[: unfinished.start()], unfinished[0]
        parts = _SEQUENCE.split(text)
        shown = "".join((part or "") if index % 2 else printable(part) for index, part in enumerate(parts))
        self.coloured = self.coloured or "\x1b" in shown
        return (shown + "\x1b[0m" * (final and self.coloured)).encode()


class _Prefixer:
    """Lets through whole lines only, so that two ranks never share one."""

    def __init__(self, prefix: bytes) -> None:
        self._prefix = prefix
        self._held = b""
        self._after_return = False

    def feed(self, data: bytes, *, final: bool) -> bytes:
        data, shown = self._held + data, b""
        if self._after_return and data.startswith(b"\n"):
            data, shown = data[1:], b"\n"
        self._after_return = data.endswith(b"\r")
        lines, self._held = data.splitlines(keepends=True), b""
        if lines and not data.endswith((b"\n", b"\r")):
            if final or len(lines[-1]) >= _LINE_BYTES:
                lines[-1] += b"\n"
            else:
                self._held = lines.pop()
        return shown + b"".join(self._prefix + line for line in lines)


class _AsJson:
    def __init__(self, rank: int, stream: int) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._fields = {"rank": rank, "stream": _STREAMS[stream]}

    def feed(self, data: bytes, *, final: bool) -> bytes:
        if not (text := self._decoder.decode(data, final)):
            return b""
        line = json.dumps(self._fields | {"text": text}, separators=(",", ":"))
        return line.encode() + b"\n"


_Filter = _TerminalFilter | _Prefixer | _AsJson


class _Writer:
    """Writes on a thread that nobody waits for, so that Ctrl-C works while a pipe is full."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[int, bytes, Future[None]]] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    async def write(self, descriptor: int, data: bytes) -> None:
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        self._jobs.put((descriptor, data, done))
        await asyncio.wrap_future(done)

    def _work(self) -> None:
        while True:
            descriptor, data, done = self._jobs.get()
            try:
                while data:
                    select.select([], [descriptor], [])
                    with contextlib.suppress(BlockingIOError):
                        data = data[os.write(descriptor, data) :]
            except OSError as error:
                done.set_exception(error)
            else:
                done.set_result(None)


class CommandOutput:
    """The command's stdout and stderr go to ours. Our own remarks go to stderr."""

    def __init__(self, task_id: str, *, all_ranks: bool, narrate: bool, as_json: bool = False) -> None:
        self._task_id = task_id
        self._all_ranks = all_ranks
        self._narrate = narrate
        self._as_json = as_json
        self._writer = _Writer()
        self._on_terminal = {stream: os.isatty(stream) for stream in _STREAMS}
        self._filters: dict[tuple[int, int], list[_Filter]] = {}  # by rank and stream
        self._mid_line = False  # where stderr goes
        self._ran = False
        self._told = ""
        self.unreachable = False  # some log, for now

    async def tell(self, event: Event) -> None:
        match event:
            case Text(rank, stream, data):
                await self._show(rank, stream, data, final=False)
            case Began(rank, nodes):
                await self._begin(rank, nodes)
            case Missing(why, for_now):
                self.unreachable = self.unreachable or for_now
                await self._remark(f"Task {self._task_id}: {why}")
            case Waits(report):
                await self._remark_once(f"Task {self._task_id} waits: {report.reason}")
            case Preempted():
                await self._remark(f"Task {self._task_id} was preempted, and queues again")
            case Delayed(why):
                await self._remark_once(f"{why}; still trying")

    async def finish(self) -> None:
        for rank, stream in list(self._filters):
            await self._show(rank, stream, b"", final=True)
        self._filters.clear()

    async def end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            await self._writer.write(2, b"\n")

    def abandon(self) -> None:
        """Leaves a terminal in its own colours."""
        for (_, stream), filters in self._filters.items():
            if any(isinstance(one, _TerminalFilter) and one.coloured for one in filters):
                with contextlib.suppress(OSError):
                    os.write(stream, b"\x1b[0m")
                return

    async def _begin(self, rank: int, nodes: tuple[str, ...]) -> None:
        for stream in _STREAMS:
            if (rank, stream) in self._filters:
                await self._show(rank, stream, b"", final=True)
            filters: list[_Filter] = [_TerminalFilter()] if self._on_terminal[stream] else []
            if self._all_ranks and len(nodes) > 1:
                filters.append(_Prefixer(b"[%d] " % rank))
            self._filters[rank, stream] = [_AsJson(rank, stream)] if self._as_json else filters
        if rank == 0 or not self._all_ranks:
            again, self._ran, self._told = self._ran, True, ""
            if again or self._narrate:
                await self._remark(f"Task {self._task_id} starts {'again ' * again}on {', '.join(nodes)}")

    async def _show(self, rank: int, stream: int, data: bytes, *, final: bool) -> None:
        for one in self._filters[rank, stream]:
            data = one.feed(data, final=final)
        if data:
            descriptor = 1 if self._as_json else stream
            if (descriptor == 2 or all(self._on_terminal.values())) and data != b"\x1b[0m":
                self._mid_line = not data.removesuffix(b"\x1b[0m").endswith(b"\n")
            await self._writer.write(descriptor, data)

    async def _remark_once(self, line: str) -> None:
        """A reason whose figures move is still the same reason."""
        if (gist := re.sub(r"[\d.,]+", "", line)) != self._told:
            self._told = gist
            await self._remark(line)

    async def _remark(self, line: str) -> None:
        await self.end_line()
        await self._writer.write(2, printable(line).encode() + b"\n")
