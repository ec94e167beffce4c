"""Imports and calls the functions that an operator registered.

A call finds the files as they are now, and the process as the import left it. Only modules' globals persist.
"""

import contextlib
import contextvars
import importlib
import pkgutil
import site
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CoroutineType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from edgesched._errors import TaskError
from edgesched_agent.child.process_state import ProcessState
from edgesched_agent.child.sources import Sources

if TYPE_CHECKING:
    from asyncio import Runner

_FRAMES = 6
_SUMMARY_CHARACTERS = 2000


class UserCode:
    """There is one in a process."""

    def __init__(self) -> None:
        self._runner: Runner | None = None
        with contextlib.suppress(OSError):  # the agent's working directory, unless that has been deleted
            _add_to_path(str(Path.cwd()))
        self._sources = Sources()
        self._state, self._state_before = ProcessState(), ProcessState()
        self._is_restored = True
        self._import_lock = threading.Lock()
        exec_module = SourceFileLoader.exec_module

        def executing(loader: SourceFileLoader, module: ModuleType) -> None:
            with self._importing():
                exec_module(loader, module)

        SourceFileLoader.exec_module = executing  # type: ignore[assignment]

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        """Around any import, at the top of a module or in a call. The outermost covers the others."""
        with contextlib.ExitStack() as stack:
            if self._import_lock.acquire(blocking=False):
                stack.callback(self._import_lock.release)
                stack.enter_context(self._state.importing())
                stack.enter_context(self._sources.loading())
            yield

    def is_current(self) -> bool:
        """Whether a call would go as it would in a new process."""
        return self._is_restored and not self._sources.changed()

    def unload(self) -> bool:
        """So that `load` imports the user's own modules again. False if that is not enough to be current."""
        if not all(map(self._sources.is_own, self._sources.changed())):
            return False
        self._sources.forget_own()
        self._state = self._state_before
        self.unpatch()
        self.restore()
        self._state = ProcessState()
        return self._is_restored

    def restore(self) -> None:
        """Undoes what a call has done to the process."""
        self._is_restored = self._state.restore()

    def unpatch(self) -> None:
        """Undoes a patch to any module of the standard library. Too slow to do after every call."""
        self._state.restore_all_names()

    def load(self, target: str) -> Callable[..., Any]:
        """`target` is "module:callable"."""
        importlib.invalidate_caches()  # the file may have appeared since an import that failed
        self.unpatch()
        try:
            with self._importing():
                function: object = pkgutil.resolve_name(target)
        except BaseException as error:
            raise TaskError("build_failed", f"cannot import {target}: {_describe(error)}") from error
        modules = {target.partition(":")[0], str(getattr(function, "__module__", None))}
        scopes = [getattr(sys.modules.get(name), "__dict__", {}) for name in modules]
        self._state.watch(
            [value for scope in scopes for value in scope.values()],
            function.__code__.co_names if isinstance(function, FunctionType) else (),
        )
        if not callable(function):
            raise TaskError(
                "build_failed", f"{target} is not callable: its type is {type(function).__name__}"
            )
        return function

    def call(self, name: str, function: Callable[..., Any], *values: Any) -> Any:
        """Follow it with `restore`."""
        context = contextvars.copy_context()
        try:
            returned = context.run(function, *values)
            return self._await(returned, context) if isinstance(returned, CoroutineType) else returned
        except BaseException as error:
            raise TaskError("raised", f"{name} raised {_describe(error)}") from error

    def _await(self, coroutine: Any, context: contextvars.Context) -> Any:
        # One loop for the worker's life, so that a function may keep connections between calls.
        if self._runner is None:
            import asyncio

            self._runner = asyncio.Runner()
        return self._runner.run(coroutine, context=context)


def _add_to_path(folder: str) -> None:
    """After the standard library, which the worker may still import from, and before installed packages."""
    installed = {*site.getsitepackages(), site.getusersitepackages()}
    sys.path.insert(
        next((i for i, entry in enumerate(sys.path) if entry in installed), len(sys.path)), folder
    )


def _describe(error: BaseException) -> str:
    """The exception's type and message, then its last frames, without the worker's own."""
    summary = "".join(traceback.format_exception_only(error)).strip()[:_SUMMARY_CHARACTERS]
    ours = (__name__, Sources.__module__, "importlib", "pkgutil", "asyncio")
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not any(f"{frame.f_globals.get('__name__')}.".startswith(f"{name}.") for name in ours)
    ]
    return "\n".join([summary, "".join(traceback.StackSummary.extract(frames[-_FRAMES:]).format())]).rstrip()
