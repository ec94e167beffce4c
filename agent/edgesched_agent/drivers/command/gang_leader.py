"""Rank 0 of a command, which starts all the members together, stops them together, and reports for them all.

A command on one node is a gang of one.
"""

import asyncio
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from edgesched._errors import Failure, TaskError
from edgesched._protocol.commands import Checkpoint
from edgesched._protocol.wire import Begin, Finished, Message, Preempt, Ready, Stop
from edgesched._transport.addresses import is_loopback
from edgesched._transport.link import Link
from edgesched_agent.child.job import STOPPED
from edgesched_agent.drivers import base
from edgesched_agent.drivers.command import gang
from edgesched_agent.drivers.command.checkpoints import hold_until
from edgesched_agent.drivers.command.member import End, Member

# Causes that are made here, and told apart by identity.
_PREEMPTED = Failure("cancelled", "the attempt was preempted")
_INCOMPLETE = Failure("lost", "the gang did not come together")
_MAY_BE_RETRIED = ("crashed", "lost")


@dataclass(slots=True)
class _Other:
    link: Link
    is_ready: bool = False
    has_saved: bool = False


class GangLeader:
    def __init__(self, member: Member) -> None:
        self.member = member
        self._size = len(member.launch.members)
        self._others: dict[int, _Other] = {}  # by rank
        self._ends: dict[int, End] = {}  # by rank, in the order that they came
        self._checkpoints: dict[int, Checkpoint | None] = {}
        self._cause: Failure | None = None  # the first reason to stop them all
        self._has_begun = self._is_abandoned = self._is_unwanted = False
        self._changed = asyncio.Event()

    def stop(self) -> None:
        self._is_abandoned = self._is_unwanted = True
        self._halt(STOPPED)

    def preempt(self, grace_s: float) -> None:
        self._halt(_PREEMPTED, grace_s)

    def close(self) -> None:
        """The agent is stopping, and could tell nobody of a checkpoint."""
        self._is_abandoned = True
        self._halt(gang.CLOSING, gang.CLOSING_GRACE_S)

    async def serve(self, link: Link, rank: int) -> None:
        if self._cause or rank in self._others or not 0 < rank < self._size:
            raise TaskError("conflict", f"the gang is not waiting for rank {rank}")
        other = self._others[rank] = _Other(link)
        link.listen(lambda message: self._hear(rank, message))
        self._changed.set()
        reason = "rank 0's agent is stopping"
        try:
            reason = await gang.keep_alive(link)
        finally:
            other.has_saved = True
            if rank not in self._ends and not self._has_begun:
                self._give_up(f"{self._name(rank)} left: {reason}")
            self._ended(rank, End(Failure("lost", f"the link to it ended: {reason}")))

    async def run(self) -> Finished:
        timer = asyncio.get_running_loop().call_later(base.RENDEZVOUS_S, self._check_all_joined)
        try:
            self._ended(0, await self.member.prepare() or await self._run_together())
            # With no one to tell, a silent member must not keep this node's devices from the next task.
            await self._until(lambda: self._is_unwanted or self._others.keys() <= self._ends.keys())
            for rank in self._others:
                self._ends.setdefault(rank, End(STOPPED))
            return await self._conclude()
        finally:
            timer.cancel()
            for other in self._others.values():
                other.link.close()

    async def _run_together(self) -> End:
        others = self._others.values()
        await self._until(lambda: bool(self._cause) or sum(o.is_ready for o in others) == self._size - 1)
        if self._cause:
            return End(STOPPED)
        try:
            with socket.create_server((self.member.context.settings.bind, 0)) as probe:
                port = probe.getsockname()[1]
        except OSError as error:
            return End(Failure("overloaded", f"there is no port for MASTER_PORT: {error.strerror}"))
        self._has_begun = True
        # A node may have many addresses. Each member is given the one by which it has just come.
        hosts = [other.link.info("sockname")[0] for other in others]
        for other, host in zip(others, hosts, strict=True):
            other.link.send(Begin(host, port))
        return await self.member.run(Begin(min(hosts, key=is_loopback, default="127.0.0.1"), port))

    async def _conclude(self) -> Finished:
        if self._cause is _INCOMPLETE:
            return gang.report(self.member, End(None), refused=True)
        end, blamed = verdict(self._ends, self._cause)
        if end.failure and blamed is not None and self._size > 1:
            end = End(Failure(end.failure.code, f"{self._name(blamed)}: {end.failure.message}"), end.code)
        preempted = end.failure is _PREEMPTED
        may_be_retried = (
            end.failure and end.failure.code in _MAY_BE_RETRIED and self.member.assign.task.retries
        )
        if (preempted or may_be_retried) and self._has_begun and not self._is_abandoned:
            for other in self._others.values():
                other.link.send(Ready())
            packed = self._checkpoints[0] = await self.member.save_checkpoint()
            await hold_until(self._is_gathered, packed, self.member.context.store)
        return gang.report(self.member, end, self._checkpoints, preempted=preempted)

    def _is_gathered(self) -> bool:
        return self._is_unwanted or all(other.has_saved for other in self._others.values())

    def _hear(self, rank: int, message: Message) -> None:
        other = self._others[rank]
        match message:
            case Ready():
                other.is_ready = True
            case Finished(exit=exit) if exit and rank in self._ends:
                other.has_saved = True
                self._checkpoints[rank] = exit.checkpoints[rank]
            case Finished(exit=exit) if exit:
                self._ended(rank, End(message.failure, exit.code))
        self._changed.set()

    def _ended(self, rank: int, end: End) -> None:
        if rank not in self._ends:
            self._ends[rank] = end
            if end.failure and not self._cause:
                if rank and 0 not in self._ends:
                    self.member.note(f"stopping, because of {self._name(rank)}: {end.failure.message}")
                self._halt(end.failure)
        self._changed.set()

    def _check_all_joined(self) -> None:
        if missing := [rank for rank in range(1, self._size) if rank not in self._others]:
            self._give_up(f"{self._name(missing[0])} did not report within {base.RENDEZVOUS_S:g} s")

    def _give_up(self, why: str) -> None:
        if not self._cause:
            self.member.note(f"the gang did not start, and will be placed again: {why}")
            self._halt(_INCOMPLETE)

    def _halt(self, cause: Failure, grace_s: float | None = None) -> None:
        self._cause = self._cause or cause
        number = self.member.assign.attempt
        for other in self._others.values():
            other.link.send(Stop(number) if grace_s is None else Preempt(number, grace_s))
        self.member.stop(grace_s)
        self._changed.set()

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self.member.launch.members[rank].node}"

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()


def verdict(ends: Mapping[int, End], cause: Failure | None) -> tuple[End, int | None]:
    """How the whole gang ended, and the rank to blame, given each rank's end and why they were stopped."""
    own_code = ends[0].code
    failed = {rank: end.failure for rank, end in ends.items() if end.failure and end.failure != STOPPED}
    was_cut_short = any(end.failure == STOPPED for end in ends.values())
    # Once one member has been stopped, the others may fail for want of it before their own signal comes.
    if was_cut_short and any(cause is ours for ours in (_PREEMPTED, STOPPED, gang.CLOSING)):
        return End(cause, own_code), None
    if not failed:
        return End(STOPPED if was_cut_short else None, own_code), None
    # For the same reason, the exit of one may be heard of before the crash of another that caused it.
    rank = min(failed, key=lambda rank: failed[rank].code == "exited")
    return ends[rank], rank
