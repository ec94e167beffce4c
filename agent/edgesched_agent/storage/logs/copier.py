"""Keeps each log that this node has on a second node too.

The coordinator names this node's neighbours. Its own logs go to the one after it, and so do its copies from
nodes that have left the circle just before it. Other copies are offered back to the one before, which also
gets this node's own while the one after takes nothing, as when its disk is full.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

from edgesched._background import BackgroundTasks
from edgesched._errors import TaskError
from edgesched._protocol.wire import CopyLogs, Holder, LogPart, LogsHeld, Neighbours, Ready
from edgesched._spec import limits
from edgesched._transport.dial import dial
from edgesched._transport.link import Link
from edgesched_agent.node.local import LocalNode
from edgesched_agent.process.timer import wait_for_event
from edgesched_agent.storage.logs.copying import Sizes, next_part
from edgesched_coordinator.node.log_copies import stands_in

log = logging.getLogger(__name__)

PATIENCE_S = 10.0  # before a neighbour that takes nothing is passed over; a failover is shorter
_GROUP_S = 0.25  # a trickle of lines is sent at most this often
_RETRY_S, _LATEST_RETRY_S = 0.1, 10.0
_RECENT_S = 60.0  # an older log that a neighbour drops is one that it has no room for
_TURN_LOGS, _TURN_BYTES = 64, 4 * limits.MIB
About = Callable[[str], tuple[str | None, float] | None]  # a log's origin and age, unless it has gone


class _Neighbour:
    """What one other node is yet to be sent."""

    def __init__(self, holder: Holder) -> None:
        self.holder = holder
        self.unasked: dict[str, None] = {}  # logs that it may well have
        self.changed: dict[str, int] = {}  # logs that it may lack a part of, with a count of their changes
        self.sizes: dict[str, Sizes] = {}  # of its copies of those, and of the logs that still grow
        self.has_work, self.is_awaited = asyncio.Event(), asyncio.Event()
        self.heard_at = time.monotonic()  # or, if later, when it was given work after it had none

    @property
    def is_stalled(self) -> bool:
        return bool(self.changed or self.unasked) and time.monotonic() >= self.heard_at + PATIENCE_S

    def note_change(self, name: str) -> None:
        if not (self.changed or self.unasked):
            self.heard_at = time.monotonic()
        self.changed[name] = self.changed.get(name, 0) + 1
        self.has_work.set()


class LogCopier:
    def __init__(self, folder: Path, node: LocalNode, about: About) -> None:
        self._folder, self._node, self._about = folder, node, about
        self._before: _Neighbour | None = None
        self._after: _Neighbour | None = None
        self._background = BackgroundTasks()
        self._progress = asyncio.Event()

    def set_neighbours(self, neighbours: Neighbours, names: Iterable[str]) -> None:
        self._background.cancel()
        self._before, self._after = (
            _Neighbour(one) if one else None for one in (neighbours.before, neighbours.after)
        )
        self.offer(names)
        for neighbour in filter(None, (self._before, self._after)):
            self._background.start(self._keep_sending(neighbour))
        self._pulse()

    def offer(self, names: Iterable[str]) -> None:
        for name in names:
            if (about := self._about(name)) and (neighbour := self._neighbour_for(about[0])):
                if not (neighbour.changed or neighbour.unasked):
                    neighbour.heard_at = time.monotonic()
                neighbour.unasked[name] = None
                neighbour.has_work.set()

    def changed(self, name: str, origin: str | None = None) -> None:
        """A copy is passed on only where this node stands in for its origin."""
        if self._after and origin is None:
            self._after.note_change(name)
            if substitute := self._substitute():
                substitute.note_change(name)
        elif self._neighbour_for(origin) is self._after:
            self.offer([name])

    async def copied(self, name: str) -> None:
        """Returns once a neighbour has all that is on disk of one of our logs, or neither can take it."""
        asked = None
        while (after := self._after) and (name in after.changed or name in after.unasked):
            to = self._substitute() or after
            if name in to.unasked or to not in (after, asked):
                to.note_change(name)
                to.unasked.pop(name, None)
            if to.is_stalled or name not in to.changed:
                return
            asked = to
            to.is_awaited.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(to.heard_at + PATIENCE_S - time.monotonic()):
                    await self._progress.wait()

    async def close(self) -> None:
        self._before = self._after = None
        self._pulse()
        await self._background.close()

    def _substitute(self) -> _Neighbour | None:
        before, after = self._before, self._after
        return before if before and after and after.is_stalled and before.holder != after.holder else None

    def _neighbour_for(self, origin: str | None) -> _Neighbour | None:
        if origin is None or self._before is None:
            return self._after
        goes_on = stands_in(self._node.profile.name, self._before.holder.node, origin)
        return self._after if goes_on else self._before

    def _pulse(self) -> None:
        self._progress.set()
        self._progress.clear()

    async def _keep_sending(self, to: _Neighbour) -> None:
        pause_s = 0.0  # at first, since a link that was idle may have been closed
        while True:
            await to.has_work.wait()
            try:
                with contextlib.closing(
                    await dial(to.holder.addresses, self._node.context, CopyLogs())
                ) as link:
                    await link.expect(Ready)
                    while True:
                        await to.has_work.wait()
                        await self._take_turn(link, to)
                        pause_s = 0.0
            except (OSError, TaskError) as error:
                if pause_s < _LATEST_RETRY_S <= 2 * pause_s:
                    log.warning("logs have no second copy, as %s takes none: %s", to.holder.node, error)
                await asyncio.sleep(pause_s)
                pause_s = min(_LATEST_RETRY_S, max(_RETRY_S, 2 * pause_s))

    async def _take_turn(self, link: Link, to: _Neighbour) -> None:
        if len(to.changed) < _TURN_LOGS and (names := list(islice(to.unasked, _TURN_LOGS // 2))):
            link.send(LogsHeld({name: {} for name in names}))
            to.sizes |= (await link.expect(LogsHeld)).sizes
            for name in names:
                to.note_change(name)
                to.unasked.pop(name, None)
        changes = dict(islice(to.changed.items(), _TURN_LOGS))
        abouts = {name: self._about(name) for name in changes}
        parts = await asyncio.to_thread(self._read, abouts, to.sizes)
        for part, _ in parts.values():
            if part:
                link.send(part)
        is_behind = False
        for name, (part, is_last) in parts.items():
            if part:
                to.sizes |= (await link.expect(LogsHeld)).sizes
                to.heard_at = time.monotonic()
                if to.sizes[name].get(part.segment, 0) <= part.position:  # it has deleted its copy
                    is_last = not part.position or part.age_s > _RECENT_S
            count = to.changed.pop(name)
            if not is_last or count != changes[name]:
                to.changed[name], is_behind = count, is_behind or not is_last  # behind the others
            elif (about := self._about(name)) is None or about[1]:
                to.sizes.pop(name, None)
        to.heard_at = time.monotonic()
        self._pulse()
        if not (to.changed or to.unasked):
            to.has_work.clear()
        if not (is_behind or to.unasked or to.changed.keys() - parts.keys()):
            await wait_for_event(to.is_awaited, _GROUP_S)

    def _read(
        self, abouts: dict[str, tuple[str | None, float] | None], sizes: dict[str, Sizes]
    ) -> dict[str, tuple[LogPart | None, bool]]:
        parts: dict[str, tuple[LogPart | None, bool]] = {}
        total_bytes = 0
        for name, about in abouts.items():
            parts[name] = (None, True)
            if about and about[1] < limits.RETENTION_S:
                origin = about[0] or self._node.profile.name
                with contextlib.suppress(OSError):  # one that cannot be read must not hold up the rest
                    parts[name] = next_part(self._folder / name, origin, about[1], sizes.get(name, {}))
            if (part := parts[name][0]) and (total_bytes := total_bytes + len(part.data)) >= _TURN_BYTES:
                break
        return parts
