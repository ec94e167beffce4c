"""Child processes that never outlive the agent, miss its terminal's Ctrl-C, and hold none of its secrets.

Each child leads a process group and holds a lifeline: a pipe whose only writer is the agent. It starts as
this module, has the kernel kill its group when that pipe closes, and only then becomes what was asked for.
So even a driver that hangs while it is imported dies with the agent. The agent also closes the pipe when the
child exits, which ends whatever the child left behind.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

# Every child runs this file: asyncio and logging are imported where used, so that only the agent pays.
if TYPE_CHECKING:
    from asyncio.subprocess import Process

# NOTIFY_SOCKET would let a child speak to systemd in the agent's name.
_WITHHELD_PREFIXES = ("EDGESCHED_TOKEN", "EDGESCHED_CREDENTIAL", "EDGESCHED_BROKER", "NOTIFY_SOCKET")
_PR_SET_PDEATHSIG = 1
_REAP_S = 2.0
_STREAM_BYTES = 64 * 1024  # as asyncio's own


async def spawn_module(module: str, *args: str, **options: Any) -> Process:
    """Run a module as `python -P -u -m` would. Raises OSError.

    `options` are those of `_spawn`, and of subprocess.Popen; stdin is /dev/null unless they say otherwise.
    """
    return await _spawn(["module", module, *args], **options)


async def spawn_program(argv: Sequence[str], **options: Any) -> Process:
    """Run any program, as spawn_module runs a module. One that cannot start exits with 127."""
    return await _spawn(["program", *argv], **options)


def inherited_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD_PREFIXES)}


async def _spawn(
    target: Sequence[str],
    environment: Mapping[str, str] | None = None,  # is added to the agent's, or else to `inherited`
    pass_fds: Sequence[int] = (),
    inherited: Mapping[str, str] | None = None,
    **options: Any,
) -> Process:
    import asyncio

    loop = asyncio.get_running_loop()
    childs_end, own_end = os.pipe()
    # The kernel signals only while a reading end is open, and a dead child's is not. So ours closes last.
    lifeline = contextlib.ExitStack()
    lifeline.callback(os.close, childs_end)
    lifeline.callback(os.close, own_end)

    class Protocol(asyncio.subprocess.SubprocessStreamProtocol):
        def process_exited(self) -> None:
            lifeline.close()
            super().process_exited()

    try:
        # -P keeps the working directory off the path, where a user's numpy.py would be found first.
        transport, protocol = await loop.subprocess_exec(
            lambda: Protocol(_STREAM_BYTES, loop),
            *(sys.executable, "-P", "-u", "-m", __name__, str(childs_end), *target),
            env={**(inherited_environment() if inherited is None else inherited), **(environment or {})},
            pass_fds=(childs_end, *pass_fds),
            start_new_session=True,
            **{"stdin": asyncio.subprocess.DEVNULL, "stdout": None, "stderr": None, **options},
        )
    except BaseException:
        lifeline.close()
        raise
    return asyncio.subprocess.Process(transport, protocol, loop)


async def stop(process: Process) -> None:
    """Kill a child and its process group, and reap it."""
    import asyncio
    import logging

    kill(process)
    try:
        async with asyncio.timeout(_REAP_S):
            await process.wait()
    except TimeoutError:
        logging.getLogger(__name__).warning(
            "process %d has not ended after SIGKILL: it may be stuck in a driver", process.pid
        )


def kill(process: Process) -> None:
    """Kill a child and its process group, without waiting."""
    # Once the child is reaped, its id may be someone else's.
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def exit_text(returncode: int) -> str:
    """How a child ended, to follow its name in a message: "was killed by SIGSEGV"."""
    if returncode >= 0:
        return f"exited with code {returncode}"
    try:
        return f"was killed by {signal.Signals(-returncode).name}"
    except ValueError:
        return f"was killed by signal {-returncode}"


def _hold(lifeline: int) -> None:
    """This needs nothing of a child that is stuck, and unlike PR_SET_PDEATHSIG it reaches its children."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        os.read(lifeline, 1)  # returns only if the agent ended before the kernel was told
        os.kill(os.getpid(), signal.SIGKILL)


def prepare_for_exec() -> None:
    """Call after any change of user, which would undo it."""
    import ctypes

    # Someone else's program may close every descriptor that it inherits, the lifeline too.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # Python ignores these two, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)


def offer_to_oom_killer() -> None:
    """When memory runs out, the kernel should take this process and leave the agent."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:  # noqa: PTH123
        file.write("1000")


def _become(kind: str, argv: list[str]) -> None:
    if kind == "module":
        import runpy

        sys.argv = argv
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
        return
    prepare_for_exec()
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        print(f"cannot run {argv[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


if __name__ == "__main__":
    _hold(int(sys.argv[1]))
    _become(sys.argv[2], sys.argv[3:])
