"""Makes a process give way on the CPU. It takes no privilege, and so cannot be undone.

Linux shares the CPU among groups first. A service or container is one group, within which SCHED_IDLE counts.
Elsewhere each session is one (an autogroup), and as each worker leads a session, only its group's nice does.
"""

import asyncio
import contextlib
import os
import platform
import struct
from asyncio.subprocess import Process
from pathlib import Path

import psutil

_GROUP_NICE = 10  # a tenth of the usual weight: at 19, any other program on the box would starve the tasks
_SLICE_NS = 100_000_000  # from Linux 6.12, whoever has a shorter slice preempts it at once
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274, "riscv64": 274}  # glibc has no wrapper before 2.41
_RETRY_S, _TRIES = 0.11, 1000  # without privilege, one autogroup on the box may change each 0.1 s


def give_way(process: Process) -> None:
    """The threads and children that it starts later do too. Where the kernel refuses, nothing changes."""
    if process.returncode is not None:  # its id may be someone else's
        return
    _idle(process.pid)
    _lower_group(process, _TRIES)


def _idle(pid: int) -> None:
    """With its descendants, since a confined worker is its process's grandchild."""
    with contextlib.suppress(OSError, psutil.Error):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            _lengthen_slice(int(thread.name))
            with contextlib.suppress(OSError):
                os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
        for child in psutil.Process(pid).children():
            _idle(child.pid)


def _lengthen_slice(thread: int) -> None:
    import ctypes

    # A 32-bit system on a 64-bit kernel, as on many a Pi, has other numbers than its machine's.
    if (number := _SCHED_SETATTR.get(platform.machine())) and struct.calcsize("P") == 8:
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_BATCH, 0, 19, 0, _SLICE_NS, 0, 0)
        ctypes.CDLL(None).syscall(ctypes.c_long(number), ctypes.c_long(thread), attributes, ctypes.c_long(0))


def _lower_group(process: Process, tries: int) -> None:
    if process.returncode is not None or not tries:
        return
    try:
        with Path(f"/proc/{process.pid}/autogroup").open("r+b", buffering=0) as file:
            if os.getsid(process.pid) == process.pid:  # or it would be the agent's own group
                os.write(file.fileno(), b"%d" % _GROUP_NICE)
    except BlockingIOError:
        asyncio.get_running_loop().call_later(_RETRY_S, _lower_group, process, tries - 1)
    except OSError:
        pass  # a kernel without autogroups, where SCHED_IDLE is enough
