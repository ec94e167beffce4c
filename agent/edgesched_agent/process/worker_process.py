"""A worker's operating-system process: its start, its environment and its end."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable, Mapping, Sequence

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
        on_exit: Callable[[int | OSError], None],
        module: str,
        *,
        changes_user: bool = False,
    ) -> None:
        """Raises OSError. `on_exit` gets the return code of the reaped process, or why it never started."""
        self._child: asyncio.subprocess.Process | None = None
        self.gives_way = False
        self._module = module
        self._inherited = for_another_user(os.environ) if changes_user else None
        self._killed = False
        self._on_exit = on_exit
        # Copies, because the caller may close its own before the spawn.
        with contextlib.ExitStack() as copies:
            descriptors = [copies.enter_context(each.dup()).fileno() for each in sockets]
            self._life = asyncio.create_task(self._live(descriptors, copies.pop_all(), environment))
        self._life.add_done_callback(self._report)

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

    async def _live(
        self, descriptors: list[int], copies: contextlib.ExitStack, environment: Mapping[str, str]
    ) -> int | OSError:
        malloc = {name: value for name, value in _MALLOC.items() if name not in os.environ}
        try:
            with copies:
                self._child = await children.spawn_module(
                    self._module,
                    *map(str, descriptors),
                    environment={**malloc, **environment},
                    inherited=self._inherited,
                    stdout=_STDERR,  # the agent's own output may be read by a program
                    pass_fds=descriptors,
                )
        except OSError as error:
            return error
        if self._killed:
            self.kill()
        elif self.gives_way:
            priority.give_way(self._child)
        return await self._child.wait()

    def _report(self, life: asyncio.Task[int | OSError]) -> None:
        if not life.cancelled():  # only a loop that is closing cancels it
            self._on_exit(life.result())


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
    cause = causes.get(-returncode)
    return f"the worker {children.exit_text(returncode)}" + (
        f"; the likely cause is {cause}" if cause else ""
    )
