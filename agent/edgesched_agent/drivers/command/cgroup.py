"""A cgroup (v2) for one command, which lets its processes be killed at one stroke, however fast they fork."""

import contextlib
import os
from pathlib import Path


def path_for(name: str) -> str | None:
    """Below the agent's own, so that the agent's limits hold. None where it may not make one."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return None
    for own in (line.removeprefix("0::/") for line in lines if line.startswith("0::/")):
        for mount in ("/sys/fs/cgroup", "/sys/fs/cgroup/unified"):
            parent = Path(mount, own)
            if os.access(parent / "cgroup.subtree_control", os.W_OK):
                return str(parent / f"edgesched-{name}")
    return None


def join(path: str | None) -> None:
    """Makes it, and moves this process in. Where that fails, the shim finds processes by itself."""
    if path:
        with contextlib.suppress(OSError):
            Path(path).mkdir()
            Path(path, "cgroup.procs").write_text("0")


def kill(path: str | None) -> None:
    if path:
        with contextlib.suppress(OSError):  # the file came with Linux 5.14
            Path(path, "cgroup.kill").write_text("1")


def remove(path: str | None) -> None:
    if path:
        with contextlib.suppress(OSError):
            Path(path).rmdir()
