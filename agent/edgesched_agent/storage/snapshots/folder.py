"""Makes a snapshot of a folder, and a folder of a snapshot. All of this blocks.

Whoever owns the folder may be changing it, and may have fewer rights than we do. So it is read by
descriptors, and no link is ever followed.
"""

import contextlib
import errno
import fcntl
import hashlib
import heapq
import os
import signal
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from edgesched._protocol.data import SNAPSHOT
from edgesched._spec import limits
from edgesched._text import size_text
from edgesched_agent.storage.snapshots import manifest
from edgesched_agent.storage.snapshots.manifest import Entry

LIMIT_BYTES = 256 * 1024 * limits.MIB
LIMIT_ENTRIES = 100_000
_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_SETTLED_NS = 1_000_000_000  # file times are coarse, so a younger file could change and keep its stamp
_LATEST_FILES = 16  # that are checked for a writer
_PASSES = 5


class Changed(Exception):
    """The folder changed while it was read."""


class Look(NamedTuple):
    stamp: int  # changes with anything in the folder; 0 while it is empty
    is_being_written: bool  # one of the files that changed last is open for writing


class Captured(NamedTuple):
    digest: str
    size_bytes: int
    left_out: int
    first_left_out: str


class _Found(NamedTuple):
    path: bytes
    status: os.stat_result
    parent: int  # a descriptor, open until the next is found

    @property
    def stamp(self) -> str:
        status = self.status
        return f"{status.st_ino:x}.{status.st_size:x}.{status.st_mtime_ns:x}.{status.st_ctime_ns:x}"

    def open(self) -> int:
        return os.open(self.path.rpartition(b"/")[2], _FLAGS, dir_fd=self.parent)


def look(folder: Path) -> Look:
    """Reads no content. Raises OSError, or ValueError past a limit."""
    stamp = 0
    latest: list[tuple[int, bool]] = []
    for found in _walk(folder):
        stamp ^= hash((found.path, found.stamp))
        changed_ns = found.status.st_ctime_ns
        if stat.S_ISREG(found.status.st_mode) and (len(latest) < _LATEST_FILES or changed_ns > latest[0][0]):
            keep = heapq.heappush if len(latest) < _LATEST_FILES else heapq.heappushpop
            keep(latest, (changed_ns, _has_writer(found)))
    return Look(stamp, any(has_writer for _, has_writer in latest))


def capture(folder: Path, draft: Path, base: list[Entry], uid: int | None, *, closed_only: bool) -> Captured:
    """Writes the manifest into `draft`, with the pieces that `base` lacks. Raises Changed, or as `look` does.

    With a `uid`, files that this user could not read are left out. With `closed_only`, a file that is open
    for writing counts as a change. Each further pass reads only what has changed since the last.
    """
    have = {name for entry in base for name in entry.pieces()}
    for _ in range(_PASSES):
        with contextlib.suppress(Changed), _changes_noticed():
            before, known = look(folder), {entry.stamp: entry for entry in base if entry.stamp}
            base, left_out = [], []
            for found in _walk(folder):
                if entry := _entry(folder, found, known.get(found.stamp), draft, have, uid):
                    base.append(entry)
                else:
                    left_out.append(os.fsdecode(found.path))
            after = look(folder)
            if before.stamp == after.stamp and not (
                closed_only and (before.is_being_written or after.is_being_written)
            ):
                (draft / manifest.MANIFEST_FILE).write_bytes(listing := manifest.encode(base))
                size_bytes = len(listing) + sum(entry.size_bytes for entry in base)
                digest = SNAPSHOT + hashlib.sha256(listing).hexdigest()
                return Captured(digest, size_bytes, len(left_out), min(left_out, default=""))
    raise Changed


