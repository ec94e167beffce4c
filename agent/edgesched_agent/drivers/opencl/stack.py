"""The stacks of a CPU driver's threads, which hold the private variables of a whole work group at once."""

import contextlib
import ctypes
import os
import resource
import signal
from collections.abc import Iterator
from pathlib import Path

from edgesched._spec import limits

_MAX_BYTES = 1024 * limits.MIB
_COUNTED_BYTES = 32 * limits.MIB  # where untouched memory counts against a limit
# A kernel takes its whole frame in one step, which would pass over a small guard into other memory.
_GUARD_BYTES = 16 * _MAX_BYTES
_Attributes = ctypes.c_long * 16  # room for a pthread_attr_t

_libc = ctypes.CDLL(None)


@contextlib.contextmanager
def large_stacks() -> Iterator[None]:
    """For the threads that start meanwhile. Only the pages that a kernel touches take memory."""
    before, during = _Attributes(), _Attributes()
    for attributes in (before, during):
        _libc.pthread_getattr_default_np(attributes)
    stack_bytes, guard_bytes = _sizes()
    usual_bytes = ctypes.c_size_t()
    _libc.pthread_attr_getstacksize(before, ctypes.byref(usual_bytes))
    _libc.pthread_attr_setstacksize(during, ctypes.c_size_t(max(stack_bytes, usual_bytes.value)))
    _libc.pthread_attr_setguardsize(during, ctypes.c_size_t(guard_bytes))
    _libc.pthread_setattr_default_np(during)
    try:
        yield
    finally:
        _libc.pthread_setattr_default_np(before)


def _sizes() -> tuple[int, int]:
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:  # which counts the guard too
        return _COUNTED_BYTES, _COUNTED_BYTES
    overcommit = Path("/proc/sys/vm/overcommit_memory")
    is_strict = overcommit.exists() and int(overcommit.read_text()) == 2
    if is_strict or resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY:
        return _COUNTED_BYTES, _GUARD_BYTES
    share_bytes = os.sysconf("SC_PHYS_PAGES") // (2 * (os.cpu_count() or 1)) * os.sysconf("SC_PAGE_SIZE")
    return min(_MAX_BYTES, share_bytes), _GUARD_BYTES


def exit_on_stray_access() -> None:
    """Makes a bad access end the worker with SIGSEGV's number as its exit code.

    A handler needs room on the stack. So from now on only an overflow kills the worker by the signal itself.
    """
    _libc.signal(signal.SIGSEGV, _libc._exit)
