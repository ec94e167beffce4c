"""A command's scratch, checkpoint and temporary folders, which last as long as its attempt.

They lie in commands/NAME/ of the state folder. No other user may enter that, so for `run_as` they lie in the
temporary folder, and commands/NAME is a link by which they are found after a crash.
"""

import logging
import os
import secrets
import shutil
from pathlib import Path

from edgesched._errors import TaskError
from edgesched_agent.drivers.command import STATE_FOLDER, cgroup
from edgesched_agent.process.users import User, temporary_folder

log = logging.getLogger(__name__)


class Folders:
    def __init__(self, state_dir: Path, user: User | None, *, outside: bool = False) -> None:
        """They lie `outside` also for a command of the agent's user, if it may not enter the state folder."""
        self.entry = state_dir.resolve() / STATE_FOLDER / secrets.token_hex(8)
        self._root = temporary_folder() / f"edgesched-{self.entry.name}" if user or outside else self.entry
        self._user = user
        self.scratch, self.checkpoint = self._root / "scratch", self._root / "checkpoint"
        self.temporary = self._root / "tmp"  # only a confined command's

    def make(self) -> None:
        """Raises TaskError."""
        try:
            self.entry.parent.mkdir(mode=0o700, exist_ok=True)
            if self._root != self.entry:
                self.entry.symlink_to(self._root)
            self._root.mkdir(mode=0o700)
            for folder in (self.scratch, self.checkpoint, self.temporary):
                folder.mkdir(mode=0o700)
                if self._user:
                    os.chown(folder, self._user.uid, self._user.gid)
            if self._user:
                self._root.chmod(0o711)
        except OSError as error:
            raise TaskError(
                "overloaded", f"cannot make the command's folder {error.filename}: {error.strerror}"
            ) from None


def remove(entry: Path) -> None:
    """Ends what an attempt left, and deletes it. Follows no link that the command made."""
    group = cgroup.path_for(entry.name)
    cgroup.kill(group)
    root = entry.readlink() if entry.is_symlink() else entry
    try:
        # After a reboot has emptied the temporary folder, the name may be someone else's.
        if os.path.lexists(root) and root.lstat().st_uid == os.geteuid():
            if os.geteuid() != 0:
                _unlock(root)
            shutil.rmtree(root)
        if root != entry:
            entry.unlink()
    except (OSError, RecursionError) as error:
        log.warning("cannot remove %s: %s", root, error)
    cgroup.remove(group)


def _unlock(root: Path) -> None:
    """Some tools make their folders read-only, and only root can empty those as they are."""
    for parent, names, _ in os.walk(root):
        for name in names:
            if not (folder := Path(parent, name)).is_symlink():
                folder.chmod(0o700)
