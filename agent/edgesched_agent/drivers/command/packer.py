"""The child process that saves or restores a checkpoint folder, so that the agent stays small and awake."""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._spec import limits
from edgesched_agent.process.users import User
from edgesched_agent.storage.snapshots import manifest
from edgesched_agent.storage.snapshots.folder import Changed, capture, inside, restore

CHANGED, DAMAGED = 3, 4  # exit codes
_VERSION_KEY, _VERSION = "EDGESCHED.checkpoint", "1"


def unpack(file: IO[bytes], folder: Path) -> None:
    """A checkpoint of the first format, a tar file. `extractall` is safe only from Python 3.11.4."""
    folder, folders, links = folder.resolve(), [], []
    with tarfile.TarFile(None, "r", file) as archive:
        if (version := archive.pax_headers.get(_VERSION_KEY)) != _VERSION:
            raise ValueError(f"it has format {version}, and this edgesched reads {_VERSION}")
        for entry in archive:
            path = folder / entry.name
            if not inside(folder, path) or (
                entry.issym() and not inside(folder, path.parent / entry.linkname)
            ):
                raise ValueError(f"{entry.name!r} leads out of the folder")
            if entry.isdir():
                path.mkdir(mode=0o700, exist_ok=True)
                folders.append((path, entry))
            elif entry.issym():
                path.symlink_to(entry.linkname)
                links.append(path)
            elif entry.isreg() and (content := archive.extractfile(entry)):
                with path.open("xb") as copy:
                    shutil.copyfileobj(content, copy, limits.CHUNK_BYTES)
                _stamp(path, entry)
            else:
                raise ValueError(f"{entry.name!r} is not a file, a folder or a link")
    for path in links:  # a later link may have changed where an earlier one leads
        if not inside(folder, path):
            raise ValueError(f"{path.name!r} leads out of the folder")
    for path, entry in reversed(folders):
        _stamp(path, entry)


def _stamp(path: Path, entry: tarfile.TarInfo) -> None:
    os.utime(path, (entry.mtime, entry.mtime))
    path.chmod(entry.mode & 0o777)


def _main(verb: str, user_fields: str, folder: str, blob: str, other: str = "") -> None:
    """`other` is the folder of pieces to restore from, or the draft to save into. Then `blob` is the base."""
    user = User(*fields) if (fields := json.loads(user_fields)) else None
    try:
        if verb == "unpack":
            with Path(blob).open("rb") as file:
                if user:
                    user.become()
                unpack(file, Path(folder))
        elif verb == "restore":
            restore(
                manifest.read(Path(blob)), Path(other), Path(folder), (user.uid, user.gid) if user else None
            )
        else:
            base = manifest.read(Path(blob)) if blob else []
            if verb == "last":  # a write through `mmap` may leave a file's times as they were
                base = [replace(entry, stamp="") for entry in base]
            uid = user.uid if user else None
            print(json.dumps(capture(Path(folder), Path(other), base, uid, closed_only=verb == "closed")))
    except (Changed, LookupError) as error:
        print(str(error) or "it changed while it was read", file=sys.stderr)
        sys.exit(CHANGED if isinstance(error, Changed) else DAMAGED)
    except (OSError, ValueError, tarfile.TarError, TaskError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
