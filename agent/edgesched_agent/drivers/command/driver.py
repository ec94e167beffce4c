"""The commands that this node has a part in."""

import asyncio
import logging
from collections.abc import Callable

from edgesched._background import BackgroundTasks
from edgesched._errors import Failure
from edgesched._protocol.wire import Assign, Finished, JoinGang
from edgesched._transport.link import Link
from edgesched_agent.drivers.base import Driver, DriverContext, Workers
from edgesched_agent.drivers.command import STATE_FOLDER, folders, gang
from edgesched_agent.drivers.command.gang_follower import GangFollower
from edgesched_agent.drivers.command.gang_leader import GangLeader
from edgesched_agent.drivers.command.member import End, Member

log = logging.getLogger(__name__)

_CLOSE_S = gang.CLOSING_GRACE_S + 2.0


class CommandDriver(Driver):
    def __init__(self, context: DriverContext, workers: Workers, report: Callable[[Finished], None]) -> None:
        """Removes what an earlier run of the agent left."""
        super().__init__(context, workers, report)
        self._parts: dict[int, GangLeader | GangFollower] = {}  # by attempt; admission bounds it
        self._background = BackgroundTasks()
        for left in list(context.settings.state_dir.glob(f"{STATE_FOLDER}/*")):
            self._background.start(asyncio.to_thread(folders.remove, left))

    def start(self, assign: Assign) -> None:
        member = Member(assign, self.context, self.workers.pool.devices)
        part = GangFollower(member) if member.launch.rank else GangLeader(member)
        self._parts[assign.attempt] = part
        self._background.start(self._run(part))

    def stop(self, number: int) -> None:
        self._parts[number].stop()

    def preempt(self, number: int, grace_s: float, *, protected: bool = False) -> None:
        if (part := self._parts.get(number)) and protected:
            part.member.after_protection(lambda: self.preempt(number, grace_s))
        elif part:
            part.preempt(grace_s)

    async def serve_peer(self, link: Link, opening: JoinGang) -> None:
        if isinstance(part := self._parts[opening.attempt], GangLeader):
            await part.serve(link, opening.rank)
        else:
            await super().serve_peer(link, opening)

    async def close(self) -> None:
        for part in self._parts.values():
            part.close()
        await self._background.close(_CLOSE_S)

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
            self.report(finished)
            await member.close()


DRIVER = CommandDriver
