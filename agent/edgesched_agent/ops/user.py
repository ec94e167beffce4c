"""Finds out what a Unix user may do by trying it, so that the kernel weighs ACLs and the folders above."""

import os
import pwd
import subprocess
from pathlib import Path
from typing import NamedTuple


class User(NamedTuple):
    uid: int
    gid: int
    groups: list[int]

    @property
    def name(self) -> str:
        try:
            return pwd.getpwuid(self.uid).pw_name
        except KeyError:
            return str(self.uid)

    def may(self, path: Path, *, write: bool = False) -> bool:
        if os.geteuid() != 0 or self.uid == 0:
            return os.access(path, os.W_OK if write else os.R_OK)
        return self.can_run("test", "-w" if write else "-r", str(path.absolute()))

    def can_run(self, *argv: str) -> bool:
        """Whether the command succeeds as this user. Only root can try it."""
        try:
            done = subprocess.run(
                argv,
                user=self.uid,
                group=self.gid,
                extra_groups=self.groups,
                cwd="/",
                env={"PATH": os.defpath},
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
        except OSError:
            return False
        return done.returncode == 0
