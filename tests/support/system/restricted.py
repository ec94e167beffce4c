"""Runs a program as on another box: `restricted.py FOLDER UID LACKS PROGRAM...`.

Its kernel lacks what LACKS names. It needs root, runs as that user, and sees the folder as /srv, which unlike
a temporary folder is open to all. Its output must be a file in that folder.
"""

import ctypes
import os
import platform
import struct
import sys
from pathlib import Path

from edgesched_agent.process.confinement.libc import call

_CALLS = {"landlock": 444, "namespaces": {"x86_64": 272, "aarch64": 97}[platform.machine()]}
_BIND, _PRIVATE = 0x5000, 0x44000


def prefix(folder, uid, *lacks):
    return [sys.executable, __file__, str(folder), str(uid), ",".join(lacks)]


def _open_the_way():
    """To this Python, which may be in root's home."""
    needed = {Path(path).resolve(): None for path in (sys.base_prefix, sys.prefix, Path(__file__).parents[3])}
    needed = {path: os.open(path, os.O_PATH) for path in needed}
    for path, descriptor in sorted(needed.items()):
        if closed := next((one for one in reversed(path.parents) if not one.stat().st_mode & 1), None):
            call("mount", "tmpfs", str(closed), "tmpfs", 0, "mode=755")
        if not path.exists():
            path.mkdir(parents=True)
            call("mount", f"/proc/self/fd/{descriptor}", str(path), None, _BIND, None)


def _refuse(numbers):
    """A seccomp filter that answers ENOSYS."""
    steps = [(0x20, 0, 0, 0)]
    for number in numbers:
        steps += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | 38)]
    steps.append((0x06, 0, 0, 0x7FFF0000))
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    call("prctl", 38, 1, 0, 0, 0)
    call("prctl", 22, 2, struct.pack("HP", len(steps), ctypes.addressof(program)))


if __name__ == "__main__":
    _, folder, uid, lacks, *argv = sys.argv
    os.umask(0o022)
    call("unshare", 0x20000)
    call("mount", None, "/", None, _PRIVATE, None)
    call("mount", folder, "/srv", None, _BIND, None)
    log = os.open(Path("/srv", Path("/proc/self/fd/2").readlink().name), os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    _open_the_way()
    if int(uid):
        os.setgroups([])
        os.setgid(int(uid))
        os.setuid(int(uid))
    if lacks:
        _refuse(_CALLS[name] for name in lacks.split(","))
    os.execv(argv[0], argv)
