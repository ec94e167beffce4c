"""Notices when a file that a worker's Python code was made from has changed."""

import contextlib
import functools
import os
import site
import stat
import sys
from collections.abc import Iterator
from importlib.util import source_from_cache
from pathlib import Path
from time import monotonic
from typing import Any

_Stamp = tuple[int, int, int, int] | None  # None: there is no such file

_CHECKED_EACH_CALL = 256
_SWEEP_S = 1.0
_SWEEP_SHARE = 0.01  # of the time, at most
_IMPORTER = "importlib._bootstrap_external"
_NOT_FILES = ("/proc/", "/sys/", "/dev/")


class Sources:
    """Every module that is imported from now on, and every file that Python opens to read during `loading`.

    The user's own files are checked at each call. Installed packages have thousands, so they are swept when
    an installer has touched their folder, and otherwise once a second.
    """

    def __init__(self) -> None:
        folders = {*site.getsitepackages(), site.getusersitepackages(), str(Path(os.__file__).parent)}
        self._installed = tuple(f"{folder}/" for folder in folders)
        self._folders = {folder: stamp for folder in folders if (stamp := _stamp(folder))}
        self._stamps: dict[str, _Stamp] = {}
        self._each_call: list[str] = []
        self._data: set[str] = set()  # those that are not modules
        self._is_loading = False
        self._sweep_at = 0.0
        note = self._note

        def hook(event: str, args: tuple[Any, ...]) -> None:  # called for every `id()`, so it must be quick
            if event == "open" or event == "import":
                note(event, args)

        sys.addaudithook(hook)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        known, self._is_loading = set(self._data), True
        try:
            yield
        finally:
            self._is_loading = False
            for path in self._data - known:
                if _stamp(path) != self._stamps[path]:  # the import's own cache, lock or temporary file
                    self._drop(path)

    def changed(self) -> list[str]:
        paths, started = self._each_call, monotonic()
        if is_sweep := started >= self._sweep_at or self._was_installed_to():
            paths = list(self._stamps)
        changed = [path for path in paths if (now := _stamp(path)) != self._stamps.get(path, now)]
        if is_sweep and not changed:
            self._sweep_at = started + max(_SWEEP_S, (monotonic() - started) / _SWEEP_SHARE)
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

    def _note(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "import":
            if args[1]:  # only an extension module comes with its file
                self._add(_absolute(args[1]))
            return
        caller = sys._getframe(1).f_back
        is_import = caller is not None and caller.f_globals.get("__name__") == _IMPORTER
        is_read = args[2] & os.O_ACCMODE == os.O_RDONLY
        if isinstance(args[0], int) or not (is_import or self._is_loading or (self._data and not is_read)):
            return
        path = _absolute(args[0])
        if not is_read:
            if path in self._data:  # the code's own notes, which it knows of
                self._drop(path)
        elif is_import and path.endswith(".pyc"):
            self._add_compiled(path)
        elif is_import and path.endswith(".py"):
            self._add(path)
        elif (is_import or self._is_loading) and path not in self._stamps and _may_be_file(path):
            self._add(path)
            if not path.endswith(".py"):
                self._data.add(path)

    def _add_compiled(self, path: str) -> None:
        try:
            source = source_from_cache(path)
        except ValueError:  # it has no source
            return self._add(path)
        self._add(source)
        # Python trusts this cache if the source has its old size, and was edited within the same second.
        if self.is_own(source) and os.stat(source).st_ctime_ns >= os.stat(path).st_mtime_ns:  # noqa: PTH116
            raise OSError("the source is newer")  # the importer then compiles it
        return None

    def _add(self, path: str) -> None:
        if path not in self._stamps:
            self._stamps[path] = _stamp(path)
            if not path.startswith(self._installed) and len(self._each_call) < _CHECKED_EACH_CALL:
                self._each_call.append(path)

    def _drop(self, path: str) -> None:
        self._stamps.pop(path, None)
        self._data.discard(path)
        if path in self._each_call:
            self._each_call.remove(path)


@functools.cache
def sources() -> Sources:
    """There is one in a process, since an audit hook cannot be removed."""
    return Sources()


def _absolute(path: Any) -> str:
    """Links are left in, so that one which is pointed elsewhere counts as a change."""
    name = os.fsdecode(path)
    with contextlib.suppress(OSError):  # the working directory may be gone
        return os.path.abspath(name)  # noqa: PTH100
    return name


def _stamp(path: str) -> _Stamp:
    try:
        facts = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def _may_be_file(path: str) -> bool:
    try:
        return not path.startswith(_NOT_FILES) and stat.S_ISREG(os.stat(path).st_mode)  # noqa: PTH116
    except (OSError, ValueError):
        return True  # it may appear