def restore(entries: list[Entry], pieces: Path, folder: Path, owner: tuple[int, int] | None) -> None:
    """Into an empty folder, which `owner` gets once it is whole. Raises LookupError for a damaged piece."""
    if owner:
        os.chown(folder, os.geteuid(), -1)
    made = {b""}
    for entry in entries:
        parent, _, name = entry.path.rpartition(b"/")
        if parent not in made or name in (b"", b".", b"..") or entry.path.startswith(b"/"):
            raise ValueError(f"{os.fsdecode(entry.path)!r} leads out of the folder")
        path = folder / os.fsdecode(entry.path)
        if entry.kind == "folder":
            path.mkdir(0o700)
            made.add(entry.path)
        elif entry.kind == "link":
            path.symlink_to(os.fsdecode(entry.content))
        else:
            with path.open("xb") as file:
                for piece in entry.pieces():
                    if (data := manifest.read_piece(pieces, piece)) is None:
                        raise LookupError(f"a piece of {os.fsdecode(entry.path)!r} is damaged")
                    file.write(data)
    for entry in reversed(entries):
        path = folder / os.fsdecode(entry.path)
        if entry.kind != "link":  # many programs take the newest file for the latest checkpoint
            os.utime(path, ns=(entry.modified_ns, entry.modified_ns))
            path.chmod(entry.mode & 0o777)
        if owner:
            os.chown(path, *owner, follow_symlinks=False)
    if owner:
        os.chown(folder, *owner)


def inside(folder: Path, path: Path) -> Path | None:
    """Where a path leads, if that is within the folder, whose own path has no links."""
    real = Path(os.path.realpath(path))
    return real if real.is_relative_to(folder) else None


@contextlib.contextmanager
def _changes_noticed() -> Iterator[None]:
    """A name that was just found has gone, or is now of another kind."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR, errno.EISDIR):
            raise Changed from None
        raise


def _entry(
    folder: Path, found: _Found, known: Entry | None, draft: Path, have: set[bytes], uid: int | None
) -> Entry | None:
    status = found.status
    common = (status.st_mode & 0o777, status.st_mtime_ns)
    if stat.S_ISDIR(status.st_mode):
        return Entry(found.path, "folder", *common)
    if stat.S_ISLNK(status.st_mode):
        path = (folder := folder.resolve()) / os.fsdecode(found.path)
        if (target := inside(folder, path)) is None:
            return None
        # The next folder has another path, so an absolute link would dangle.
        return Entry(found.path, "link", *common, 0, os.fsencode(os.path.relpath(target, path.parent)))
    if not stat.S_ISREG(status.st_mode) or not (
        uid in (None, status.st_uid) or status.st_mode & stat.S_IROTH
    ):
        return None
    is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
    names = known.content if known else b"".join(_store_pieces(found, draft, have))
    return Entry(found.path, "file", *common, status.st_size, names, found.stamp * is_settled)


def _store_pieces(found: _Found, draft: Path, have: set[bytes]) -> Iterator[bytes]:
    with os.fdopen(found.open(), "rb") as file:
        for _ in range(0, found.status.st_size, manifest.PIECE_BYTES):
            if found._replace(status=os.fstat(file.fileno())).stamp != found.stamp:
                raise Changed
            data = file.read(manifest.PIECE_BYTES)
            if (name := hashlib.sha256(data).digest()) not in have:
                if (disk := os.statvfs(draft)).f_bavail * disk.f_frsize < limits.SPARE_DISK_BYTES:
                    raise ValueError("the node's disk has no room for it")
                (draft / name.hex()).write_bytes(data)
                have.add(name)
            yield name


def _has_writer(found: _Found) -> bool:
    """Linux refuses a read lease on a file that any process has open for writing."""
    try:
        with os.fdopen(found.open(), "rb", buffering=0) as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # for a writer that comes now: SIGIO would kill
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _walk(folder: Path) -> Iterator[_Found]:
    """Each folder before what it holds."""
    total_bytes = 0
    try:
        for count, found in enumerate(_within(os.fsencode(folder), None, b""), start=1):
            total_bytes += found.status.st_size
            if count > LIMIT_ENTRIES:
                raise ValueError(f"it has more than the limit of {LIMIT_ENTRIES:,} files and folders")
            if total_bytes > LIMIT_BYTES:
                raise ValueError(f"it is over the limit of {size_text(LIMIT_BYTES)}")
            yield found
    except RecursionError:
        raise ValueError("its folders are nested too deeply") from None


def _within(name: bytes, parent: int | None, prefix: bytes) -> Iterator[_Found]:
    descriptor = os.open(name, _FLAGS | os.O_DIRECTORY, dir_fd=parent)
    try:
        with os.scandir(descriptor) as entries:
            for entry in entries:
                name, status = os.fsencode(entry.name), entry.stat(follow_symlinks=False)
                yield _Found(prefix + name, status, descriptor)
                if stat.S_ISDIR(status.st_mode):
                    yield from _within(name, descriptor, prefix + name + b"/")
    finally:
        os.close(descriptor)
