"""A member of a gang other than rank 0. It keeps its devices and folders until the gang has ended."""

import asyncio
import contextlib

from edgesched._errors import Failure
from edgesched._protocol.wire import Begin, Finished, JoinGang, Message, Preempt, Ready, Stop
from edgesched._transport.dial import dial
from edgesched._transport.link import Link
from edgesched_agent.child.job import STOPPED
from edgesched_agent.drivers import base
from edgesched_agent.drivers.command import gang
from edgesched_agent.drivers.command.checkpoints import hold_until
from edgesched_agent.drivers.command.member import End, Member

_REDIAL_S = 0.25


class GangFollower:
    def __init__(self, member: Member) -> None:
        self.member = member
        loop = asyncio.get_running_loop()
        self._begin: asyncio.Future[Begin | None] = loop.create_future()  # None: it is not to begin
        self._must_save: asyncio.Future[bool] = loop.create_future()
        self._has_ended = self._is_stopping = False

    def stop(self) -> None:
        self._decide(must_save=False)
        self._halt(None, Failure("lost", "it was stopped on its node"))

    def preempt(self, grace_s: float) -> None:
        self._halt(grace_s, STOPPED)

    def close(self) -> None:
        self._decide(must_save=False)
        self._halt(gang.CLOSING_GRACE_S, gang.CLOSING)

    async def run(self) -> Finished:
        if (link := await self._reach_leader()) is None:
            return gang.report(self.member, End(None), refused=True)
        link.listen(self._hear)
        watching = asyncio.create_task(self._watch(link))
        try:
            return await self._take_part(link)
        finally:
            watching.cancel()
            link.close()

    async def _reach_leader(self) -> Link | None:
        member, problem = self.member, "no answer"
        leader, opening = member.launch.members[0], JoinGang(member.assign.attempt, member.launch.rank)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(base.RENDEZVOUS_S):
                while not self._begin.done():
                    try:
                        return await dial(leader.addresses, member.context.node.context, opening)
                    except ConnectionError as error:
                        problem = str(error)
                    await asyncio.wait([self._begin], timeout=_REDIAL_S)
                return None
        member.note(f"the gang did not start: cannot reach rank 0 on {leader.node} ({problem})")
        return None

    async def _take_part(self, link: Link) -> Finished:
        member = self.member
        if (end := await member.prepare()) is None:
            link.send(Ready())
            begin = await self._begin
            end = await member.run(begin) if begin else End(STOPPED)
        self._has_ended = True
        finished = gang.report(member, end)
        if end.code is None and end.failure == STOPPED and not self._is_stopping:
            return finished  # rank 0 did not ask for this: the end of the link makes it place the gang again
        link.send(finished)
        if await self._must_save:
            packed = await member.save_checkpoint()
            finished = gang.report(member, end, {member.launch.rank: packed})
            with contextlib.suppress(ConnectionError):  # rank 0's word must not overtake this node's
                await member.context.uplink.announced()
            link.send(finished)
            await hold_until(link.closed.done, packed, member.context.store)
        return finished

    def _hear(self, message: Message) -> None:
        match message:
            case Begin() if not self._begin.done():
                self._begin.set_result(message)
            case Stop() | Preempt():
                self._is_stopping = True
                self._halt(message.grace_s if isinstance(message, Preempt) else None, STOPPED)
            case Ready():
                self._decide(must_save=True)

    async def _watch(self, link: Link) -> None:
        reason = await gang.keep_alive(link)
        # Otherwise rank 0 has closed the link because all is over.
        is_lost = not self._has_ended
        self._decide(must_save=is_lost and self.member.assign.task.retries > 0)
        if is_lost and not self._is_stopping:
            problem = f"the link to rank 0 on {self.member.launch.members[0].node} ended: {reason}"
            self.member.note(f"stopping, because {problem}")
            self._halt(None, Failure("lost", problem))

    def _halt(self, grace_s: float | None, why: Failure) -> None:
        self.member.stop(grace_s, why)
        if not self._begin.done():
            self._begin.set_result(None)

    def _decide(self, *, must_save: bool) -> None:
        if not self._must_save.done():
            self._must_save.set_result(must_save)
