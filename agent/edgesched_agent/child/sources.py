"""Notices when a file that a worker's Python code was made from has changed.

It wraps Python's loaders and `open`. An audit hook would do, but halves the speed of `copy.deepcopy`.
"""

import builtins
import contextlib
import functools
import io
import os
import site
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

_Stamp = tuple[int, int, int, int] | None  # None: there is no such file

_CHECKED_EACH_CALL = 256
_SWEEP_S = 1.0
_SWEEP_SHARE = 0.01  # of the time, at most
_OPENERS = ((builtins, "open"), (io, "open"), (np, "loadtxt"), (np, "genfromtxt"))  # numpy has its own `open`
_NOT_FILES = ("/proc/", "/sys/", "/dev/")


class _Opener:
    """Not a function, which would become a method where a class keeps it, as the built-in `open` does not."""

    def __init__(self, original: Callable[..., Any], note: Callable[[object, bool], None]) -> None:
        functools.update_wrapper(self, original)
        self.original, self._note = original, note

    def __call__(self, *args: Any, **options: Any) -> Any:
        mode = args[1] if len(args) > 1 else options.get("mode")
        is_write = isinstance(mode, str) and not set(mode).isdisjoint("wax+")
        self._note(args[0] if args else options.get("file", options.get("fname")), is_write)
        return self.original(*args, **options)


class Sources:
    """Every module that is imported from now on, and every file that Python opens to read during `loading`.

    The user's own files are checked at each call. Installed packages have thousands, so they are swept when
    an installer has touched their folder, and otherwise once a second.
    """

    def __init__(self) -> None:
        folders = {*site.getsitepackages(), site.getusersitepackages(), str(Path(os.__file__).parent)}
        self._installed = tuple(f"{folder}/" for folder in folders)
        self._folders = {folder: _stamp(folder) for folder in folders}
        self._stamps: dict[str, _Stamp] = {}
        self._each_call: set[str] = set()
        self._data: set[str] = set()  # those that are not modules
        self._written: set[str] = set()
        self._is_loading = False
        self._sweep_at = 0.0
        get_data, create_module = SourceFileLoader.get_data, ExtensionFileLoader.create_module

        def noting_source(loader: SourceFileLoader, path: str) -> bytes:
            self._note_source(_absolute(loader.path), _absolute(path))
            return get_data(loader, path)

        def noting_extension(loader: ExtensionFileLoader, spec: Any) -> Any:
            self._add(_absolute(loader.path))
            return create_module(loader, spec)

        SourceFileLoader.get_data = noting_source  # type: ignore[assignment]
        ExtensionFileLoader.create_module = noting_extension  # type: ignore[assignment]

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        known, self._is_loading = set(self._data), True
        openers = [
            (module, name, _Opener(getattr(module, name), self._note_data)) for module, name in _OPENERS
        ]
        for module, name, opener in openers:
            setattr(module, name, opener)
        try:
            yield
        finally:
            self._is_loading = False
            for module, name, opener in openers:
                if getattr(module, name) is opener:
                    setattr(module, name, opener.original)
            for path in self._data - known:
                is_deleted = self._stamps[path] is not None and _stamp(path) is None
                if path in self._written or is_deleted:  # the import's own cache, log or temporary file
                    self._drop(path)

    def changed(self) -> list[str]:
        started = monotonic()
        is_sweep = started >= self._sweep_at or self._was_installed_to()
        paths = list(self._stamps if is_sweep else self._each_call)
        changed = [path for path in paths if (now := _stamp(path)) != self._stamps.get(path, now)]
        if is_sweep:  # asked again, it must find the same
            self._sweep_at = 0 if changed else started + max(_SWEEP_S, (monotonic() - started) / _SWEEP_SHARE)
        return changed

    def is_own(self, path: str) -> bool:
        """Whether it is a tracked file that no installed package holds, and that is not native code."""
        return path in self._stamps and not path.startswith(self._installed) and not path.endswith(".so")

    def forget_own(self) -> None:
        """Drops the user's own modules, so that the next import reads them again."""
        for name, module in list(sys.modules.items()):
            path = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(path, str) and self.is_own(_absolute(path)) and _absolute(path) not in self._data:
                del sys.modules[name]
                parent, _, child = name.rpartition(".")
                getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)
        for path in list(filter(self.is_own, self._stamps)):
            self._drop(path)

    def _was_installed_to(self) -> bool:
        before, self._folders = self._folders, {folder: _stamp(folder) for folder in self._folders}
        return self._folders != before

    def _note_source(self, source: str, read: str) -> None:
        self._add(source)
        if not read.endswith(".pyc"):
            self._note_data(read)
        # Python trusts this cache if the source has its old size, and was edited within the same second.
        elif self.is_own(source) and Path(source).stat().st_ctime_ns >= Path(read).stat().st_mtime_ns:
            raise OSError("the source is newer")  # the importer then compiles it

    def _note_data(self, file: object, is_write: bool = False) -> None:
        if self._is_loading and isinstance(file, str | bytes | os.PathLike):
            path = _absolute(file)
            if is_write:
                self._written.add(path)
            elif path not in self._stamps and _may_be_file(path):
                self._add(path)
                self._data.add(path)

    def _add(self, path: str) -> None:
        self._data.discard(path)
        if path not in self._stamps:
            self._stamps[path] = _stamp(path)
            if not path.startswith(self._installed) and len(self._each_call) < _CHECKED_EACH_CALL:
                self._each_call.add(path)

    def _drop(self, path: str) -> None:
        self._stamps.pop(path, None)
        self._data.discard(path)
        self._each_call.discard(path)


def _absolute(path: Any) -> str:
    """Links are left in, so that one which is pointed elsewhere counts as a change."""
    name = os.fsdecode(path)
    with contextlib.suppress(OSError):  # the working directory may be gone
        return os.path.abspath(name)  # noqa: PTH100
    return name


def _stamp(path: str) -> _Stamp:
    try:
        info = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns


def _may_be_file(path: str) -> bool:
    """One that is missing may appear."""
    return not path.startswith(_NOT_FILES) and (os.path.isfile(path) or not os.path.exists(path))  # noqa: PTH110, PTH113
