"""Reads and writes the parts of logs that go from node to node. All of this blocks, and is for a thread.

Segments only grow, so a copy lacks just the bytes past its own sizes.
"""

import contextlib
import os
import time
from pathlib import Path

from edgesched._protocol.wire import LogPart
from edgesched._spec import limits
from edgesched_agent.storage.logs.segments import check_room

Sizes = dict[int, int]  # of a log's segments, by start
_ORIGIN_FILE = "origin"  # in a copy: the name of the node that ran the command


def sizes_of(folder: Path) -> Sizes:
    sizes = {}
    with contextlib.suppress(FileNotFoundError):
        for path in folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if path.name.isdecimal():
                    sizes[int(path.name)] = path.stat().st_size
    return sizes


def origin_of(folder: Path) -> str | None:
    """None for a log of this node's own."""
    try:
        return (folder / _ORIGIN_FILE).read_text()
    except FileNotFoundError:
        return None


def next_part(folder: Path, origin: str, age_s: float, theirs: Sizes) -> tuple[LogPart | None, bool]:
    """What the other node needs next, if anything, and whether it then has all."""
    ours = sizes_of(folder)
    last = max(theirs, default=-1)  # it has dropped any that it lacks before this one
    due = [at for at in sorted(ours) if ours[at] > theirs.get(at, 0) and (at in theirs or at > last)]
    for start in due:
        with contextlib.suppress(FileNotFoundError), (folder / str(start)).open("rb") as file:
            data = os.pread(file.fileno(), limits.CHUNK_BYTES, position := theirs.get(start, 0))
            is_last = start == due[-1] and position + len(data) >= ours[start]
            return LogPart(folder.name, origin, age_s, tuple(ours), start, position, data), is_last
    return None, True


def write_part(folder: Path, part: LogPart) -> Sizes:
    """Raises OSError."""
    sizes = sizes_of(folder)
    if part.position > sizes.get(part.segment, 0):  # the copy was deleted meanwhile
        return sizes
    folder.parent.mkdir(0o700, exist_ok=True)
    check_room(folder.parent, len(part.data))
    if not sizes:
        folder.mkdir(0o700, exist_ok=True)
        (folder / _ORIGIN_FILE).write_text(part.origin)
    with os.fdopen(os.open(folder / str(part.segment), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.seek(part.position)
        file.write(part.data)
    sizes[part.segment] = max(sizes.get(part.segment, 0), part.position + len(part.data))
    for start in [start for start in sizes if start < part.segment and start not in part.segments]:
        (folder / str(start)).unlink()
        del sizes[start]
    written_s = time.time() - part.age_s  # so that it is deleted when the first copy is
    for path in (folder, *folder.iterdir()) if part.age_s > 1 else ():
        os.utime(path, (written_s, written_s))
    return sizes
