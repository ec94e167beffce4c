"""The host's processors and memory, as far as the agent's container or service lets it use them."""

import math
import os
import platform
import re
from pathlib import Path

import psutil

from edgesched_agent.capacity.sysfs import text_of

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def host_size() -> tuple[int, int]:
    """Usable processors, and memory in bytes."""
    cpus = len(os.sched_getaffinity(0))
    for folder in _cgroup_folders():
        if quota := re.fullmatch(r"(\d+) (\d+)", text_of(folder / "cpu.max")):
            cpus = min(cpus, math.ceil(int(quota[1]) / int(quota[2])))
    return cpus, _memory_limit()[0]


class Memory:
    def __init__(self) -> None:
        self._cgroup = _memory_limit()[1]

    def used_bytes(self) -> int:
        """Of the memory that host_size gives, without the caches that the kernel would give up."""
        if self._cgroup:
            sizes = re.findall(r"^(?:anon|shmem) (\d+)$", text_of(self._cgroup / "memory.stat"), re.MULTILINE)
            return sum(map(int, sizes))
        memory = psutil.virtual_memory()
        return memory.total - memory.available


def cpu_model() -> str:
    # ARM boards name themselves, not their processor.
    cpuinfo = text_of(Path("/proc/cpuinfo"))
    for key in ("model name", "Model", "Hardware"):
        if line := re.search(rf"^{key}[ \t]*:[ \t]*(\S.*)$", cpuinfo, re.MULTILINE):
            return " ".join(line[1].split())
    return platform.machine()


def _memory_limit() -> tuple[int, Path | None]:
    """The least limit, and the cgroup that sets it."""
    least: tuple[int, Path | None] = (psutil.virtual_memory().total, None)
    for folder in _cgroup_folders():
        limit = text_of(folder / "memory.max")
        if limit.isdigit() and int(limit) < least[0]:
            least = (int(limit), folder)
    return least


def _cgroup_folders() -> list[Path]:
    """Ours and those above it, in cgroup v2."""
    member = re.search(r"^0::/(.*)$", text_of(_MEMBERSHIP), re.MULTILINE)
    own = Path(member[1] if member else "")
    return [_CGROUPS / part for part in (own, *own.parents)]
