"""The system that is installed on: this one, or a folder that stands for one. Each change is announced."""

import os
import shutil
import subprocess
from pathlib import Path

from edgesched._state_dir import sync_path
from edgesched_agent.config.escaping import say
from edgesched_agent.config.exits import Failed
from edgesched_agent.ops.install import layout
from edgesched_agent.ops.user import User
from edgesched_agent.process.children import inherited_environment

_MOST_LINKS = 8


class System:
    def __init__(self, root: str | None, *, dry_run: bool) -> None:
        self.root = Path(root or "/").resolve()
        self.dry_run = dry_run
        self.is_live = self.root == Path("/") and not dry_run
        if self.is_live and os.geteuid() != 0:
            raise Failed("this changes the system, so run it with sudo; --dry-run shows what it would do")

    @property
    def runs_systemd(self) -> bool:
        return self.root == Path("/") and Path("/run/systemd/system").is_dir()

    def path(self, path: Path) -> Path:
        return self.root / path.relative_to("/")

    def follow(self, path: Path) -> Path:
        """Where it leads, if it is a link. An image's links lead within the image."""
        if self.root == Path("/"):
            return Path(os.path.realpath(path))
        for _ in range(_MOST_LINKS):
            if self.path(path).is_symlink():
                path = Path(os.path.normpath(path.parent / self.path(path).readlink()))
        return path

    def read(self, path: Path) -> str | None:
        try:
            return self.path(path).read_text(errors="replace")
        except FileNotFoundError:
            return None

    def rows_of(self, database: str) -> dict[str, list[str]]:
        """The rows of /etc/passwd or /etc/group, by name."""
        rows = (line.split(":") for line in (self.read(Path("/etc", database)) or "").splitlines())
        return {row[0]: row for row in rows if len(row) >= 4}

    def service_user(self) -> User | None:
        if row := self.rows_of("passwd").get(layout.USER):
            return User(int(row[2]), int(row[3]), os.getgrouplist(layout.USER, int(row[3])))
        return None

    def announce(self, action: str) -> bool:
        """Returns whether to go through with it."""
        say(f"would {action}" if self.dry_run else action)
        return not self.dry_run

    def write(self, path: Path, text: str, *, secret: bool = False) -> None:
        """Whole or not at all. Only root and the service's group can read a secret."""
        target, mode = self.path(path), 0o640 if secret else 0o644
        if self.read(path) != text:
            if self.announce(f"write {target}"):
                target.parent.mkdir(parents=True, exist_ok=True)
                draft = target.with_name(f".{target.name}.new")
                draft.touch(0o600)
                draft.write_text(text)
                sync_path(draft)
                draft.replace(target)
            elif not secret:
                for line in text.splitlines():
                    say(f"    {line}".rstrip())
        if not self.dry_run:
            if secret and (user := self.service_user()) and os.geteuid() == 0:
                os.chown(target, 0, user.gid)
            target.chmod(mode)

    def link(self, path: Path, to: Path) -> None:
        link = self.path(path)
        if not (link.is_symlink() and link.readlink() == to) and self.announce(f"link {link} to {to}"):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(to)

    def give_folder(self, path: Path) -> None:
        """Makes it, or takes over one that an agent has used under another user."""
        folder = self.path(path)
        if not folder.exists() and self.announce(f"make {folder}"):
            folder.mkdir(0o700, parents=True)
        user = self.service_user()
        if user and os.geteuid() == 0 and folder.exists() and folder.stat().st_uid != user.uid:
            self.run("chown", "-R", "--no-dereference", f"{user.uid}:{user.gid}", str(folder))

    def remove(self, path: Path) -> None:
        target = self.path(path)
        if os.path.lexists(target) and self.announce(f"remove {target}"):
            if target.is_symlink() or not target.is_dir():
                target.unlink()
            elif target.is_mount():  # a disk of its own, which can only be emptied
                for child in target.iterdir():
                    self.remove(path / child.name)
            else:
                shutil.rmtree(target)

    def run(self, *argv: str) -> None:
        if not self.announce(f"run {' '.join(argv)}"):
            return
        try:
            done = subprocess.run(
                argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=inherited_environment()
            )
        except FileNotFoundError:
            raise Failed(f"this box has no {argv[0]}; the service needs systemd") from None
        if done.returncode:
            raise Failed(f"`{' '.join(argv)}` failed: {done.stderr.strip()}")
