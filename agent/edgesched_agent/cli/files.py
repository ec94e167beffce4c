"""Files for transfers, which may have to start over from the top. Pipes go by way of a temporary file."""

import contextlib
import os
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from edgesched_agent.config.exits import BadInput


@contextlib.contextmanager
def seekable_source(name: str) -> Iterator[BinaryIO]:
    with contextlib.ExitStack() as stack:
        try:
            file = sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb"))
        except OSError as error:
            raise BadInput(f"cannot read {name}: {error.strerror}") from None
        status = os.fstat(file.fileno())
        if stat.S_ISCHR(status.st_mode) and name != "-" and not file.isatty():
            raise BadInput(f"{name} is a device, which may have no end; pipe in the part to store")
        # Files under /proc say that they are empty.
        if stat.S_ISREG(status.st_mode) and status.st_size and not file.tell():
            yield file
        else:
            spool = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, spool)
            spool.flush()
            yield spool


@contextlib.contextmanager
def whole_or_nothing(name: str) -> Iterator[BinaryIO]:
    """What is written reaches `name`, or stdout for `-`, only if the block ends well."""
    path = Path(name)
    with contextlib.ExitStack() as stack:
        try:
            if name == "-":
                file = stack.enter_context(_spooled(sys.stdout.buffer))
            elif path.exists() and not path.is_file():  # a rename would replace a pipe, or /dev/null
                file = stack.enter_context(_spooled(stack.enter_context(path.open("wb"))))
            else:
                file = stack.enter_context(_renamed(path.resolve()))
        except OSError as error:
            raise BadInput(f"cannot write {name}: {error.strerror}") from None
        yield file


@contextlib.contextmanager
def _spooled(stream: BinaryIO) -> Iterator[BinaryIO]:
    with tempfile.TemporaryFile() as spool:
        yield spool
        spool.seek(0)
        shutil.copyfileobj(spool, stream)
        stream.flush()


@contextlib.contextmanager
def _renamed(path: Path) -> Iterator[BinaryIO]:
    draft = path.with_name(f".edgesched-{secrets.token_hex(4)}.part")
    with draft.open("xb") as file:
        try:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
