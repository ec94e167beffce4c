"""A user namespace, in which a process has its own view of the files, processes and shared memory."""

# ruff: noqa: PTH102, PTH103, PTH115, PTH120, PTH123, PTH211
# as in `grants`

import contextlib
import os
import resource
import signal
import stat
import struct
from collections.abc import Iterable
from typing import NoReturn

from edgesched_agent.process.confinement.grants import Grant, opened
from edgesched_agent.process.confinement.libc import call, syscall

_NEW_USER, _NEW_MOUNTS, _NEW_IPC, _NEW_PIDS = 0x10000000, 0x20000, 0x8000000, 0x20000000
_NOSUID_NODEV, _NOEXEC, _BIND, _RECURSIVE, _PRIVATE = 6, 8, 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, struct.pack("QQQQ", 1, 0, 0, 0)
_DETACH, _PR_SET_DUMPABLE = 2, 4
_STAGE = (
    "/proc/fs"  # where the new root is put together: it always exists, and covers nothing that is granted
)
OWN_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


def enter(grants: Iterable[Grant], temporary: str | None) -> None:
    """Returns in a grandchild, and this process then ends as that does. Raises OSError.

    Without a folder for `temporary` files, they are kept in memory.
    """
    uid, gid = os.geteuid(), os.getegid()
    call("prctl", _PR_SET_DUMPABLE, 1)  # or after a change of user, its maps would be root's
    call("unshare", _NEW_USER | _NEW_MOUNTS | _NEW_IPC | _NEW_PIDS)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        with open(f"/proc/self/{name}", "wb", buffering=0) as file:
            file.write(text.encode())
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    _mount_files(grants, temporary)

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the grandchild
    heard, told = os.pipe()
    if first := _fork():
        os.close(told)
        _end_alike(first, heard)
    _mount_processes(is_root=uid == 0)
    _make_read_only(_STAGE, 0)
    os.chdir(_STAGE)
    call("pivot_root", ".", ".")
    call("umount2", ".", _DETACH)
    os.chdir("/")
    if main := _fork():
        _reap(main, told)
    os.close(heard)
    os.close(told)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _mount_files(grants: Iterable[Grant], temporary: str | None) -> None:
    call("mount", "tmpfs", _STAGE, "tmpfs", _NOSUID_NODEV, "mode=755")
    for folder in (*OWN_FOLDERS, "/dev/pts", "/proc"):
        os.makedirs(_STAGE + folder)
    for folder in OWN_FOLDERS:
        if temporary and folder == "/tmp":
            call("mount", temporary, _STAGE + folder, None, _BIND, None)
        else:
            call("mount", "tmpfs", _STAGE + folder, "tmpfs", _NOSUID_NODEV, "mode=1777")
    call("mount", "devpts", f"{_STAGE}/dev/pts", "devpts", 0, "newinstance,ptmxmode=666")
    os.symlink("pts/ptmx", f"{_STAGE}/dev/ptmx")
    # A folder comes before what is in it.
    for grant, descriptor, mode in opened(sorted(grants, key=lambda grant: grant.path)):
        target = _STAGE + grant.path
        if not os.path.lexists(target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if stat.S_ISLNK(mode):
                os.symlink(os.readlink(grant.path), target)
            elif stat.S_ISDIR(mode):
                os.mkdir(target)
            else:
                os.mknod(target)
        if not stat.S_ISLNK(mode):
            call("mount", f"/proc/self/fd/{descriptor}", target, None, _BIND | _RECURSIVE, None)
            if grant.access != "write":  # which stops neither a device nor a socket
                _make_read_only(target, _AT_RECURSIVE)


def _mount_processes(*, is_root: bool) -> None:
    call("mount", "proc", f"{_STAGE}/proc", "proc", _NOSUID_NODEV | _NOEXEC, None)
    for entry in os.scandir(f"{_STAGE}/proc") if is_root else ():  # it needs no capability for /proc/sys
        if not (entry.name.isdecimal() or entry.is_symlink()):
            call("mount", entry.path, entry.path, None, _BIND, None)
            _make_read_only(entry.path, 0)


def _make_read_only(path: str, flags: int) -> None:
    syscall(_MOUNT_SETATTR, _AT_CWD, path, flags, _READ_ONLY, len(_READ_ONLY))


def _fork() -> int:
    """The child gets the signals that wait, such as a request to stop."""
    waiting = signal.sigpending()
    if (child := os.fork()) == 0:
        for number in waiting:
            os.kill(os.getpid(), number)
    return child


def _reap(main: int, told: int) -> NoReturn:
    """Process 1, whose end would kill the others. They cannot trace it, since it keeps its capabilities."""
    with contextlib.suppress(OSError):
        while True:
            ended, status = os.wait()
            if ended == main:
                os.write(told, b"%d" % status)
    os._exit(0)


def _end_alike(first: int, heard: int) -> NoReturn:
    code = os.waitstatus_to_exitcode(int(os.read(heard, 16) or os.waitpid(first, 0)[1]))
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    os._exit(code)
