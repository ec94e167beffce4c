"""Keeps an agent out of a state folder that a newer release has written to."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from edgesched import _state
from edgesched._state import CONTACT_FILE, IDENTITY_FILE, StateError, stored_format, too_new
from edgesched_agent import ledger_file
from edgesched_agent.ledger_check import examine
from edgesched_agent.logs import segments
from edgesched_agent.record_store import RECORDS_FILE

# Files that were set aside as damaged are left out: nothing in them can be believed.
_JSON_FILES = (IDENTITY_FILE, CONTACT_FILE, RECORDS_FILE, "refs/*.json", "recipes/*.json")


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
        *((pattern, stored_format, _state.FORMAT) for pattern in _JSON_FILES),
        (ledger_file.LEDGER_FILE, lambda path: examine(path).format, ledger_file.FORMAT),
        ("logs/*/*", segments.stored_format, segments.FORMAT),
    )
    for pattern, read, known in readers:
        for path in folder.glob(pattern):
            with contextlib.suppress(OSError):
                yield path, read(path), known
