"""Whose the working folders of this node are: as the policy gives them, or else the first to work there."""

import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from edgesched._errors import TaskError
from edgesched._protocol.records import DEFAULT_ACCOUNT
from edgesched._spec.policy import Policy
from edgesched._state_dir import FORMAT, StateError, read_state, write_state
from edgesched._text import quoted
from edgesched_agent.process.confinement import is_within, overlaps


class _File(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Real paths, to accounts."""

    format: int = FORMAT
    services: dict[str, str] = {}
    operator: dict[str, str] = {}


class Owner(NamedTuple):
    folder: str
    account: str
    is_operator: bool  # so no service may write there

    def excludes(self, account: str) -> bool:
        """The operator's folders in the default account may hold data for all."""
        is_common = self.is_operator and self.account == DEFAULT_ACCOUNT
        return not (is_common or overlaps(self.account, [account]))


class Owners:
    """The file is read at each use, so it may be edited or deleted. The methods raise TaskError."""

    def __init__(self, path: Path, policy: Callable[[], Policy]) -> None:
        self._path = path
        self._policy = policy
        self._lock = threading.Lock()

    def hidden_from(self, account: str) -> list[str]:
        return [owner.folder for owner in self._all() if owner.excludes(account)]

    def _around(self, folder: str) -> list[Owner]:
        return [owner for owner in self._all() if overlaps(folder, [owner.folder])]

    def check(self, folder: str, account: str) -> list[Owner]:
        """The owners of the folders that it is in or holds. Refuses it if one is another account."""
        for owner in (found := self._around(folder)):
            if owner.excludes(account):
                raise TaskError(
                    "forbidden",
                    f"a service's command may not work in {quoted(folder)}, since another account works in "
                    f"{quoted(owner.folder)}; give another --cwd",
                )
        return found

    def take(self, folder: str, account: str, *, is_operator: bool) -> None:
        """Unless it is in a folder that has an owner."""
        with self._lock:
            found = self._around(folder) if is_operator else self.check(folder, account)
            if is_within(folder, (owner.folder for owner in found)):
                return
            if any(owner.excludes(account) for owner in found):  # their folders must stay in their view
                account = DEFAULT_ACCOUNT
            file = _File()
            for owner in (*self._stored(), Owner(folder, account, is_operator)):
                (file.operator if owner.is_operator else file.services)[owner.folder] = owner.account
            try:
                write_state(self._path, file)
            except OSError as error:
                raise TaskError("overloaded", f"cannot write {self._path}: {error.strerror}") from None
            except UnicodeError:
                raise TaskError("forbidden", "the --cwd leads to a folder whose name is not UTF-8") from None

    def _all(self) -> Iterator[Owner]:
        """The policy's links are not followed, since a service may have made them."""
        accounts = self._policy().accounts
        given = [Owner(folder, name, False) for name in accounts for folder in accounts[name].folders]
        yield from given
        for owner in self._stored():
            if not any(owner.excludes(one.account) and overlaps(owner.folder, [one.folder]) for one in given):
                yield owner

    def _stored(self) -> list[Owner]:
        try:
            file = read_state(self._path, _File) or _File()
        except StateError as error:
            raise TaskError("forbidden", f"cannot tell which folders are other accounts': {error}") from None
        owners = [Owner(folder, account, False) for folder, account in file.services.items()]
        owners += [Owner(folder, account, True) for folder, account in file.operator.items()]
        return [owner for owner in owners if os.path.lexists(owner.folder)]
