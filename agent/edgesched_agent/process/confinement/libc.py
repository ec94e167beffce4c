"""Calls of the C library that Python has no function for. Each raises OSError."""

import ctypes
import os

_LIBC = ctypes.CDLL(None, use_errno=True)


def call(name: str, *args: int | str | bytes | None) -> int:
    words = (os.fsencode(arg) if isinstance(arg, str) else arg for arg in args)
    result: int = _LIBC[name](*(ctypes.c_long(word) if isinstance(word, int) else word for word in words))
    if result < 0:
        texts = [arg for arg in args if isinstance(arg, str)]
        raise OSError(number := ctypes.get_errno(), os.strerror(number), " ".join([name, *texts[:2]]))
    return result


def syscall(number: int, *args: int | str | bytes | None) -> int:
    """Those from 424 on have the same numbers on every architecture."""
    return call("syscall", number, *args)
