"""The commands that this node has a part in."""

from collections.abc import Callable
from time import monotonic

from edgesched._background import BackgroundTasks
from edgesched._protocol.wire import Assign, Finished, JoinGang
from edgesched._transport.link import Link
from edgesched_agent.drivers.base import Driver, DriverContext, Workers
from edgesched_agent.drivers.command.gang import GangShell
from edgesched_agent.drivers.command.local_command import LocalCommand
from edgesched_agent.drivers.command.recovery import Recovery

_CLOSE_S = 10.0  # members report sooner than this, which leaves time to remove their folders


class CommandDriver(Driver):
    def __init__(self, context: DriverContext, workers: Workers, report: Callable[[Finished], None]) -> None:
        """Recovers what an earlier run of the agent left."""
        super().__init__(context, workers, report)
        self._shells: dict[int, GangShell] = {}  # by attempt; admission bounds it
        self._background = BackgroundTasks()
        self._recovery = Recovery(context)
        self._background.start(self._recovery.run())

    async def recovered(self) -> None:
        await self._recovery.finished()

    def start(self, assign: Assign) -> None:
        shell = GangShell(LocalCommand(assign, self.context, self.workers.pool.devices, self._recovery))
        self._shells[assign.attempt] = shell
        self._background.start(shell.until_done(self._report))
        shell.carry_out(shell.member.start(monotonic()))

    def stop(self, number: int) -> None:
        self._shells[number].stop()

    def preempt(self, number: int, grace_s: float, *, protected: bool) -> None:
        shell = self._shells[number]
        shell.carry_out(shell.member.preempt(grace_s, protected, monotonic()))

    async def serve_peer(self, link: Link, opening: JoinGang) -> None:
        if shell := self._shells.get(opening.attempt):
            await shell.serve(link, opening.rank)

    async def close(self) -> None:
        for shell in self._shells.values():
            shell.close()
        await self._background.close(_CLOSE_S)

    def _report(self, finished: Finished) -> None:
        del self._shells[finished.attempt]
        self.report(finished)


DRIVER = CommandDriver
