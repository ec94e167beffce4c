"""The list of the paths that a confined process may use. It has no access to any other.

To hide a path, its siblings are listed in place of its parent. So a secret stays hidden when it is replaced.
"""

# ruff: noqa: PTH110, PTH114, PTH115, PTH118
# these are hundreds of paths at each start, and strings are several times quicker

import grp
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from typing import Literal, NamedTuple

from edgesched_agent.process.confinement import Confinement, is_within

# "use" writes to devices and sockets, and makes no files. "share" is "write" without seeing others' names.
Access = Literal["read", "use", "write", "share"]

_DEVICES = re.compile(
    r"nv(idia|map|host|gpu|sci).*|tegra.*|l3cache|host1x.*|dxg|gdrdrv|kfd|dri|accel|xfpga|xclmgmt.*|xdma.*"
    r"|dfl-.*|intel-fpga.*|acl.*|uio\d+|udmabuf.*|dma_heap|infiniband|hailo.*|apex_\d+|rknpu|mali\d*|galcore"
    r"|(video|media)\d+|v4l|snd|serial|char"
)
_DEVICE_LINKS = ("fd", "stdin", "stdout", "stderr")
_NOT_FOR_WORK = ("root", "tty", "disk", "input", "kmem")  # groups of devices
_DRIVERS_SOCKETS = ("/run/nvidia-persistenced", "/run/nvidia-fabricmanager", "/tmp/nvidia-mps", "/run/nscd")
_SYSTEM_FILES = (
    "/etc/resolv.conf",
    "/run/udev/data",
    "/run/opengl-driver",
    "/run/current-system",
    "/run/media",
)
_ROOTS_OWN = {"/etc": 3, "/var": 2}  # with how deep to look
_MOST_LINKS = 40


class Grant(NamedTuple):
    path: str  # with no link in it, unless it is that link
    access: Access
    is_needed: bool = False  # any other may be missing


def listed(confinement: Confinement) -> list[Grant]:
    """All but /proc, /dev/shm and the temporary folder, which depend on the means."""
    secrets = _existing(confinement.secrets)
    private = _existing(confinement.private) | {"/dev", "/proc"}
    hidden = secrets | private
    if os.geteuid() == 0:  # even without its capabilities, root owns the system's keys and passwords
        hidden.update(path for top, depth in _ROOTS_OWN.items() for path in _owners_only(top, depth))
    named = {path for given in (*confinement.programs, *_SYSTEM_FILES) for path in _steps_to(given)}
    tops = ["/"]
    for path in sorted(named):
        covers = [folder for folder in hidden if is_within(path, [folder])]
        is_open = is_within(
            path, [top for top in tops if is_within(top, [max(covers, key=len, default="/")])]
        )
        if not (is_open or path in hidden or is_within(path, [*secrets, "/proc"])):
            tops.append(path)
    grants = [Grant(path, "read") for top in tops for path in _without(top, hidden)]
    grants += [Grant(path, "use") for path in (*_devices("/dev"), *_DRIVERS_SOCKETS)]
    covered = [*private, *confinement.writable]  # any other is listed above, without its secrets
    grants += [Grant(path, "read", True) for path in confinement.readable if is_within(path, covered)]
    return grants + [Grant(path, "write", True) for path in (confinement.home, *confinement.writable)]


def opened(grants: Iterable[Grant]) -> Iterator[tuple[Grant, int, int]]:
    """Each that exists, with a descriptor and its mode. Confined code may have put a link in a path since."""
    for grant in grants:
        try:
            descriptor = os.open(grant.path, os.O_PATH | os.O_NOFOLLOW)
        except OSError:
            if grant.is_needed:
                raise
            continue
        try:
            if os.readlink(f"/proc/self/fd/{descriptor}") == grant.path:
                yield grant, descriptor, os.fstat(descriptor).st_mode
        finally:
            os.close(descriptor)


def _existing(paths: Iterable[str]) -> set[str]:
    return {os.path.realpath(path) for path in paths if os.path.exists(path)} - {"/"}


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _mode(entry: os.DirEntry[str]) -> int:
    try:
        return entry.stat(follow_symlinks=False).st_mode
    except OSError:
        return 0


def _without(path: str, hidden: Collection[str]) -> Iterator[str]:
    if path in hidden:
        return
    start = f"{path.rstrip('/')}/"
    if below := [other for other in hidden if other.startswith(start)]:
        for entry in _entries(path):
            yield from _without(entry.path, below)
    else:
        yield path


def _owners_only(folder: str, depth: int) -> Iterator[str]:
    for entry in _entries(folder):
        if entry.is_symlink():
            continue
        if not (mode := _mode(entry)) & stat.S_IROTH:
            yield entry.path
        elif depth > 1 and stat.S_ISDIR(mode) and entry.path != "/var/tmp":
            yield from _owners_only(entry.path, depth - 1)


def _steps_to(path: str) -> Iterator[str]:
    """The links on the way to it, and then where it really is."""
    reached, left, links = "/", path.split("/"), 0
    while left and links < _MOST_LINKS:
        step = os.path.normpath(os.path.join(reached, left.pop(0)))
        if os.path.islink(step):
            yield step
            target, links = os.readlink(step), links + 1
            reached, left = "/" if target.startswith("/") else reached, target.split("/") + left
        elif os.path.exists(step):
            reached = step
        else:
            return
    yield reached


def _devices(folder: str) -> Iterator[str]:
    """Accelerators and cameras, and any other that the system has opened to all or to a group of its own."""
    closed = {group.gr_gid for name in _NOT_FOR_WORK for group in _group(name)}
    yield from (f"{folder}/{name}" for name in _DEVICE_LINKS)
    for entry in _entries(folder):
        mode = _mode(entry)
        is_open = stat.S_ISCHR(mode) and (mode & stat.S_IWOTH or entry.stat().st_gid not in closed)
        is_known = _DEVICES.fullmatch(entry.name) or (entry.name == "bus" and os.geteuid() != 0)
        if is_known or (is_open and entry.name != "ptmx"):
            yield entry.path


def _group(name: str) -> list[grp.struct_group]:
    try:
        return [grp.getgrnam(name)]
    except KeyError:
        return []
