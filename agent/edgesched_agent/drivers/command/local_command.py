"""This node's part in one attempt of a command: its folders, its processes and its log."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from edgesched._background import BackgroundTasks
from edgesched._errors import STOPPED, Failure, TaskError, failure_of
from edgesched._protocol.commands import Checkpoint, RankCheckpoint
from edgesched._protocol.wire import Assign, Begin, Source
from edgesched._text import quoted, size_text
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.drivers.base import DriverContext
from edgesched_agent.drivers.command import STATE_FOLDER, cgroup, folders, recovery
from edgesched_agent.drivers.command.checkpoints import CheckpointFolder
from edgesched_agent.drivers.command.environment import environment_of
from edgesched_agent.drivers.command.process_tree import ProcessTree
from edgesched_agent.drivers.command.shim_messages import Ending, Plan
from edgesched_agent.process import children
from edgesched_agent.process.confinement import Confinement
from edgesched_agent.process.users import User, find_user, run_as
from edgesched_coordinator.node.gang import End
from edgesched_coordinator.tasks.permissions import is_confined

_LAST_SAVE_S = 4.0  # of an agent that stops. A folder that takes longer is left for its next start


class LocalCommand:
    def __init__(
        self,
        assign: Assign,
        context: DriverContext,
        devices: Mapping[str, LocalDevice],
        left: recovery.Recovery,
    ) -> None:
        assert assign.launch is not None
        self.assign, self.launch, self.context = assign, assign.launch, context
        self._devices = devices
        self._log = context.logs.open(assign, self._hold)
        self._mid_line = False
        self._user: User | None = None
        self._confinement: Confinement | None = None
        self._folders: folders.Folders | None = None
        self._restoring: asyncio.Timeout | None = None  # made to expire, to end a restore
        self._tree: ProcessTree | None = None
        self._is_terminated = False
        saved = Checkpoint("", 0, assign.attempt, assign.dispatches)
        self._whose = RankCheckpoint(
            assign.service, assign.task.id, self.launch.rank, saved, assign.fingerprint
        )
        self._left = left
        self._checkpoint: CheckpointFolder | None = None
        self._saving = BackgroundTasks()
        self.agent_is_stopping = False

    def note(self, text: str) -> None:
        """A line of ours among what the command printed."""
        start = "\n" if self._mid_line else ""
        self._write(2, f"{start}edgesched: {text}\n".encode(errors="backslashreplace"))

    def terminate(self, grace_s: float | None) -> None:
        """At any stage. Without a grace time, it has the policy's."""
        self._is_terminated = True
        if self._restoring and not self._restoring.expired():
            self._restoring.reschedule(0)
        if self._tree:
            self._tree.stop(self.context.records.registry.policy().grace_s if grace_s is None else grace_s)

    async def prepare(self) -> Failure | None:
        context = self.context
        try:
            if name := run_as(context.records.registry.policy(), self.assign.account):
                self._user = await asyncio.to_thread(find_user, name)
            state_dir, confined = (
                context.settings.state_dir,
                is_confined(self.assign.service, self.assign.task),
            )
            outside = confined and not context.confiner.reaches(state_dir / STATE_FOLDER)
            self._folders = folders.Folders(state_dir, self._user, outside=outside)
            await asyncio.to_thread(self._folders.make)
            if confined:
                await self._confine(self._folders)
            elif cwd := self.assign.task.cwd:
                await asyncio.to_thread(
                    context.confiner.operator_works_in, cwd, self.assign.account, self._user
                )
            self._checkpoint = CheckpointFolder(
                self._folders.checkpoint, self._whose, self._user, context, self.note
            )
            if not self._is_terminated:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None) as self._restoring:
                        await self._restore(self._checkpoint)
        except TaskError as error:
            self.note(error.message)
            return failure_of(error)
        finally:
            self._restoring = None
        return None

    async def run(self, begin: Begin, on_start: Callable[[], None]) -> End:
        if self._is_terminated:
            return End(STOPPED)
        self._saving.start(self._keep_saved())
        self._tree = ProcessTree(self._plan(begin), self._write, on_start)
        try:
            end = self._end_of(await self._tree.run())
        except TaskError as error:
            self.note(error.message)
            end = End(failure_of(error))
        if self.launch.rank:  # the coordinator may have lost sight of this node, and not wait for it
            await self.copy_log()
        return end

    async def save_checkpoint(self) -> Checkpoint | None:
        """None leaves the next attempt the checkpoint that this one had."""
        assert self._checkpoint is not None
        await self._saving.close()
        return await self._checkpoint.save_last()

    async def copy_log(self) -> None:
        """Returns once another node has all that there is of it."""
        await self.context.logs.copied(self._log)

    async def end_log(self) -> None:
        self._log.close()
        await self.copy_log()

    async def close(self) -> None:
        self._log.close()
        await self._saving.close()
        try:
            if self.agent_is_stopping and self._tree:
                async with asyncio.timeout(_LAST_SAVE_S):
                    await self.save_checkpoint()
        except TimeoutError:
            return
        if self._checkpoint:
            self._checkpoint.build_on(None)
        if self._folders is not None:
            await asyncio.to_thread(recovery.remove, self._folders.entry)

    async def _restore(self, folder: CheckpointFolder) -> None:
        if own := await self._left.newer(self._whose, self.launch.saved):
            await folder.restore(Source(own.digest, own.size_bytes, ()))
            return
        if self.launch.fell_back:
            how = "resumes from an earlier one" if self.launch.checkpoint else "starts over"
            self.note(f"the last checkpoint went with its node before it was copied, so the command {how}")
        if self.launch.checkpoint:
            await folder.restore(self.launch.checkpoint)

    async def _keep_saved(self) -> None:
        assert self._folders is not None and self._checkpoint is not None
        entry, folder, path = self._folders.entry, self._checkpoint, str(self._folders.checkpoint)
        noted = recovery.AttemptFile(boot=recovery.boot_id(), whose=self._whose, folder=path, user=self._user)
        recovery.write(entry, noted)

        def on_look(is_being_written: bool) -> None:
            nonlocal noted
            if (is_torn := is_being_written and folder.has_earlier) != noted.is_torn:
                recovery.write(entry, noted := replace(noted, is_torn=is_torn))

        await folder.keep_saved(on_look)

    async def _confine(self, made: folders.Folders) -> None:
        confiner, user = self.context.confiner, self._user
        confinement = await asyncio.to_thread(
            confiner.confinement, self.assign.account, user and user.name, {}
        )
        own = (str(made.scratch), str(made.checkpoint))
        self._confinement = confinement._replace(temporary=str(made.temporary), writable=own)
        if cwd := self.assign.task.cwd:
            self._confinement, why = await asyncio.to_thread(
                confiner.working_in, cwd, self.assign.account, self._confinement, user
            )
            if why:
                self.note(f"a service's command may read {quoted(cwd)} but not write there: {why}")

    def _hold(self, is_held: bool) -> None:
        if self._tree:
            self._tree.hold(is_held)

    def _write(self, stream: int, data: bytes) -> None:
        if stream == 2:
            self._mid_line = not data.endswith(b"\n")
        self._log.write(stream, data)

    def _plan(self, begin: Begin) -> Plan:
        assert self._folders is not None
        task, user, made = self.assign.task, self._user, self._folders
        cwd = task.cwd or str(made.scratch)
        environment = environment_of(self.assign, begin, self._devices, user, cwd, made.checkpoint)
        group = cgroup.path_for(made.entry.name)
        return Plan(task.argv, environment, cwd, task.needs.memory_bytes, user, group, self._confinement)

    def _end_of(self, ending: Ending) -> End:
        task, returncode = self.assign.task, ending.returncode
        code = returncode if returncode >= 0 else 128 - returncode
        if ending.was_stopped:
            return End(STOPPED, code)
        if ending.problem:
            problem = f"on node {self.context.node.profile.name}, {ending.problem}"
            self.note(problem)
            return End(Failure("exited", problem), code)
        if ending.excess_bytes and returncode:
            used, limit = size_text(ending.excess_bytes), size_text(task.needs.memory_bytes)
            problem = f"{task.entry} was killed for using {used} of memory; its needs.memory_bytes is {limit}"
            self.note(problem)
            return End(Failure("too_large", problem), code)
        if returncode:
            how = f"{task.entry} {children.exit_text(returncode)}"
            return End(Failure("exited" if returncode > 0 else "crashed", how), code)
        return End(None, code)
