"""What belongs to a whole process, saved after a function's import and put back after each call."""

import _signal  # type: ignore[import-not-found]  # `signal.getsignal` takes ten times as long
import builtins
import contextlib
import csv
import ctypes
import decimal
import functools
import gc
import locale
import os
import pickle
import random
import resource
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import numpy.random  # now, before the worker may become another user

_Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # how to read it, and how to write it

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


def _list_in_sys(name: str) -> _Setting:
    return lambda: list(getattr(sys, name)), lambda saved: getattr(sys, name).__setitem__(slice(None), saved)


def _set_filters(saved: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters += saved  # type: ignore[operator]


def _set_handlers(saved: tuple[Any, ...]) -> None:
    for number, handler in zip(_SIGNALS, saved, strict=True):
        if _signal.getsignal(number) != handler:
            _signal.signal(number, handler)


def _set_rlimits(saved: tuple[tuple[int, int], ...]) -> None:
    for number, limits in zip(_RLIMITS, saved, strict=True):
        resource.setrlimit(number, limits)


_SETTINGS: tuple[_Setting, ...] = (
    (sys.getrecursionlimit, sys.setrecursionlimit),
    (lambda: tuple(map(resource.getrlimit, _RLIMITS)), _set_rlimits),
    (_working_directory, os.chdir),
    (os.environ._data.copy, _set_environment),  # type: ignore[attr-defined]  # `os.environ.copy` is slow
    (_umask, os.umask),
    _list_in_sys("path"),
    _list_in_sys("argv"),
    (lambda: list(warnings.filters), _set_filters),
    (partial(locale.setlocale, locale.LC_ALL), partial(locale.setlocale, locale.LC_ALL)),
    (lambda: signal.getitimer(signal.ITIMER_REAL)[0] > 0, lambda was_set: was_set or signal.alarm(0)),
    (lambda: tuple(map(_signal.getsignal, _SIGNALS)), _set_handlers),
    (
        partial(signal.pthread_sigmask, signal.SIG_BLOCK, ()),
        partial(signal.pthread_sigmask, signal.SIG_SETMASK),
    ),
    (partial(os.sched_getaffinity, 0), partial(os.sched_setaffinity, 0)),
    (socket.getdefaulttimeout, socket.setdefaulttimeout),
    (sys.get_int_max_str_digits, sys.set_int_max_str_digits),
    (gc.isenabled, lambda was_on: gc.enable() if was_on else gc.disable()),
    (csv.field_size_limit, csv.field_size_limit),
    (np.random.get_bit_generator, np.random.set_bit_generator),  # type: ignore[attr-defined]
    (np.geterr, lambda saved: np.seterr(**saved)),
    (np.get_printoptions, lambda saved: np.set_printoptions(**saved)),
)


class _Generator:
    """A library's shared source of random numbers. It runs on from call to call, as a module's global does.

    A seed that a call sets ends with the call. Only watching can tell a seed from a draw.
    """

    is_importing = False  # a seed then lasts

    def __init__(self, module: ModuleType, getter: str, setter: str) -> None:
        self._get, self._set = getattr(module, getter), getattr(module, setter)
        self._interrupted: Any = None  # the state that a call's seed replaced
        for name in ("seed", setter):
            self._watch(module, name)

    def restore(self) -> None:
        if self._interrupted is not None:
            self._set(self._interrupted)
            self._interrupted = None

    def _watch(self, module: ModuleType, name: str) -> None:
        @functools.wraps(original := getattr(module, name))
        def watched(*args: Any, **options: Any) -> None:
            before = self._interrupted or self._get()
            original(*args, **options)
            # A call that puts the state back itself may draw on, and those numbers must not come again.
            is_kept = self.is_importing or pickle.dumps(before) == pickle.dumps(self._get())
            self._interrupted = None if is_kept else before

        watched.__module__, watched.__qualname__ = module.__name__, name  # by which it is pickled
        setattr(module, name, watched)


@functools.cache
def _generators() -> tuple[_Generator, ...]:
    return _Generator(random, "getstate", "setstate"), _Generator(numpy.random, "get_state", "set_state")


class _Names:
    """What a module's public names were bound to."""

    def __init__(self, module: ModuleType) -> None:
        self._live = vars(module)
        self.saved = self._live.copy()
        self._last: list[Any] = []  # four times as quick to compare as the dict

    def restore(self) -> None:
        try:
            if list(self._live.values()) == self._last:
                return
        except Exception:  # noqa: BLE001
            pass  # something new is bound that cannot be compared, such as an array
        self._live.update({name: value for name, value in self.saved.items() if not name.startswith("_")})
        if self._live is vars(builtins):  # other modules add names of their own, as they are first used
            for name in self._live.keys() - self.saved.keys():
                del self._live[name]
        self._last = list(self._live.values())


def _shared_modules() -> Iterator[tuple[str, ModuleType]]:
    """Other modules' globals are their own, and may hold what a call has loaded."""
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        is_shared = package in sys.stdlib_module_names or package == "numpy"
        if is_shared and type(module) is ModuleType and "._" not in f".{name}":
            yield name, module


def _with_change(saved: Any, before: Any, after: Any) -> Any:
    """`saved`, changed as `before` was to give `after`."""
    if isinstance(after, dict):
        changed = {
            key: value for key, value in after.items() if key not in before or before[key] is not value
        }
        return {key: value for key, value in saved.items() if key in after or key not in before} | changed
    if isinstance(after, list):
        kept = [item for item in after if item in saved or item not in before]
        return kept + [item for item in saved if item not in before and item not in after]
    return after


class ProcessState:
    """The process as it is now, to go back to."""

    def __init__(self) -> None:
        self._generators = _generators()
        self._settings = [read() for read, _ in _SETTINGS]
        self._decimal = decimal.getcontext().copy()
        self._floating_point = ctypes.create_string_buffer(_FENV_BYTES)  # rounding, and flushing to zero
        _LIBC.fegetenv(self._floating_point)
        self._modes = _LIBC.fegetround(), bool(sys.float_info.min / 2)  # the same, without the status flags
        self._names = {module: _Names(module) for _, module in _shared_modules()}
        self._near = {builtins, sys, os}

    def watch(self, values: Iterable[object], names: Collection[str]) -> None:
        """Has `restore` cover the modules that are among these values, or have one of these names."""
        self._near.update(one for one in values if type(one) is ModuleType and one in self._names)
        self._near.update(
            one for name, one in _shared_modules() if name.rpartition(".")[2] in names and one in self._names
        )

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """A module is imported once, so what that does to the process lasts, even in a call."""
        before = ProcessState()
        _Generator.is_importing = True
        try:
            yield
        finally:
            _Generator.is_importing = False
            self._take_change(before, ProcessState())  # if it failed too: the modules that it imported stay

    def _take_change(self, before: "ProcessState", after: "ProcessState") -> None:
        self._settings = [
            saved if old == new else _with_change(saved, old, new)
            for saved, old, new in zip(self._settings, before._settings, after._settings, strict=True)
        ]
        if repr(before._decimal) != repr(after._decimal):
            self._decimal = after._decimal
        if before._modes != after._modes:
            self._floating_point = after._floating_point
        for module, new in after._names.items():
            if (names := self._names.setdefault(module, new)) is not new and module in before._names:
                names.saved = _with_change(names.saved, before._names[module].saved, new.saved)

    def restore(self) -> bool:
        """False if something cannot be undone, such as a hard limit that was lowered."""
        for module in self._near:
            self._names[module].restore()
        _LIBC.fesetenv(self._floating_point)
        decimal.setcontext(self._decimal.copy())
        try:
            for (read, write), saved in zip(_SETTINGS, self._settings, strict=True):
                if read() != saved:
                    write(saved)
            for generator in self._generators:
                generator.restore()
        except (OSError, ValueError, TypeError, locale.Error):
            return False
        return not any(getattr(stream, "closed", False) for stream in (sys.stdout, sys.stderr))

    def restore_all_names(self) -> None:
        """Also in the modules that the user's do not name."""
        for names in list(self._names.values()):
            names.restore()
