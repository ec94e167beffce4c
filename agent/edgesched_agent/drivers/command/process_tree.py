"""The agent's side of one command's processes: it starts their shim, and reads what they print."""

import asyncio
import contextlib
import fcntl
import json
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable

from edgesched._errors import TaskError
from edgesched._spec import limits
from edgesched_agent.drivers.command import cgroup
from edgesched_agent.drivers.command.shim_messages import Ending, Plan
from edgesched_agent.process import children
from edgesched_agent.process.users import for_another_user

log = logging.getLogger(__name__)

_READ_BYTES = 64 * limits.KIB
_KILL_WAIT_S = 60.0  # freeing hundreds of GiB takes time, but a process stuck in a driver never ends


class ProcessTree:
    def __init__(self, plan: Plan, write: Callable[[int, bytes], None], on_start: Callable[[], None]) -> None:
        self._on_start = on_start
        self._plan = plan
        self._write = write
        self._loop = asyncio.get_running_loop()
        self._shim: asyncio.StreamWriter | None = None
        self._time_limit: asyncio.Timeout | None = None
        self._grace_s: float | None = None
        self._pipes: dict[int, int] = {}  # those still open, each with its stream
        self._is_held = False

    def hold(self, is_held: bool) -> None:
        """While its pipes are not read, a command that prints waits."""
        if is_held != self._is_held:
            self._is_held = is_held
            for reading, stream in self._pipes.items():
                if is_held:
                    self._loop.remove_reader(reading)
                else:
                    self._loop.add_reader(reading, self._read, reading, stream)

    def stop(self, grace_s: float) -> None:
        """SIGTERM, once, and SIGKILL at the end of the grace time that ends first."""
        self._grace_s = grace_s if self._grace_s is None else min(grace_s, self._grace_s)
        if self._shim and not self._shim.is_closing():
            self._shim.write(f"{grace_s}\n".encode())
        if self._time_limit and not self._time_limit.expired():
            due = self._loop.time() + grace_s + _KILL_WAIT_S
            self._time_limit.reschedule(min(due, self._time_limit.when() or due))

    async def run(self) -> Ending:
        """Returns once no process is left, and all that they printed is written. Raises TaskError."""
        with contextlib.ExitStack() as ours:
            try:
                reader, self._shim, shim = await self._spawn(ours)
            except OSError as error:
                raise TaskError("crashed", f"could not start the command: {error.strerror}") from None
            self._shim.write(json.dumps(self._plan).encode() + b"\n")
            try:
                async with asyncio.timeout(None) as self._time_limit:
                    if self._grace_s is not None:
                        self.stop(self._grace_s)
                    return await self._hear(reader, shim)
            except TimeoutError:
                log.warning("%r has not ended after SIGKILL: it may be stuck in a driver", self._plan.argv[0])
                return Ending(-signal.SIGKILL, was_stopped=True)
            finally:
                self._time_limit = None

    async def _spawn(
        self, ours: contextlib.ExitStack
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter, asyncio.subprocess.Process]:
        with contextlib.ExitStack() as theirs:
            stdout, stderr = (self._pipe(stream, ours, theirs) for stream in (1, 2))
            near_end, far_end = socket.socketpair()
            theirs.enter_context(far_end)
            reader, writer = await asyncio.open_unix_connection(sock=near_end)
            ours.callback(writer.close)
            # Not by `children`, whose lifeline would kill it before it could kill the rest.
            shim = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "edgesched_agent.drivers.command.shim"),
                env=for_another_user(os.environ)
                if self._plan.confinement
                else children.inherited_environment(),
                stdin=far_end.fileno(),
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        return reader, writer, shim

    async def _hear(self, reader: asyncio.StreamReader, shim: asyncio.subprocess.Process) -> Ending:
        lines = []
        with contextlib.suppress(ConnectionError):  # it ended with a request unread
            async for line in reader:
                lines.append(json.loads(line))
                if len(lines) == 1:
                    self._on_start()
                else:
                    await shim.wait()
                    return Ending(*lines[1])
        cgroup.kill(self._plan.cgroup)
        with contextlib.suppress(OSError, IndexError):
            os.killpg(lines[0], signal.SIGKILL)
        ending = children.exit_text(await shim.wait())
        raise TaskError("crashed", f"the process that watched over the command {ending}")

    def _pipe(self, stream: int, ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> int:
        """The loop's own pipes are sockets, which a command could not open again as /dev/stdout."""
        reading, writing = os.pipe()
        theirs.callback(os.close, writing)
        ours.callback(os.close, reading)
        if user := self._plan.user:
            os.fchown(writing, user.uid, user.gid)
        os.set_blocking(reading, False)
        self._pipes[reading] = stream
        self._loop.add_reader(reading, self._read, reading, stream)
        ours.callback(self._forget, reading)
        ours.callback(lambda: self._read(reading, stream, fcntl.fcntl(reading, fcntl.F_GETPIPE_SZ)))
        return writing

    def _read(self, reading: int, stream: int, size_bytes: int = _READ_BYTES) -> None:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(reading, size_bytes):
                self._write(stream, data)
            else:
                self._forget(reading)

    def _forget(self, reading: int) -> None:
        self._pipes.pop(reading, None)
        self._loop.remove_reader(reading)
