"""A worker's operating-system process: its start, its environment and its end."""

import asyncio
import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping

from edgesched import _limits

_SECRETS = ("EDGESCHED_TOKEN", "EDGESCHED_CREDENTIAL", "EDGESCHED_BROKER")
# Otherwise glibc maps and unmaps every large message, and each of its pages faults again.
_MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": str(4 * _limits.MIB),
    "MALLOC_TRIM_THRESHOLD_": str(16 * _limits.MIB),
}
_STDERR = 2


class Process:
    def __init__(
        self, socket_fd: int, environment: Mapping[str, str], on_exit: Callable[[int], None]
    ) -> None:
        """Raises OSError. `on_exit` gets the return code, once the process is reaped."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_SECRETS)}
        self._on_exit = on_exit
        lifeline, self._lifeline = os.pipe()
        try:
            # -P keeps the working directory off the path, where a user's numpy.py would be found first.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "edgesched_agent.workers.serve", str(socket_fd)],
                env={**_MALLOC, **inherited, **environment},
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # the agent's own output may be read by a program
                pass_fds=(socket_fd, lifeline),
                start_new_session=True,
            )
            _kill_on_hangup(lifeline, self._child.pid)
        except OSError:
            os.close(self._lifeline)
            raise
        finally:
            os.close(lifeline)
        # A thread, because the kernels of some boards predate pidfd.
        loop = asyncio.get_running_loop()
        try:
            threading.Thread(target=self._wait, args=(loop,), name="worker-exit", daemon=True).start()
        except RuntimeError as error:
            self._reap()
            raise OSError(str(error)) from error

    def kill(self) -> None:
        """Kills the worker and whatever it started."""
        if self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)

    def _wait(self, loop: asyncio.AbstractEventLoop) -> None:
        # Left unreaped, the process keeps its id, so that `kill` can never hit a stranger.
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, self._child.pid, os.WEXITED | os.WNOWAIT)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: self._on_exit(self._reap()))

    def _reap(self) -> int:
        self.kill()
        os.close(self._lifeline)
        return self._child.wait()


def _kill_on_hangup(pipe_fd: int, group: int) -> None:
    """Has the kernel kill the process group when the pipe's writer, the agent, is gone.

    This needs nothing of a worker that is stuck, and unlike PR_SET_PDEATHSIG it reaches its children.
    """
    fcntl.fcntl(pipe_fd, fcntl.F_SETOWN, -group)
    fcntl.fcntl(pipe_fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe_fd, fcntl.F_SETFL, os.O_ASYNC)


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
    try:
        name = signal.Signals(-returncode).name
    except ValueError:
        name = f"signal {-returncode}"
    cause = causes.get(-returncode)
    return f"the worker was killed by {name}" + (f"; the likely cause is {cause}" if cause else "")
