"""A worker's operating-system process: its start, its environment and its end."""

import asyncio
import contextlib
import os
import signal
import socket
from asyncio.subprocess import PIPE, STDOUT
from collections.abc import Callable, Mapping, Sequence

from edgesched._errors import Failure
from edgesched._spec import limits
from edgesched_agent.process import children, priority
from edgesched_agent.process.users import for_another_user

# Otherwise glibc maps and unmaps every large message, and each of its pages faults again.
_MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": str(4 * limits.MIB),
    "MALLOC_TRIM_THRESHOLD_": str(16 * limits.MIB),
}
_STDERR = 2


class Process:
    """A child that can be written to and killed at once, though spawning it takes the loop some turns."""

    def __init__(
        self,
        sockets: Sequence[socket.socket],
        environment: Mapping[str, str],
        on_exit: Callable[[int | Failure], None],
        module: str,
        *,
        changes_user: bool = False,
        is_confined: bool = False,
    ) -> None:
        """`on_exit` gets the return code, or why it never started. Keep the sockets open until `kill`."""
        self.gives_way = self._killed = False
        self._child: asyncio.subprocess.Process | None = None
        self._on_exit = on_exit
        self._inherited = for_another_user(os.environ) if changes_user or is_confined else None
        self._is_confined = is_confined
        self._life = asyncio.create_task(self._live(module, [each.fileno() for each in sockets], environment))

    def kill(self) -> None:
        """Kills the worker and whatever it started."""
        self._killed = True
        if self._child is not None:
            children.kill(self._child)

    def give_way(self) -> None:
        """For the rest of its life."""
        if self._child is not None and not self.gives_way:
            priority.give_way(self._child)
        self.gives_way = True

    async def _live(self, module: str, descriptors: list[int], environment: Mapping[str, str]) -> None:
        if self._killed:  # so its sockets may be closed. Otherwise the fork comes in this same turn
            self._on_exit(-signal.SIGKILL)
            return
        malloc = {name: os.environ.get(name, value) for name, value in _MALLOC.items()}
        try:
            self._child = await children.spawn_module(
                module,
                *map(str, descriptors),
                environment={**malloc, **environment},
                inherited=self._inherited,
                # The agent's own output may be read by a program, and its stderr may be a terminal.
                stdout=PIPE if self._is_confined else _STDERR,
                stderr=STDOUT if self._is_confined else None,
                pass_fds=descriptors,
            )
        except OSError as error:
            self._on_exit(unstarted(error))
            return
        if self._killed:
            self.kill()
        elif self.gives_way:
            priority.give_way(self._child)
        # The pipe's end also tells that the worker itself is gone, and not only the process that started it.
        while self._child.stdout and (printed := await self._child.stdout.read(64 * limits.KIB)):
            with contextlib.suppress(OSError):
                os.write(_STDERR, printed)
        self._on_exit(await self._child.wait())


def unstarted(error: OSError) -> Failure:
    return Failure("crashed", f"could not start a worker: {error}")


def describe_exit(returncode: int, fault: str) -> str:
    """How the worker ended, and why it probably did. `fault` explains a bad memory access."""
    if returncode >= 0:
        return f"the worker exited with code {returncode}; the agent's log has what it printed"
    causes: dict[int, str] = {
        signal.SIGSEGV: fault,
        signal.SIGBUS: fault,
        signal.SIGABRT: f"a failed assertion, or {fault}",
        signal.SIGILL: "undefined behaviour that the compiler turned into a trap",
        signal.SIGFPE: "an integer division by zero",
        signal.SIGKILL: "the node running out of memory",
    }
    hint = f"; the likely cause is {causes[-returncode]}" if -returncode in causes else ""
    return f"the worker {children.exit_text(returncode)}{hint}"
