"""Reads a command's logs from the nodes that ran it or have a copy, attempt after attempt, each byte once."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from edgesched._background import BackgroundTasks
from edgesched._errors import TaskError, Unreachable
from edgesched._protocol.wire import Addresses, End, LocateLogs, LogPlace, LogPlaces, Printed, ReadLog
from edgesched._sdk.connection import OUTAGE_S, Connection
from edgesched._spec.task import Report
from edgesched._text import quoted
from edgesched._transport.dial import dial
from edgesched._transport.link import LinkClosed

_SOONEST_S, _LATEST_S = 0.02, 1.0  # between questions to the coordinator
_SILENCE_S = 10.0
_ABSENCE_S = 4.0  # a node seems down for a moment in a failover


class Text(NamedTuple):
    rank: int
    stream: int  # 1: stdout, 2: stderr
    data: bytes


class Missing(NamedTuple):
    why: str
    for_now: bool  # its node cannot be reached


class Began(NamedTuple):
    rank: int
    nodes: tuple[str, ...]  # of the attempt whose text comes next, by rank


class Waits(NamedTuple):
    report: Report


class Preempted(NamedTuple):
    """Comes after all that the attempt printed."""


class Delayed(NamedTuple):
    why: str


Event = Text | Missing | Began | Waits | Preempted | Delayed


@dataclass
class _Position:
    """How far one member's log of one attempt has been read."""

    place: LogPlace
    rank: int
    node: str
    offset: int = 0
    has_copy: bool = False  # another node has given all that it has of it

    def __str__(self) -> str:
        return f"the log {f'of rank {self.rank} ' * (len(self.place.members) > 1)}on {self.node}"


