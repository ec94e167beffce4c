"""Confines the code that a service sends, with no set-up and no root.

The agent's `node.Confiner` makes a `Confinement`, and any child that is given it calls `child.enter`. That
lists the paths which the child may use (`grants`), and has the kernel hold it to them by both its means:
`namespaces` and `landlock`. Either is enough, though an older Landlock may need `seccomp` beside it.
"""

from collections.abc import Iterable
from typing import NamedTuple

GUARDS_FILES = 3  # the first version of Landlock that will do: before Linux 6.2, any file could be truncated


class Means(NamedTuple):
    """What the kernel offers this user."""

    has_namespaces: bool
    landlock: int  # the version of its interface, or 0
    lack: str = ""  # why these are not enough, if they are not
    needs_seccomp: bool = False  # to close a socket that would start programs

    @property
    def names(self) -> tuple[str, ...]:
        names = ("namespaces",) * self.has_namespaces + ("landlock",) * (self.landlock >= GUARDS_FILES)
        return names + ("seccomp",) * self.needs_seccomp


class Confinement(NamedTuple):
    """Plain values, so that it travels as JSON or msgpack. The paths are absolute."""

    secrets: tuple[str, ...]  # never to be read
    private: tuple[str, ...]  # folders that are not to be read, but for what is named below
    programs: tuple[str, ...]  # to be read even in a private folder
    has_namespaces: (
        bool | None
    )  # as the agent found, so that no child settles for less. None: the child tries
    home: str
    temporary: str | None = None
    readable: tuple[str, ...] = ()  # folders of its own, with no link in their paths
    writable: tuple[str, ...] = ()  # likewise


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def overlaps(path: str, others: Iterable[str]) -> bool:
    """Whether it is in one of them or holds one. Accounts are paths too."""
    return any(is_within(path, [other]) or is_within(other, [path]) for other in others)
