"""What belongs to a whole process, saved after a function's import and put back after each call."""

import _signal  # type: ignore[import-not-found]  # `signal.getsignal` takes ten times as long
import builtins
import ctypes
import decimal
import functools
import gc
import locale
import os
import random
import resource
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import numpy.random  # now, before the worker may become another user

_Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # how to read it, and how to write it

_ENVIRON = os.environ
_SIGNALS = sorted(map(int, signal.valid_signals()))
_RLIMITS = sorted({number for name, number in vars(resource).items() if name.startswith("RLIMIT_")})
_LIBC = ctypes.PyDLL(None)  # with libm, which Python is linked to
_FENV_BYTES = 64  # more than any processor's fenv_t


def _working_directory() -> str | None:
    try:
        return os.getcwd()  # noqa: PTH109
    except FileNotFoundError:
        return None


def _umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask


def _set_environment(saved: dict[bytes, bytes]) -> None:
    for name in os.environb.keys() - saved.keys():
        del os.environb[name]
    os.environb.update(saved)
    time.tzset()


def _set_path(saved: list[str]) -> None:
    sys.path[:] = saved


def _set_filters(saved: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters += saved  # type: ignore[operator]


def _set_handlers(saved: list[Any]) -> None:
    for number, handler in zip(_SIGNALS, saved, strict=True):
        if _signal.getsignal(number) != handler:
            _signal.signal(number, handler)


def _set_rlimits(saved: list[tuple[int, int]]) -> None:
    for number, limits in zip(_RLIMITS, saved, strict=True):
        resource.setrlimit(number, limits)


_SETTINGS: tuple[_Setting, ...] = (
    (sys.getrecursionlimit, sys.setrecursionlimit),
    (lambda: list(map(resource.getrlimit, _RLIMITS)), _set_rlimits),
    (_working_directory, os.chdir),
    (_ENVIRON._data.copy, _set_environment),  # type: ignore[attr-defined]  # `os.environ.copy` is slow
    (_umask, os.umask),
    (lambda: sys.path.copy(), _set_path),
    (lambda: list(warnings.filters), _set_filters),
    (partial(locale.setlocale, locale.LC_ALL), partial(locale.setlocale, locale.LC_ALL)),
    (lambda: signal.getitimer(signal.ITIMER_REAL)[0] > 0, lambda was_set: was_set or signal.alarm(0)),
    (lambda: list(map(_signal.getsignal, _SIGNALS)), _set_handlers),
    (
        partial(signal.pthread_sigmask, signal.SIG_BLOCK, ()),
        partial(signal.pthread_sigmask, signal.SIG_SETMASK),
    ),
    (partial(os.sched_getaffinity, 0), partial(os.sched_setaffinity, 0)),
    (socket.getdefaulttimeout, socket.setdefaulttimeout),
    (sys.get_int_max_str_digits, sys.set_int_max_str_digits),
    (gc.isenabled, lambda was_on: gc.enable() if was_on else gc.disable()),
    (np.geterr, lambda saved: np.seterr(**saved)),
    (np.get_printoptions, lambda saved: np.set_printoptions(**saved)),
)


class _Generator:
    """A library's shared source of random numbers. Whether it was seeded cannot be told from its state."""

    def __init__(self, module: ModuleType, getter: str, setter: str) -> None:
        self.get, self._set, self._seed = (getattr(module, name) for name in (getter, setter, "seed"))
        self.is_seeded = False
        for name in ("seed", setter):
            self._watch(module, name)

    def restore(self, seeded: Any) -> None:
        """To the state in which an import seeded it, or else to an unpredictable one."""
        if seeded is not None:
            self._set(seeded)
        elif self.is_seeded:
            self._seed()
        self.is_seeded = seeded is not None

    def _watch(self, module: ModuleType, name: str) -> None:
        @functools.wraps(original := getattr(module, name))
        def watched(*args: Any, **options: Any) -> Any:
            self.is_seeded = any(given is not None for given in (*args, *options.values()))
            return original(*args, **options)

        watched.__module__, watched.__qualname__ = module.__name__, name  # by which it is pickled
        setattr(module, name, watched)


@functools.cache
def _generators() -> tuple[_Generator, ...]:
    return _Generator(random, "getstate", "setstate"), _Generator(numpy.random, "get_state", "set_state")


class _Names:
    """What a module's public names were bound to."""

    def __init__(self, module: ModuleType) -> None:
        self._live = vars(module)
        self._saved = self._live.copy()

    def restore(self) -> None:
        try:
            if self._live == self._saved:  # quick, where the values are the same objects
                return
        except Exception:  # noqa: BLE001
            pass  # something new is bound that cannot be compared, such as an array
        self._live.update({name: value for name, value in self._saved.items() if not name.startswith("_")})
        self._saved = self._live.copy()


def _is_shared(module: object) -> bool:
    """Other modules' globals are their own, and may hold what a call has loaded."""
    if not isinstance(module, ModuleType):
        return False
    name = str(object.__getattribute__(module, "__dict__").get("__name__"))  # a lazy module stays unloaded
    is_standard = name.partition(".")[0] in sys.stdlib_module_names
    return (is_standard or name.partition(".")[0] == "numpy") and "._" not in f".{name}"


class ProcessState:
    def __init__(self, in_reach: Iterable[object] = ()) -> None:
        """`in_reach` are the globals of the user's modules."""
        self._seeded = [(one, one.get() if one.is_seeded else None) for one in _generators()]
        self._settings = [(read, write, read()) for read, write in _SETTINGS]
        self._decimal = decimal.getcontext().copy()
        self._floating_point = ctypes.create_string_buffer(_FENV_BYTES)  # rounding, and flushing to zero
        _LIBC.fegetenv(self._floating_point)
        self._names = {module: _Names(module) for module in list(sys.modules.values()) if _is_shared(module)}
        near = {builtins, sys, os, *(one for one in in_reach if type(one) is ModuleType)}
        self._near = [names for module, names in self._names.items() if module in near]

    def restore(self) -> bool:
        """False if something cannot be undone, such as a hard limit that was lowered."""
        for names in self._near:
            names.restore()
        _LIBC.fesetenv(self._floating_point)
        decimal.setcontext(self._decimal.copy())
        for generator, seeded in self._seeded:
            generator.restore(seeded)
        try:
            for read, write, saved in self._settings:
                if read() != saved:
                    write(saved)
        except (OSError, ValueError, TypeError, locale.Error):
            return False
        return True

    def restore_all_names(self) -> None:
        """Also in the modules that the user's do not name."""
        for names in self._names.values():
            names.restore()
