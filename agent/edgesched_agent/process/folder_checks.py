"""Whether a folder can be used, and which to use in its place."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from edgesched._spec.limits import MIB

FULL = "is full"
NOEXEC = "is mounted noexec"
_LEAST_BYTES = 8 * MIB  # for the files of a few kernels
_LEAST_INODES = 64


def folder_fault(folder: Path, *, to_make: bool = False, to_execute: bool = False) -> str | None:
    """What is wrong, to follow its name. Writes nothing. With `to_make`, it need not exist yet."""
    place = next((path for path in (folder, *folder.parents) if os.path.lexists(path)), folder)
    try:
        disk = os.statvfs(place if to_make else folder)
    except FileNotFoundError:
        return "does not exist"
    except OSError as error:
        return f"cannot be used ({error.strerror})"
    if not place.is_dir():
        return "is not a folder"
    if disk.f_flag & os.ST_RDONLY:
        return "is read-only"
    if not os.access(place, os.W_OK | os.X_OK):
        return "may not be written by this user"
    if to_execute and disk.f_flag & os.ST_NOEXEC:
        return NOEXEC
    # Some file systems count neither.
    if (disk.f_blocks and disk.f_bavail * disk.f_frsize < _LEAST_BYTES) or (
        disk.f_files and disk.f_favail < _LEAST_INODES
    ):
        return FULL
    return None


def temporary_folders(environment: Mapping[str, str]) -> list[Path]:
    """The best first: /tmp is often in memory."""
    named = (environment.get("TMPDIR"), "/var/tmp", "/tmp", "/dev/shm")
    return [Path(os.path.realpath(name)) for name in named if name and name.startswith("/")]


def pocl_cache(environment: Mapping[str, str]) -> Path:
    """Where PoCL would write the code of kernels, and execute it from (pocl_cache_init_topdir)."""
    if chosen := environment.get("POCL_CACHE_DIR"):
        return Path(chosen)
    home = environment.get("HOME")
    return Path(
        environment.get("XDG_CACHE_HOME") or ("/tmp" if home is None else f"{home}/.cache"), "pocl/kcache"
    )


def spare_caches(environment: Mapping[str, str]) -> Iterator[Path]:
    for folder in temporary_folders(environment):
        if folder_fault(folder) is None:
            yield folder / f"edgesched-cache-{os.geteuid()}"


def own_folder(choices: Iterable[Path], *, to_execute: bool = False, make: bool = True) -> Path | None:
    """The first that can be used, and that no other user could have put code in."""
    for folder in choices:
        with contextlib.suppress(OSError):
            if folder_fault(folder, to_make=True, to_execute=to_execute):
                continue
            if make:
                folder.mkdir(mode=0o700, exist_ok=True)
            elif not os.path.lexists(folder):
                return folder
            found = folder.lstat()
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid():
                return folder
    return None
