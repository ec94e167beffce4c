"""The state folder: its files, its owner, and the room on its disk. Also the other folders in use."""

import os
from pathlib import Path

import psutil

from edgesched._spec.limits import MIB, SPARE_DISK_BYTES
from edgesched._state_dir import IDENTITY_FILE, Identity, StateError, read_state
from edgesched._text import size_text
from edgesched_agent.daemon.environment import survey
from edgesched_agent.ops.doctor.context import CheckContext
from edgesched_agent.ops.doctor.finding import Finding, failure, from_message, ok, warning
from edgesched_agent.storage.formats import refuse_newer

_LOW_BYTES = 1024 * MIB
_FULL_INODES = 16
_FREE_IT = "Free some room (`edgesched data list` shows stored data), or move --state-dir to a larger disk"


def check_disk(context: CheckContext) -> list[Finding]:
    folder, user = context.settings.state_dir, context.user
    # os.path's answers False where a folder above is closed to this user; pathlib's raises.
    place = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110
    if not place.is_dir():
        return [failure(f"{place} is a file, not a folder", "Choose another --state-dir")]
    disk = os.statvfs(place)
    if disk.f_flag & os.ST_RDONLY:
        fix = "Look in `dmesg` for disk errors and remount it, or choose another --state-dir"
        return [failure(f"the disk of {folder} is read-only", fix)]
    if not user.may(place, write=True):
        fix = "Use sudo if it is the service's. Otherwise chown it, or choose another --state-dir"
        return [failure(f"the user {user.name} may not write to {place}", fix)]
    findings = [_room(folder, disk), *_files(folder)]
    if _file_system(place) in ("tmpfs", "ramfs"):
        problem = f"{folder} is in memory, so a reboot loses this node's identity, ledger and data"
        findings.append(warning(problem, "Put --state-dir on a disk"))
    return findings


def check_environment(context: CheckContext) -> list[Finding]:
    """What an agent started from this shell would find. One that runs reports its own."""
    if context.pid:
        return []
    found = survey(context.settings, context.environment, make=False)
    findings = [*map(ok, found.notes), *(from_message("warning", one) for one in found.problems.values())]
    return findings or [ok("the temporary folder, the kernel cache and the limits on files will do")]


def _room(folder: Path, disk: os.statvfs_result) -> Finding:
    free_bytes = disk.f_bavail * disk.f_frsize
    free = f"{size_text(free_bytes)} of {size_text(disk.f_blocks * disk.f_frsize)} is free"
    if free_bytes <= SPARE_DISK_BYTES:  # the store takes no more data
        return failure(f"the disk of {folder} is full: {free}", _FREE_IT)
    if disk.f_files and disk.f_favail < _FULL_INODES:
        problem = f"the disk of {folder} is full: it has no inodes left"
        return failure(problem, "Delete small files; `du --inodes` finds them")
    if free_bytes < _LOW_BYTES:
        return warning(f"the disk of {folder} has little room for data: {free}", _FREE_IT)
    return ok(f"{free} for {folder}")


def _files(folder: Path) -> list[Finding]:
    try:
        refuse_newer(folder)
    except StateError as error:
        problem, _, fix = str(error).rpartition(". ")
        return [failure(problem, fix)]
    try:
        read_state(folder / IDENTITY_FILE, Identity)
    except StateError as error:
        fix = "Restore it from a backup, or join again with the token and a new --state-dir"
        return [failure(str(error), fix)]
    return []


def _file_system(place: Path) -> str:
    real = place.resolve()
    kinds = {Path(one.mountpoint): one.fstype for one in psutil.disk_partitions(all=True)}
    return next((kinds[path] for path in (real, *real.parents) if path in kinds), "")
