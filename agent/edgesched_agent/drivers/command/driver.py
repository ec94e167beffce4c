"""The commands that this node has a part in."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from edgesched._background import BackgroundTasks
from edgesched._errors import Failure, TaskError
from edgesched._protocol.wire import Assign, Finished, JoinGang
from edgesched._transport.link import Link
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.drivers.command import folders, gang
from edgesched_agent.drivers.command.gang_follower import GangFollower
from edgesched_agent.drivers.command.gang_leader import GangLeader
from edgesched_agent.drivers.command.member import End, Member

if TYPE_CHECKING:
    from edgesched_agent.cluster.node import Node

log = logging.getLogger(__name__)

_CLOSE_S = gang.CLOSING_GRACE_S + 2.0
_LOOK_AGAIN_S = 0.02


class CommandDriver:
    def __init__(
        self, node: "Node", devices: Mapping[str, LocalDevice], finish: Callable[[Finished], None]
    ) -> None:
        self._node = node
        self._devices = devices
        self._finish = finish
        self._parts: dict[int, GangLeader | GangFollower] = {}  # by attempt; admission bounds it
        self._background = BackgroundTasks()

    def sweep(self) -> None:
        """Removes what the agent's last life left. Call before any command starts."""
        for entry in list(self._node.settings.state_dir.glob("commands/*")):
            self._background.start(asyncio.to_thread(folders.remove, entry))

    def start(self, assign: Assign) -> None:
        """`finish` is called exactly once for it, and not before this returns."""
        member = Member(assign, self._node, self._devices)
        part = self._parts[assign.attempt] = (
            GangFollower(member) if member.launch.rank else GangLeader(member)
        )
        self._background.start(self._run(part))

    def stop(self, number: int) -> None:
        self._parts[number].stop()

    def preempt(self, number: int, grace_s: float, *, protected: bool = False) -> None:
        if (part := self._parts.get(number)) and protected:
            part.member.after_protection(lambda: self.preempt(number, grace_s))
        elif part:
            part.preempt(grace_s)

    async def serve_muster(self, link: Link, muster: JoinGang) -> None:
        """The member may have got its part before this node did."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(gang.MUSTER_S):
                while muster.attempt not in self._parts and not link.closed.done():
                    link.reassure()
                    await asyncio.sleep(_LOOK_AGAIN_S)
        if not isinstance(part := self._parts.get(muster.attempt), GangLeader):
            raise TaskError("not_found", "this node is not rank 0 of that attempt")
        await part.serve(link, muster.rank)

    async def close(self) -> None:
        for part in self._parts.values():
            part.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_S):
                while self._background:
                    await asyncio.sleep(_LOOK_AGAIN_S)
        await self._background.close()

    async def _run(self, part: GangLeader | GangFollower) -> None:
        member = part.member
        finished = gang.report(member, End(gang.CLOSING))
        try:
            finished = await part.run()
        except Exception as error:
            log.exception("task %s failed inside the agent", member.assign.task.id)
            finished = gang.report(member, End(Failure("crashed", f"the agent failed: {error!r}")))
        finally:
            del self._parts[finished.attempt]
            self._finish(finished)
            await member.close()
