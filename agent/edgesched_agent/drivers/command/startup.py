"""Replaces this process with a command's program, or says why that cannot be.

The kernel's errors mislead: a script whose interpreter is missing gives "No such file or directory".
"""

import errno
import os
import re
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from edgesched._text import quoted

_HEAD_BYTES = 4096
_INTERPRETERS = 4  # as many as the kernel follows
_PT_INTERP = 3
_MACHINES = {3: "32-bit x86", 40: "32-bit ARM", 62: "x86_64", 183: "aarch64", 243: "riscv64"}
_WINDOWS = "the file has Windows line ends (CRLF), so save it with LF, or run dos2unix on it"
# They take the CR for an option or a file. Python's -W and -X take it as part of their value.
_REFUSES_CR = re.compile(r"/((ba|da|z)?sh|python[\d.]*) (-[^WX ]*)?\r$")
_NOT_FOUND, _NOT_RUNNABLE = 127, 126  # as a shell exits


class Refusal(NamedTuple):
    exit_code: int
    cause: str


def execute(argv: Sequence[str], environment: Mapping[str, str]) -> Refusal:
    """Returns only if the program cannot start."""
    folders = os.get_exec_path(environment)
    program = _find(argv[0], folders)
    # Here the interpreter would start, and leave only an exit code.
    if program and (cause := _argument_fault(program, folders)):
        return Refusal(_NOT_FOUND, cause)
    try:
        os.execvpe(argv[0], list(argv), environment)
    except OSError as error:
        if program is None:
            return Refusal(_NOT_FOUND, f"no such program in PATH{_hint(argv[0])}")
        cause = _fault(program, error.errno, _INTERPRETERS)
        code = _NOT_FOUND if error.errno == errno.ENOENT else _NOT_RUNNABLE
        if cause and code == _NOT_FOUND and program.exists():
            return Refusal(code, f"it {cause}")
        return Refusal(code, f"{error.strerror}: it {cause}" if cause else str(error.strerror))


def _hint(name: str) -> str:
    if os.access(name, os.F_OK):
        return f"; for the file in the working folder, write {quoted('./' + name)}"
    return "; no shell reads the command, so for a shell's syntax use `sh -c`" * bool(
        re.search(r"[ =$]", name)
    )


def _find(name: str, folders: Sequence[str]) -> Path | None:
    if "/" in name:
        return Path(name)
    found = [path for folder in folders if os.path.lexists(path := Path(folder, name))]
    return min(found, key=lambda path: not os.access(path, os.X_OK), default=None)


def _head(path: Path) -> bytes:
    try:
        if not path.is_file():  # opening a pipe would wait
            return b""
        with path.open("rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError:
        return b""


def _shebang(head: bytes) -> tuple[str, str]:
    """The interpreter, and the rest of the line, which the kernel passes as one argument."""
    line = os.fsdecode(head[2:].partition(b"\n")[0].partition(b"\0")[0]) if head.startswith(b"#!") else ""
    interpreter, _, argument = line.replace("\t", " ").strip(" ").partition(" ")
    return interpreter, argument.strip(" ")


def _argument_fault(script: Path, folders: Sequence[str]) -> str | None:
    interpreter, name = _shebang(_head(script))
    if _REFUSES_CR.search(f"{interpreter} {name}"):
        return f"its #! line gives the interpreter the argument {quoted(name)}: {_WINDOWS}"
    if name.startswith("-S "):
        name = next(iter(name.split()[1:]), "")
    is_plain = name and not name.startswith("-") and set(name).isdisjoint("=$'\"\\")
    if interpreter not in ("/usr/bin/env", "/bin/env") or not is_plain:
        return None
    if (found := _find(name, folders)) and os.access(found, os.F_OK):
        return None
    if name.endswith("\r"):
        why = f": {_WINDOWS}"
    elif " " in name:
        why = ": to give it arguments, write `#!/usr/bin/env -S`"
    else:
        why = f", which {_missing(found)}" if found else ", which is not in PATH"
    return f"its #! line names the interpreter {quoted(name)}{why}"


def _missing(path: Path) -> str:
    if os.path.islink(path):  # noqa: PTH114 - pathlib's raises
        return f"is a link to {quoted(os.path.realpath(path))}, which does not exist"
    return "does not exist"


def _fault(path: Path, number: int | None, depth: int) -> str | None:
    """What is wrong with a program, to follow its name, given the error of running it."""
    try:
        path.stat()
    except FileNotFoundError:
        is_relative = not (path.is_absolute() or path.is_symlink())
        where = f" in the working folder {quoted(os.path.realpath('.'))}, which --cwd sets"
        return _missing(path) + where * is_relative
    except PermissionError:
        return "is in a folder that this user may not enter"
    except OSError:
        return None
    if path.is_dir():
        return "is a folder"
    if os.statvfs(path).f_flag & os.ST_NOEXEC:
        return "is on a file system that is mounted noexec"
    if not os.access(path, os.X_OK):
        return "is not executable by this user (see chmod +x)"
    head = _head(path)
    if head.startswith(b"\x7fELF"):
        return _binary_fault(head)
    if interpreter := _shebang(head)[0]:
        names = f"has a #! line that names the interpreter {quoted(interpreter)}"
        if interpreter.endswith("\r"):
            return f"{names}: {_WINDOWS}"
        cause = _fault(Path(interpreter), number, depth - 1) if depth else None
        return cause and f"{names}, which {cause}"
    if number != errno.ENOEXEC:
        return None
    if head.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        return "starts with a byte order mark (BOM), which hides any #! line; save it as UTF-8 without one"
    return "is no Linux binary, and does not start with a #! line that names an interpreter"


def _binary_fault(head: bytes) -> str | None:
    """The layouts are those of elf(5)."""
    order, is_wide = "<" if head[5:6] == b"\x01" else ">", head[4:5] == b"\x02"
    try:
        machine, table, size, count = struct.unpack_from(
            order + ("18xH12xQ14xHH" if is_wide else "18xH8xI10xHH"), head
        )
        built_for, here = _MACHINES.get(machine, f"machine type {machine}"), os.uname().machine
        if built_for != here:
            return f"is built for another architecture, {built_for}, and this node is {here}"
        for index in range(count):
            layout = order + ("I4xQ16xQ" if is_wide else "II8xI")
            kind, offset, length = struct.unpack_from(layout, head, table + index * size)
            loader = os.fsdecode(head[offset : offset + length].partition(b"\0")[0])
            if kind == _PT_INTERP and loader and not os.access(loader, os.F_OK):
                return f"needs the loader (ELF interpreter) {quoted(loader)}, which does not exist"
    except (struct.error, OverflowError):
        return "is a damaged binary"
    return None
