"""Child processes that never outlive the agent, miss its terminal's Ctrl-C, and hold none of its secrets.

Each child starts as `python -P -m edgesched_agent.children`, ties itself to its parent, and only then
becomes what was asked for. So even a driver that hangs while it is imported dies with the agent.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

# Every child runs this file: asyncio and logging are imported where used, so that only the agent pays.
if TYPE_CHECKING:
    from asyncio.subprocess import Process

# NOTIFY_SOCKET would let a child speak to systemd in the agent's name.
_WITHHELD = frozenset({"EDGESCHED_TOKEN", "EDGESCHED_CREDENTIAL", "NOTIFY_SOCKET"})
_PR_SET_PDEATHSIG = 1
_REAP_S = 2.0


async def spawn_module(
    module: str, *args: str, environment: Mapping[str, str] | None = None, **options: Any
) -> Process:
    """Run a module as `python -P -m` would. `environment` is added to the agent's.

    `options` go to asyncio.create_subprocess_exec; stdin is /dev/null unless they say otherwise.
    """
    return await _spawn(["module", module, *args], environment, options)


async def spawn_program(
    argv: Sequence[str], *, environment: Mapping[str, str] | None = None, **options: Any
) -> Process:
    """Run any program, as spawn_module runs a module. One that cannot start exits with 127."""
    return await _spawn(["program", *argv], environment, options)


async def _spawn(
    target: Sequence[str], environment: Mapping[str, str] | None, options: Mapping[str, Any]
) -> Process:
    import asyncio

    inherited = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
    # The kernel kills a child when the *thread* that spawned it ends. Spawning from a coroutine makes that
    # the loop's thread, never an executor's.
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__, str(os.getpid()), *target),
        env={**inherited, **(environment or {})},
        start_new_session=True,
        **{"stdin": asyncio.subprocess.DEVNULL, **options},
    )


async def stop(process: Process, grace_s: float = 0.0) -> None:
    """End a child and its process group, and reap it. With a grace time, SIGTERM comes first."""
    import asyncio
    import logging

    try:
        if grace_s > 0:
            _signal_group(process, signal.SIGTERM)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(grace_s):
                    await process.wait()
    finally:
        _signal_group(process, signal.SIGKILL)
    try:
        async with asyncio.timeout(_REAP_S):
            await process.wait()
    except TimeoutError:
        logging.getLogger(__name__).warning(
            "process %d has not ended after SIGKILL: it may be stuck in a driver", process.pid
        )


def _signal_group(process: Process, number: int) -> None:
    # Once the child is reaped, its id may be someone else's.
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)


def exit_text(returncode: int) -> str:
    """How a child ended, to follow its name in a message: "was killed by SIGSEGV"."""
    if returncode >= 0:
        return f"exited with code {returncode}"
    try:
        return f"was killed by {signal.Signals(-returncode).name}"
    except ValueError:
        return f"was killed by signal {-returncode}"


def die_with(parent_pid: int) -> None:
    """Have the kernel kill this process when its parent ends. Changing user undoes it: call it again."""
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) != 0:
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    if os.getppid() != parent_pid:  # it ended before the kernel was told
        os.kill(os.getpid(), signal.SIGKILL)


def _become(kind: str, argv: list[str]) -> None:
    if kind == "module":
        import runpy

        sys.argv = argv
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
        return
    # Python ignores these two, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        print(f"cannot run {argv[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


if __name__ == "__main__":
    die_with(int(sys.argv[1]))
    _become(sys.argv[2], sys.argv[3:])
