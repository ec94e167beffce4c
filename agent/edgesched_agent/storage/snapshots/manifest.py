"""A snapshot is a folder at one moment: a manifest, and the pieces of its files, each named by its SHA-256.

The manifest is a blob, whose name says that it is one. Snapshots share the pieces that they have in common.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from edgesched._spec import limits

FORMAT = 1
PIECE_BYTES = limits.MIB
NAME_BYTES = 32
MANIFEST_FILE = "manifest"  # in a draft of a snapshot, beside its new pieces


class Entry(Struct, frozen=True, array_like=True):
    path: bytes  # from the top of the folder
    kind: Literal["folder", "file", "link"]
    mode: int
    modified_ns: int
    size_bytes: int = 0
    content: bytes = b""  # a link's target, or the names of a file's pieces, end to end
    stamp: str = ""  # while the file has this one, it need not be read again

    def pieces(self) -> Iterator[bytes]:
        return split(self.content if self.kind == "file" else b"")


class _Versioned(Struct):
    format: int


class _Manifest(_Versioned):
    entries: list[Entry]  # each folder before what it holds


def split(names: bytes) -> Iterator[bytes]:
    return (names[at : at + NAME_BYTES] for at in range(0, len(names), NAME_BYTES))


def encode(entries: list[Entry]) -> bytes:
    return msgspec.msgpack.encode(_Manifest(FORMAT, entries))


def stored_format(path: Path) -> int:
    """0 for a file that is no manifest."""
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=_Versioned).format
    except msgspec.DecodeError:
        return 0


def read(path: Path) -> list[Entry]:
    """Raises OSError, or ValueError."""
    if (found := stored_format(path)) > FORMAT:
        raise ValueError(f"it has format {found}, and this edgesched reads {FORMAT}")
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=_Manifest).entries
    except msgspec.DecodeError as error:
        raise ValueError(f"its manifest is damaged: {error}") from None


def read_piece(pieces: Path, name: bytes) -> bytes | None:
    """None if it is missing or damaged, and then it is gone, to be fetched again."""
    path = pieces / name.hex()
    with contextlib.suppress(FileNotFoundError):
        if hashlib.sha256(data := path.read_bytes()).digest() == name:
            return data
        path.unlink()
    return None
