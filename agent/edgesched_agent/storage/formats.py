"""What a state folder may hold: an agent's own files, and none that a newer release has written."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from edgesched import _state_dir
from edgesched._protocol.data import SNAPSHOT
from edgesched._state_dir import CONTACT_FILE, IDENTITY_FILE, StateError, stored_format, too_new
from edgesched_agent.storage import ledger_file, vote_file
from edgesched_agent.storage.logs import segments
from edgesched_agent.storage.record_store import RECORDS_FILE
from edgesched_agent.storage.snapshots import manifest
from edgesched_agent.storage.sqlite_files import examine

# Files that were set aside as damaged are left out: nothing in them can be believed.
_JSON_FILES = (
    IDENTITY_FILE,
    CONTACT_FILE,
    RECORDS_FILE,
    "owners.json",
    "refs/*.json",
    "recipes/*.json",
    "attempts/*.json",
)
# Every folder that an agent makes there must be named here, or `install` and `uninstall` will refuse it.
DATA_FOLDERS = ("attempts", "blobs", "commands", "logs", "pieces", "recipes", "refs", "spool")
SPARE_TMP, SPARE_KERNEL_CACHE = "tmp", "kernel-cache"  # for when the usual ones cannot be used
_FOLDERS = {*DATA_FOLDERS, SPARE_TMP, SPARE_KERNEL_CACHE, "broker", "homes"}
_FILES = re.compile(
    r"(identity|contact|owners|records(-damaged-\d+)?)\.(json|new)"
    r"|(ledger|votes)(-damaged(-\d+)?)?\.sqlite(-wal|-shm|-journal)?"
)


def foreign_name(folder: Path) -> str | None:
    """Of a file there that no agent made. Without an identity, even a folder of a familiar name is one."""
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if IDENTITY_FILE in names:
        names = {name for name in names - _FOLDERS if not _FILES.fullmatch(name)}
    return min(names - {"lock", "lost+found"}, default=None)


def refuse_newer(folder: Path) -> None:
    """Only reads, so the newer release finds all as it left it. Damage is for each file's owner to handle."""
    for path, found, known in _formats(folder):
        if found > known:
            raise StateError(
                f"{too_new(path, found, known)}. Nothing was changed. "
                "Install the newer release again, or give this one an empty --state-dir"
            )


def _formats(folder: Path) -> Iterator[tuple[Path, int, int]]:
    readers = (
        *((pattern, stored_format, _state_dir.FORMAT) for pattern in _JSON_FILES),
        (ledger_file.LEDGER_FILE, lambda path: examine(path)[0], ledger_file.FORMAT),
        (vote_file.VOTES_FILE, lambda path: examine(path)[0], vote_file.FORMAT),
        (f"blobs/{SNAPSHOT}*", manifest.stored_format, manifest.FORMAT),
        ("logs/*/*", segments.stored_format, segments.FORMAT),
    )
    for pattern, read, known in readers:
        with contextlib.suppress(OSError):  # claiming the folder says what is wrong with it
            for path in folder.glob(pattern):
                with contextlib.suppress(OSError):
                    yield path, read(path), known