class LogReader:
    def __init__(
        self, connection: Connection, task_id: str, on_event: Callable[[Event], Awaitable[None]]
    ) -> None:
        """Nothing more is read while `on_event` is busy."""
        self._connection = connection
        self._request = LocateLogs(task_id)
        self._on_event = on_event
        self._places: LogPlaces
        self._located = asyncio.Event()
        self._wanted = asyncio.Event()
        self._follow = False
        self._preemptions = 0  # those told, or from before the first look
        self._absent_since: dict[str, float] = {}  # by node
        self._addresses: dict[str, Addresses] = {}  # the last known

    async def read(self, rank: int | None) -> None:
        """What there is now: of one rank, or of each in turn."""
        for one in await self._ranks(rank):
            for place in self._places.attempts:
                await self._read_attempt(place, one)

    async def follow(self, rank: int | None) -> Report:
        """Returns once the task has ended, and all that it printed is told."""
        self._follow = True
        ranks = await self._ranks(rank)
        self._preemptions = self._places.preemptions
        work = [self._follow_rank(one, reports_causes=one == ranks[0]) for one in ranks]
        background = BackgroundTasks()
        try:
            await asyncio.gather(*map(background.start, [*work, self._keep_located()]))
        finally:
            await background.close()
        return self._places.report

    async def _ranks(self, rank: int | None) -> range:
        await self._locate()
        size = self._places.gang_size
        if rank is None:
            return range(size)
        if not isinstance(rank, int) or not 0 <= rank < size:
            ranks = "only rank 0" if size == 1 else f"ranks 0 to {size - 1}"
            raise TaskError("invalid", f"{quoted(self._request.id)} has {ranks}, and no rank {quoted(rank)}")
        return range(rank, rank + 1)

    async def _locate(self) -> None:
        self._places = await self._connection.call(self._request, LogPlaces)
        for place in self._places.attempts:
            self._addresses |= {one.node: one.addresses for one in place.members if one.addresses}
        self._located.set()
        self._located.clear()

    async def _keep_located(self) -> None:
        """Output goes on flowing while there is no coordinator."""
        pause_s, heard_at = _SOONEST_S, time.monotonic()
        while not self._places.report.final:
            await asyncio.sleep(_SOONEST_S)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause_s):
                    await self._wanted.wait()
            pause_s = _SOONEST_S if self._wanted.is_set() else min(_LATEST_S, pause_s * 1.5)
            self._wanted.clear()
            try:
                await self._locate()
            except Unreachable as error:
                if time.monotonic() - heard_at > OUTAGE_S:
                    raise
                await self._on_event(Delayed(str(error)))
                continue
            if self._places.report.reason and pause_s > _LATEST_S / 4:  # a short wait is not worth a word
                await self._on_event(Waits(self._places.report))
            heard_at = time.monotonic()

    async def _follow_rank(self, rank: int, *, reports_causes: bool) -> None:
        done: set[int] = set()
        has_ended = False  # an attempt, and no cause has been told
        while True:
            if has_ended and self._places.preemptions > self._preemptions:
                self._preemptions, has_ended = self._preemptions + 1, False
                await self._on_event(Preempted())
            done &= {place.attempt for place in self._places.attempts}
            if place := next((one for one in self._places.attempts if one.attempt not in done), None):
                await self._read_attempt(place, rank)
                done.add(place.attempt)
                has_ended = reports_causes
                self._wanted.set()
            elif self._places.report.final:
                return
            else:
                await self._located.wait()

    def _is_listed(self, place: LogPlace) -> bool:
        return any(one.attempt == place.attempt for one in self._places.attempts)

    def _may_go_on(self, place: LogPlace) -> bool:
        latest = [one.attempt for one in self._places.attempts[-1:]]
        return self._follow and not self._places.report.final and latest == [place.attempt]

    async def _read_attempt(self, place: LogPlace, rank: int) -> None:
        at = _Position(place, rank, place.members[rank].node)
        await self._on_event(Began(rank, tuple(member.node for member in place.members)))
        while True:
            may_go_on, offset = self._may_go_on(place), at.offset
            if (error := await self._relay_any(at)) is None:
                return None
            if isinstance(error, TaskError):
                if error.code not in ("not_found", "data_lost"):
                    raise error
                if error.code == "not_found" and not self._is_listed(place):
                    return None  # the node refused it
                if error.code == "data_lost" or not may_go_on:  # else its Assign is on the way
                    why = "its node lost it, and its copy has no end" if at.has_copy else error.message
                    why = error.message if error.code == "data_lost" else why
                    return await self._on_event(Missing(f"{at} is incomplete: {why}", False))
            elif at.offset > offset:
                continue  # a node hangs up on a reader that pauses for long
            else:
                absent_s = time.monotonic() - self._absent_since.setdefault(at.node, time.monotonic())
                why = f"{at} cannot be read: {error if self._is_up(at.node) else 'the node is down'}"
                if not self._follow or (absent_s > _ABSENCE_S and not may_go_on):
                    if at.has_copy:
                        why = f"{at} may lack its last lines: that node is away, and this is its copy"
                    return await self._on_event(Missing(why, not at.has_copy))
                if absent_s > _ABSENCE_S:
                    await self._on_event(Delayed(why))
            await asyncio.sleep(_LATEST_S / 4)

    async def _relay_any(self, at: _Position) -> TaskError | ConnectionError | None:
        """From the node that ran it, or from a copy. Returns why the first could not give it all."""
        if not (is_up := self._is_up(at.node)) and await self._relay_copies(at):
            return None
        error = await self._relay(at, self._addresses.get(at.node, ()), follow=self._is_followed(at))
        is_early = isinstance(error, TaskError) and error.code == "not_found" and self._may_go_on(at.place)
        return None if error and is_up and not is_early and await self._relay_copies(at) else error

    async def _relay_copies(self, at: _Position) -> bool:
        """Whether one had its end."""
        for holder in self._places.copies.get(at.node, ()):
            if (error := await self._relay(at, holder.addresses, follow=False)) is None:
                return True
            at.has_copy |= isinstance(error, TaskError) and error.code == "data_lost"
        return False

    async def _relay(
        self, at: _Position, addresses: Addresses, *, follow: bool
    ) -> TaskError | ConnectionError | None:
        """Tells what one connection brings, and returns why that ended early."""
        places = self._places
        request = ReadLog(
            places.service, places.report.id or "", at.place.attempt, at.offset, follow, at.rank, at.node
        )
        try:
            link = await dial(addresses, self._connection.context, request)
        except ConnectionError as error:
            return error
        try:
            while not isinstance(answer := await link.receive(_SILENCE_S), End):
                if isinstance(answer, Printed):
                    await self._tell(at, answer)
                    if follow and not self._is_followed(at):
                        return LinkClosed("it has left the mesh")
        except (TaskError, LinkClosed) as error:  # not a failure of `on_event`, such as a broken pipe
            return error
        finally:
            link.close()
        return None

    async def _tell(self, at: _Position, printed: Printed) -> None:
        self._absent_since.pop(at.node, None)
        if (dropped := printed.offset - len(printed.data) - at.offset) > 0:
            why = f"{dropped:,} bytes of {at} were dropped: it grew too long, or the disk failed"
            await self._on_event(Missing(why, False))
        if printed.data:
            await self._on_event(Text(at.rank, printed.stream, printed.data))
        at.offset = printed.offset

    def _is_followed(self, at: _Position) -> bool:
        """On a node that is cut off, an attempt may run on beside its successor."""
        return self._may_go_on(at.place) or (self._follow and self._is_up(at.node))

    def _is_up(self, node: str) -> bool:
        return any(one.node == node and one.addresses for at in self._places.attempts for one in at.members)
