"""Reads files that users name, which may be anything and of any size."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from edgesched._errors import TaskError
from edgesched._spec.documents import decode_text
from edgesched._text import size_text


@contextmanager
def invalid_input(subject: object) -> Iterator[None]:
    """Turns a ValueError into the TaskError that users get, with what it is about in front."""
    try:
        yield
    except ValueError as error:
        raise TaskError("invalid", f"{subject}: {error}") from None


@contextmanager
def opened(path: Path) -> Iterator[BufferedReader]:
    """Raises TaskError, also for a failure to read. It does not wait for the writer of a FIFO."""
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise TaskError("invalid", f"{path} is not a regular file")
            yield file
    except OSError as error:
        raise TaskError("invalid", f"cannot read {path}: {error.strerror}") from error


def measure(path: Path, limit_bytes: int) -> tuple[str, int]:
    """A file's SHA-256 and its size."""
    with opened(path) as file:
        size_bytes = os.fstat(file.fileno()).st_size
        _check_size(path, size_bytes, limit_bytes)
        return hashlib.file_digest(file, "sha256").hexdigest(), size_bytes


def read_text(path: Path, limit_bytes: int) -> str:
    with opened(path) as file:
        data = file.read(limit_bytes + 1)
    _check_size(path, len(data), limit_bytes)
    with invalid_input(path):
        return decode_text(data)


def _check_size(path: Path, size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise TaskError("invalid", f"{path} is larger than the limit of {size_text(limit_bytes)}")
