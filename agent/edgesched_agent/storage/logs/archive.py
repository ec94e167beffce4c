"""Every log of this node: saves them, takes others' copies, serves readers, and deletes the old."""

import asyncio
import contextlib
import hashlib
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from edgesched._errors import TaskError
from edgesched._protocol.records import OPERATOR, Service
from edgesched._protocol.wire import Assign, LogPart, LogsHeld, Neighbours, ReadLog, Ready
from edgesched._spec import limits
from edgesched._transport.link import Link
from edgesched_agent.node.local import LocalNode
from edgesched_agent.process.timer import wait_for_event
from edgesched_agent.storage.logs import copying
from edgesched_agent.storage.logs.copier import PATIENCE_S, LogCopier
from edgesched_agent.storage.logs.segments import measure, room_taken, sync_log
from edgesched_agent.storage.logs.sending import send_log
from edgesched_agent.storage.logs.writer import LogWriter
from edgesched_coordinator.ledger.clashes import former_id

_BACKLOG_BYTES = 32 * limits.MIB  # in memory, over all logs; then commands pause, unless the disk has failed
_BURST_BYTES = limits.LOG_BYTES  # the same for what no pause holds back: the last output of many commands
_TURN_BYTES = 4 * limits.MIB  # of one log, before the others are saved
_UNSAVED_LOGS = 256  # closed ones, which wait in memory for room on the disk
_GROUP_S = 0.01  # a trickle of lines is saved at most this often
_RETRY_S = 1.0
_EXPIRE_S = 600.0
_SORT_S = 1.0
_IDLE_LINK_S = 600.0
_ASSIGN_WAIT_S = 1.0


class _Kept(NamedTuple):
    size_bytes: int
    closed_at: float
    origin: str | None = None  # of a copy: the node that ran the command


def _name(service: str, task_id: str, attempt: int, rank: int = 0) -> str:
    """An id may be `..`, and a disk may ignore letter case."""
    key = (service, task_id, attempt, rank) if rank else (service, task_id, attempt)
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


