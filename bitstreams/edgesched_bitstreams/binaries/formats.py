"""Tells a binary's format by its first bytes."""

from pathlib import Path

from edgesched_bitstreams.binaries import aocx, bit, xclbin
from edgesched_bitstreams.binaries.contents import Binary, Contents
from edgesched_bitstreams.binaries.reading import Reader
from edgesched_bitstreams.files import invalid_input, opened

_READERS = {
    xclbin.MAGIC: xclbin.read,
    aocx.MAGIC: aocx.read,
    bit.MAGIC: bit.read,
}
# What people have in hand when they think that they have a binary.
_MISTAKES = {
    b"version https://git-lfs": "it is a Git LFS pointer; get the file itself with `git lfs pull`",
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
    b"PK\x03\x04": "it is a zip archive, as an .xo or .xsa is; unpack it, or link it with `v++ --link`",
    b"xclbin0": "it is an xclbin of the kind that XRT no longer loads; build it again",
}
_UNKNOWN = "it is not an .xclbin, .aocx, .aocr or .bit; for a driver's own binary, set raw = true"


def inspect_file(path: Path) -> Binary:
    """Raises TaskError unless the file is whole and of a known format."""
    with invalid_input(path):
        return read_contents(path).binary


def read_contents(path: Path) -> Contents:
    """Raises ValueError, which says what is wrong with the file."""
    with opened(path) as file:
        start = file.read(32)
        for magic, read in _READERS.items():
            if start.startswith(magic):
                return read(Reader(file))
    if any(magic.startswith(start) for magic in _READERS):
        raise ValueError(f"it is truncated: it has only {len(start)} bytes" if start else "it is empty")
    raise ValueError(next((why for magic, why in _MISTAKES.items() if start.startswith(magic)), _UNKNOWN))
