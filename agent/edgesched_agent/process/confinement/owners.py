"""Whose the working folders of this node are. Each belongs to the first to run a command in it."""

import os
import threading
from pathlib import Path

from msgspec import Struct

from edgesched._errors import TaskError
from edgesched._state_dir import FORMAT, StateError, read_state, write_state
from edgesched._text import quoted
from edgesched_agent.process.confinement import is_within

OPERATORS = ""  # as an owner. The operator's usual account is also that of services which name none


class _File(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    folders: dict[str, str]  # real paths, to accounts


class Owners:
    """The file is read at each use, so the operator may edit it. The methods raise TaskError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()

    def hidden_from(self, account: str) -> list[str]:
        """The operator's are not: they may hold data for all."""
        owned = self._read().items()
        return [path for path, owner in owned if owner != OPERATORS and not _shares(owner, account)]

    def check(self, folder: str, account: str) -> dict[str, str]:
        """Refuses a folder that is in another's or holds one. Returns all the owners."""
        for path, owner in (owned := self._read()).items():
            if not _shares(owner, account) and (is_within(folder, [path]) or is_within(path, [folder])):
                whose = "the operator" if owner == OPERATORS else "another account"
                raise TaskError(
                    "forbidden",
                    f"a service's command may not work in {quoted(folder)}, since {whose} works in "
                    f"{quoted(path)}; give another --cwd, or have the operator change {self._path}",
                )
        return owned

    def take(self, folder: str, account: str) -> None:
        with self._lock:
            if is_within(folder, owned := self.check(folder, account)):
                return
            kept = {path: owner for path, owner in owned.items() if os.path.lexists(path)}
            try:
                write_state(self._path, _File(folders=kept | {folder: account}))
            except OSError as error:
                raise TaskError("overloaded", f"cannot write {self._path}: {error.strerror}") from None
            except UnicodeError:
                raise TaskError("forbidden", "the --cwd leads to a folder whose name is not UTF-8") from None

    def _read(self) -> dict[str, str]:
        try:
            stored = read_state(self._path, _File)
        except StateError as error:
            raise TaskError("forbidden", f"cannot tell which folders are other accounts': {error}") from None
        return stored.folders if stored else {}


def _shares(one: str, other: str) -> bool:
    """An account shares with those above and below it."""
    return is_within(one, [other]) or is_within(other, [one])