class Logs:
    def __init__(self, state_dir: Path, node: LocalNode) -> None:
        self._folder = state_dir / "logs"
        self._node = node
        self._copier = LogCopier(self._folder, node, self._about)
        self._live: dict[str, LogWriter] = {}  # open, or not all saved
        self._kept: dict[str, _Kept] = {}  # the oldest first
        self._kept_bytes = 0
        self._sort_at: float | None = None  # once copies of old logs have upset that order
        self._saved, self._is_awaited = asyncio.Event(), asyncio.Event()
        self._written = asyncio.Event()
        self._opened = asyncio.Event()
        self._stopped = False

    def open(self, assign: Assign, hold: Callable[[bool], None] = lambda _: None) -> LogWriter:
        """Call as soon as the attempt is admitted. `hold` is told whether to pause it. Never raises."""
        name = _name(
            assign.service, assign.task.id, assign.attempt, assign.launch.rank if assign.launch else 0
        )
        self._forget(name)
        writer = self._live[name] = LogWriter(self._folder / name, lambda: self._on_write(writer), hold)
        self._opened.set()
        self._opened.clear()
        return writer

    async def copied(self, writer: LogWriter) -> None:
        """Returns once all that was written is synced here, and is on another node if any can take it."""
        with contextlib.suppress(TimeoutError):
            while writer.backlog and not (writer.appender.failing or self._stopped):
                self._is_awaited.set()
                async with asyncio.timeout(PATIENCE_S):
                    await self._saved.wait()
        syncing = asyncio.to_thread(sync_log, self._folder / writer.name)
        await asyncio.gather(syncing, self._copier.copied(writer.name))

    def set_neighbours(self, neighbours: Neighbours) -> None:
        self._copier.set_neighbours(neighbours, (*self._live, *reversed(self._kept)))

    async def run(self) -> None:
        try:
            if self._folder.is_dir():
                for name, kept in await asyncio.to_thread(self._find):
                    if name not in self._live and name not in self._kept:
                        self._keep(name, kept)
                self._copier.offer(reversed(self._kept))
            while True:
                for name, writer in list(self._live.items()):
                    await self._save(name, writer)
                await self._expire()
                await self._rest()
        finally:
            self._stopped = True
            for writer in self._live.values():
                self._on_write(writer)
            self._saved.set()
            await self._copier.close()

    async def take_copies(self, link: Link) -> None:
        link.send(Ready())
        while True:
            match message := await link.receive(_IDLE_LINK_S):
                case LogPart(name) if name.isalnum() and self._takes(name, message.origin):
                    link.send(LogsHeld({name: await self._take_part(message)}))
                case LogPart(name):
                    link.send(LogsHeld({name: {}}))
                case LogsHeld(asked):
                    link.send(
                        LogsHeld(await asyncio.to_thread(self._sizes, list(filter(str.isalnum, asked))))
                    )

    async def serve(self, link: Link, request: ReadLog, service: Service) -> None:
        if service.name not in (OPERATOR, request.service):
            raise TaskError("forbidden", f"the service {service.name!r} may read only its own logs")
        name = _name(request.service, former_id(request.id), request.attempt, request.rank)
        if name not in self._live and name not in self._kept:
            name = _name(request.service, request.id, request.attempt, request.rank)
        if (
            request.rank
            and self._origin(unranked := _name(request.service, request.id, request.attempt)) == request.node
        ):
            name = unranked  # release 0.1.0 gave every rank's log one name
        if name not in self._live and not await asyncio.to_thread((self._folder / name).is_dir):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ASSIGN_WAIT_S * request.follow):
                    while name not in self._live and name not in self._kept:
                        await self._opened.wait()
            if name not in self._live and name not in self._kept:
                raise TaskError("not_found", "the attempt never started there, or its log has been deleted")
        await send_log(link, request, self._folder / name, self._live.get(name))

    def _origin(self, name: str) -> str | None:
        """The node that ran the command of a kept log."""
        return (kept.origin or self._node.profile.name) if (kept := self._kept.get(name)) else None

    def _takes(self, name: str, origin: str) -> bool:
        """A copy never goes over another node's log."""
        return name not in self._live and self._origin(name) in (None, origin)

    async def _take_part(self, part: LogPart) -> copying.Sizes:
        try:
            sizes = await asyncio.to_thread(copying.write_part, self._folder / part.name, part)
        except OSError as error:
            raise TaskError("too_large", f"it cannot write to its disk: {error.strerror}") from None
        if sizes:
            self._forget(part.name)
            self._keep(
                part.name, _Kept(room_taken(sizes.values()), time.monotonic() - part.age_s, part.origin)
            )
            self._copier.changed(part.name, part.origin)
            self._written.set()
        return sizes

    def _sizes(self, names: list[str]) -> dict[str, copying.Sizes]:
        return {name: copying.sizes_of(self._folder / name) for name in names}

    def _about(self, name: str) -> tuple[str | None, float] | None:
        if kept := self._kept.get(name):
            return kept.origin, time.monotonic() - kept.closed_at
        return (None, 0.0) if name in self._live else None

    def _on_write(self, writer: LogWriter) -> None:
        if self._stopped:  # this is the last output of commands that end with the agent
            writer.note_stored(writer.appender.append(list(writer.backlog), self._room_bytes()))
        self._bound(writer)
        self._written.set()

    def _bound(self, writer: LogWriter) -> None:
        failing, count = writer.appender.failing, max(1, len(self._live))
        writer.hold(not failing and writer.backlog_bytes > min(2 * _TURN_BYTES, _BACKLOG_BYTES // count))
        room_bytes = _BACKLOG_BYTES if failing else _BURST_BYTES
        share_bytes = room_bytes // count
        if writer.backlog_bytes > share_bytes:
            others_bytes = sum(one.backlog_bytes for one in self._live.values() if one is not writer)
            writer.shed(max(share_bytes, room_bytes - others_bytes))

    def _room_bytes(self) -> int:
        return min(limits.LOG_BYTES, limits.NODE_LOG_BYTES // max(1, len(self._live)))

    async def _save(self, name: str, writer: LogWriter) -> None:
        appender, room_bytes = writer.appender, self._room_bytes()
        if writer.backlog or (appender.size_bytes > room_bytes and appender.can_shrink):
            pieces = writer.after(0, _TURN_BYTES)
            writer.note_stored(await asyncio.to_thread(appender.append, pieces, room_bytes))
            self._copier.changed(name)
            self._saved.set()
            self._saved.clear()
            if writer.backlog and not appender.failing:
                self._written.set()
        self._bound(writer)
        if writer.closed and not writer.backlog:
            self._retire(name, writer)

    async def _rest(self) -> None:
        writers = self._live.values()
        failing = any(writer.appender.failing for writer in writers)
        if failing or sum(writer.backlog_bytes for writer in writers) < 64 * limits.KIB:
            await wait_for_event(self._is_awaited, _GROUP_S)
        await wait_for_event(self._written, _RETRY_S if failing or self._sort_at else _EXPIRE_S)

    def _retire(self, name: str, writer: LogWriter) -> None:
        if self._live.get(name) is writer:
            del self._live[name]
            self._keep(name, _Kept(writer.appender.size_bytes, time.monotonic()))

    def _keep(self, name: str, kept: _Kept) -> None:
        if self._kept and kept.closed_at < self._kept[next(reversed(self._kept))].closed_at - _SORT_S:
            self._sort_at = self._sort_at or time.monotonic() + _SORT_S
        self._kept[name] = kept
        self._kept_bytes += kept.size_bytes

    def _forget(self, name: str) -> None:
        if kept := self._kept.pop(name, None):
            self._kept_bytes -= kept.size_bytes

    async def _expire(self) -> None:
        unsaved = [(name, one) for name, one in self._live.items() if one.closed and one.appender.failing]
        for name, writer in unsaved[:-_UNSAVED_LOGS]:
            self._retire(name, writer)
        if self._sort_at:
            if time.monotonic() < self._sort_at:
                return
            self._kept, self._sort_at = (
                dict(sorted(self._kept.items(), key=lambda one: one[1].closed_at)),
                None,
            )
        room_bytes = limits.NODE_LOG_BYTES - sum(one.appender.size_bytes for one in self._live.values())
        while self._kept and not self._sort_at:
            name, oldest = next(iter(self._kept.items()))
            fits = self._kept_bytes <= room_bytes and len(self._kept) <= limits.NODE_LOGS
            if fits and time.monotonic() - oldest.closed_at < limits.RETENTION_S:
                return
            self._forget(name)
            await asyncio.to_thread(shutil.rmtree, self._folder / name, ignore_errors=True)

    def _find(self) -> list[tuple[str, _Kept]]:
        """What earlier runs of the agent left, the oldest first.

        An agent that runs deletes a log after a day. So a longer gap between the dates of two logs, or before
        now, is time switched off or a wrong clock, and makes no log older.
        """
        dated, found, age_s, later_s = [], [], 0.0, time.time()
        for folder in self._folder.glob("*"):
            with contextlib.suppress(OSError):
                size_bytes, written_s = measure(folder)
                dated.append((written_s, folder.name, size_bytes, copying.origin_of(folder)))
        for written_s, name, size_bytes, origin in sorted(dated, reverse=True):
            if 0 < (gap_s := later_s - written_s) < limits.RETENTION_S:
                age_s += gap_s
            later_s = written_s
            found.append((name, _Kept(size_bytes, time.monotonic() - age_s, origin)))
        return found[::-1]
