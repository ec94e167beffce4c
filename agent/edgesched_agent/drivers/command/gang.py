"""Carries out what this node's member of a gang decides, in `edgesched_coordinator.node.gang`."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from edgesched._background import BackgroundTasks
from edgesched._errors import Failure, TaskError
from edgesched._protocol.wire import Begin, Finished, JoinGang, LogCopied
from edgesched._transport.addresses import is_loopback
from edgesched._transport.dial import dial
from edgesched._transport.link import HEARTBEAT_S, Link
from edgesched_agent.drivers.command.local_command import LocalCommand
from edgesched_agent.process.timer import Alarm
from edgesched_coordinator.node import gang
from edgesched_coordinator.node import gang_effects as do

log = logging.getLogger(__name__)

_PROMPT_EXIT_S = 0.5  # a result waits this long for a stopped command's last lines


class GangShell:
    def __init__(self, local: LocalCommand) -> None:
        self.member = gang.member_of(local.assign, local.context.store.cache)
        self._local = local
        self._links: dict[int, Link] = {}  # by rank
        self._steps = BackgroundTasks()
        self._alarm = Alarm(lambda: self.carry_out(self.member.wake(monotonic())))
        self._finished: asyncio.Future[Finished] = asyncio.get_running_loop().create_future()

    async def until_done(self, report: Callable[[Finished], None]) -> None:
        try:
            finished = await self._finished
            await self._local.end_log()
            report(finished)
        finally:
            for link in self._links.values():
                link.close()
            await self._steps.close()
            await self._local.close()

    def stop(self) -> None:
        self._start(self._copy_log())
        self.carry_out(self.member.stop(monotonic()))

    def close(self) -> None:
        """The agent is stopping."""
        self._local.agent_is_stopping = True
        self.carry_out(self.member.close(monotonic()))

    async def serve(self, link: Link, rank: int) -> None:
        if not isinstance(self.member, gang.Leader):
            raise TaskError("not_found", "this node is not rank 0 of that attempt")
        self.member.admit(rank)
        await self._talk(link, rank)

    def carry_out(self, effects: list[do.Effect]) -> None:
        for effect in effects:
            match effect:
                case do.Dial():
                    self._start(self._dial())
                case do.Prepare():
                    self._start(self._prepare())
                case do.ChooseAddress():
                    self.carry_out(self._choose_address())
                case do.Run(begin):
                    self._start(self._run(begin))
                case do.Terminate(grace_s):
                    self._local.terminate(grace_s)
                case do.Save():
                    self._start(self._save())
                case do.Flush():
                    self._start(self._flush())
                case do.Send(rank, message):
                    self._links[rank].send(message)
                case do.Note(text):
                    self._local.note(text)
                case do.Report(finished):
                    self._steps.cancel()
                    self._alarm.cancel()
                    self._finished.set_result(finished)
        self._alarm.set(self.member.wake_at)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        def on_done(step: asyncio.Task[None]) -> None:
            if not step.cancelled() and (error := step.exception()):
                log.error("task %s failed inside the agent", self._local.assign.task.id, exc_info=error)
                failure = Failure("crashed", f"the agent failed: {error!r}")
                self.carry_out(self.member.failed(failure, monotonic()))

        self._steps.start(work, on_done)

    async def _dial(self) -> None:
        assert isinstance(self.member, gang.Follower)
        local = self._local
        opening = JoinGang(local.assign.attempt, local.launch.rank)
        try:
            link = await dial(local.launch.members[0].addresses, local.context.node.context, opening)
        except ConnectionError as error:
            self.carry_out(self.member.dial_failed(str(error), monotonic()))
        else:
            self.carry_out(self.member.connected(monotonic()))
            await self._talk(link, 0)

    async def _talk(self, link: Link, rank: int) -> None:
        self._links[rank] = link
        link.listen(lambda message: self.carry_out(self.member.received(rank, message, monotonic())))
        try:
            while not (await asyncio.wait([link.closed], timeout=HEARTBEAT_S))[0]:
                link.send_heartbeat()
                link.beat(gang.SILENCE_S)
        finally:
            link.close("rank 0's agent is stopping")  # otherwise it has its reason, or all is over
            self.carry_out(self.member.disconnected(rank, link.closed.result(), monotonic()))

    def _choose_address(self) -> list[do.Effect]:
        assert isinstance(self.member, gang.Leader)
        try:
            with socket.create_server((self._local.context.settings.bind, 0)) as probe:
                port = probe.getsockname()[1]
        except OSError as error:
            failure = Failure("overloaded", f"there is no port for MASTER_PORT: {error.strerror}")
            return self.member.exited(gang.End(failure), monotonic())
        # A node may have many addresses. Each member is given the one by which it has just come.
        hosts = {rank: link.info("sockname")[0] for rank, link in self._links.items()}
        hosts[0] = min(hosts.values(), key=is_loopback, default="127.0.0.1")
        return self.member.address_chosen(hosts, port, monotonic())

    async def _prepare(self) -> None:
        self.carry_out(self.member.prepared(await self._local.prepare(), monotonic()))

    async def _run(self, begin: Begin) -> None:
        end = await self._local.run(begin, lambda: self.carry_out(self.member.started(monotonic())))
        self.carry_out(self.member.exited(end, monotonic()))

    async def _save(self) -> None:
        self.carry_out(self.member.saved(await self._local.save_checkpoint(), monotonic()))

    async def _copy_log(self) -> None:
        """So that a cancel need not wait out the grace time. The attempt's report makes this needless."""
        await asyncio.sleep(_PROMPT_EXIT_S)
        await self._local.copy_log()
        self._local.context.uplink.send(LogCopied(self._local.assign.attempt))

    async def _flush(self) -> None:
        assert isinstance(self.member, gang.Follower)
        with contextlib.suppress(ConnectionError):
            await self._local.context.uplink.announced()
        self.carry_out(self.member.flushed(monotonic()))
