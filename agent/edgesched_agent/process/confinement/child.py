"""A child's side of its confinement. As a program, it prints the `Means` that this kernel gives this user."""

import contextlib
import json
import os
import struct
import sys
from pathlib import Path

from edgesched._errors import TaskError
from edgesched_agent.process.confinement import (
    GUARDS_FILES,
    Confinement,
    Means,
    is_within,
    landlock,
    namespaces,
    seccomp,
)
from edgesched_agent.process.confinement.grants import Grant, listed
from edgesched_agent.process.confinement.libc import call
from edgesched_agent.process.users import User

_PR_SET_NO_NEW_PRIVS = 38
_NO_CAPABILITIES = struct.pack("Ii", 0x20080522, 0), bytes(24)
# Each runs a program for whoever may connect to it, outside any confinement.
_LAUNCHERS = (
    "/run/user/{uid}",  # the session's bus, its systemd and others
    "/run/systemd/private",
    "/run/docker.sock",
    "/run/containerd/containerd.sock",
    "/tmp/tmux-{uid}",
)


def enter(confinement: Confinement, user: User | None) -> None:
    """For good. Call it before any thread starts. It also becomes the `user`. Raises TaskError.

    It may return in another working folder, and in a grandchild, whose end this process then repeats.
    """
    if user:
        with contextlib.suppress(OSError):  # becoming the user says what is wrong
            os.chown(confinement.home, user.uid, user.gid)
        user.become()
    grants = listed(confinement)
    if confinement.has_namespaces is None:
        means = find_means()
    else:
        means = _with_landlock("" if confinement.has_namespaces else "were refused at the agent's start")
    if means.lack:
        raise TaskError("forbidden", f"this node cannot confine a service's code: {means.lack}")
    try:
        if means.has_namespaces:
            namespaces.enter(grants, confinement.temporary)
            grants = [grant for grant in grants if grant.access != "read"]
            grants += [Grant("/", "read"), Grant("/proc", "use"), Grant("/dev/pts", "use")]
            grants += [Grant(folder, "write") for folder in namespaces.OWN_FOLDERS]
        else:
            # CUDA must name its threads in /proc, but root could change the kernel's settings there.
            own = f"/proc/{os.getpid()}" if os.geteuid() == 0 else "/proc"
            grants += [Grant("/proc", "read"), Grant(own, "use")]
            if not any(is_within(path, ["/dev/shm"]) for path in (*confinement.secrets, confinement.home)):
                grants.append(Grant("/dev/shm", "share"))
            grants += [Grant(confinement.temporary, "write")] if confinement.temporary else []
        call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        if means.landlock >= GUARDS_FILES:
            landlock.restrict(grants)
        if means.needs_seccomp:
            seccomp.refuse_unix_sockets()
        call("capset", *_NO_CAPABILITIES)
    except OSError as error:
        raise TaskError("crashed", f"could not confine the service's code: {error}") from None
    temporary = "/tmp" if means.has_namespaces else confinement.temporary or confinement.home
    os.environ.update(HOME=confinement.home, TMPDIR=temporary)


def find_means() -> Means:
    """Tries namespaces in a fork, since a kernel may refuse at any step, and no step can be undone."""
    heard, told = os.pipe()
    if (trial := os.fork()) == 0:
        try:
            namespaces.enter([], None)
            os.write(told, b"ok")
        except OSError as error:
            os.write(told, f"are refused ({error.filename or 'uid_map'}: {error.strerror})".encode())
        finally:
            os._exit(0)
    os.close(told)
    answer = os.read(heard, 4096).decode() or "are refused"
    os.close(heard)
    os.waitpid(trial, 0)
    return _with_landlock("" if answer == "ok" else answer)


def _with_landlock(refusal: str) -> Means:
    known = landlock.version()
    if not refusal:
        return Means(True, known)
    lack = ""
    if known < GUARDS_FILES:
        lack = "its Landlock is older than Linux 6.2's" if known else "it has no Landlock"
    elif known < landlock.GUARDS_SOCKETS:
        paths = (Path(path.format(uid=os.geteuid())) for path in _LAUNCHERS)
        if launcher := next((path for path in paths if os.access(path, os.W_OK)), None):
            if seccomp.is_offered():
                return Means(False, known, needs_seccomp=True)
            lack = f"its Landlock cannot close {launcher}, which would start any program"
    return Means(False, known, lack and f"user namespaces {refusal}, and {lack}")


if __name__ == "__main__":
    json.dump(find_means(), sys.stdout)
