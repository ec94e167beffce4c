"""A checkpoint folder as a tar file. The agent runs this as a child, with the rights of the command's user.

It holds folders, files, and links that stay inside the folder. The format's version is in a global header.
"""

import hashlib
import json
import os
import shutil
import stat
import sys
import tarfile
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, cast

from edgesched._errors import TaskError
from edgesched._spec import limits
from edgesched._text import size_text
from edgesched_agent.process.users import User

LIMIT_BYTES = 256 * 1024 * limits.MIB
LIMIT_ENTRIES = 100_000
_VERSION_KEY, _VERSION = "EDGESCHED.checkpoint", "1"
_ENTRY_BYTES = 2048  # its headers and padding, or about that


def measure(folder: Path) -> int:
    """About the size of its archive; 0 if it is empty. Raises OSError, or ValueError past a limit."""
    return sum(_size_bytes(status) for _, status in _entries(folder))


def pack(folder: Path, file: IO[bytes], skipped: Callable[[str], None]) -> str:
    """Returns the archive's SHA-256."""
    checksum, folder = hashlib.sha256(), folder.resolve()

    class Hashing:
        def write(self, data: bytes) -> None:
            checksum.update(data)
            file.write(data)

        def tell(self) -> int:
            return 0

    sink = cast(IO[bytes], Hashing())
    with tarfile.TarFile(
        None, "w", sink, pax_headers={_VERSION_KEY: _VERSION}, copybufsize=limits.CHUNK_BYTES
    ) as archive:
        # With the folder itself, since tarfile cannot read a header that no entry follows.
        for path, status in chain([(folder, folder.stat())], _entries(folder)):
            entry = tarfile.TarInfo(str(path.relative_to(folder)))
            entry.mode, entry.mtime = status.st_mode & 0o777, status.st_mtime
            if stat.S_ISREG(status.st_mode):
                entry.size = status.st_size
                with path.open("rb") as content:
                    archive.addfile(entry, content)
            elif stat.S_ISDIR(status.st_mode):
                entry.type = tarfile.DIRTYPE
                archive.addfile(entry)
            elif stat.S_ISLNK(status.st_mode) and (target := _inside(folder, path)):
                # The next attempt's folder has another path, so an absolute link would dangle.
                entry.type, entry.linkname = tarfile.SYMTYPE, os.path.relpath(target, path.parent)
                archive.addfile(entry)
            else:
                skipped(entry.name)
    return checksum.hexdigest()


def unpack(file: IO[bytes], folder: Path) -> None:
    """Into an empty folder. `extractall` is safe only from Python 3.11.4, and Debian 12 has an older one."""
    folder, folders = folder.resolve(), []
    with tarfile.TarFile(None, "r", file) as archive:
        if (version := archive.pax_headers.get(_VERSION_KEY)) != _VERSION:
            raise ValueError(f"it has format {version}, and this edgesched reads {_VERSION}")
        for entry in archive:
            path = folder / entry.name
            if not _inside(folder, path) or (
                entry.issym() and not _inside(folder, path.parent / entry.linkname)
            ):
                raise ValueError(f"{entry.name!r} leads out of the folder")
            if entry.isdir():
                path.mkdir(mode=0o700, exist_ok=True)
                folders.append((path, entry))
            elif entry.issym():
                path.symlink_to(entry.linkname)
            elif entry.isreg() and (content := archive.extractfile(entry)):
                with path.open("xb") as copy:
                    shutil.copyfileobj(content, copy, limits.CHUNK_BYTES)
                _stamp(path, entry)
            else:
                raise ValueError(f"{entry.name!r} is not a file, a folder or a link")
    for path, _ in _entries(folder):  # a later link may have changed where an earlier one leads
        if path.is_symlink() and not _inside(folder, path):
            raise ValueError(f"{path.name!r} leads out of the folder")
    for path, entry in reversed(folders):
        _stamp(path, entry)


def _stamp(path: Path, entry: tarfile.TarInfo) -> None:
    """Many programs take the newest file for the latest checkpoint."""
    os.utime(path, (entry.mtime, entry.mtime))
    path.chmod(entry.mode & 0o777)


def _inside(folder: Path, path: Path) -> Path | None:
    real = Path(os.path.realpath(path))
    return real if real.is_relative_to(folder) else None


def _size_bytes(status: os.stat_result) -> int:
    return _ENTRY_BYTES + (status.st_size if stat.S_ISREG(status.st_mode) else 0)


def _entries(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Each folder before what it holds."""
    unread, count, total_bytes = [folder], 0, 0
    while unread:
        with os.scandir(unread.pop()) as entries:
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                count, total_bytes = count + 1, total_bytes + _size_bytes(status)
                if count > LIMIT_ENTRIES:
                    raise ValueError(f"it has more than the limit of {LIMIT_ENTRIES:,} files and folders")
                if total_bytes > LIMIT_BYTES:
                    raise ValueError(f"it is over the limit of {size_text(LIMIT_BYTES)}")
                if stat.S_ISDIR(status.st_mode):
                    unread.append(Path(entry.path))
                yield Path(entry.path), status


def _main(verb: str, folder: str, descriptor: str, user: str) -> None:
    """After packing it prints the digest, how many entries were left out, and the first of them."""
    skipped: list[str] = []
    try:
        if fields := json.loads(user):
            User(*fields).become()
        with os.fdopen(int(descriptor), "wb" if verb == "pack" else "rb") as file:
            if verb == "pack":
                print(json.dumps([pack(Path(folder), file, skipped.append), len(skipped), skipped[:1]]))
            else:
                unpack(file, Path(folder))
    except (OSError, ValueError, tarfile.TarError, TaskError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
