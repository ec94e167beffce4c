"""Finds out, by trying, what the service's user could not use. Root can read all, and would not notice."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from edgesched_agent.config.settings import Settings
from edgesched_agent.ops.install import layout
from edgesched_agent.ops.install.system import System
from edgesched_agent.ops.user import User

_NOBODY = User(65534, 65534, [])
_PRIVATE = (Path("/tmp"), Path("/var/tmp"))
_ELSEWHERE = (
    "Install edgesched where every user can read it, with the system's Python: "
    "`sudo /usr/bin/python3 -m venv /opt/edgesched/venv`, then `sudo /opt/edgesched/venv/bin/pip install .` "
    "in the clone; or use the bundle"
)


def python_problem(system: System) -> str | None:
    python = Path(sys.executable)
    if _is_private(python) or _is_private(Path(__file__)):
        return f"the service has its own /tmp, and would not find {python} or its packages. {_ELSEWHERE}"
    if not _succeeds(system, str(python), "-I", "-c", "import edgesched_agent.daemon.main"):
        link = f" (a link to {python.resolve()})" if python.is_symlink() else ""
        return f"the user {layout.USER} cannot run {python}{link}, or import edgesched with it. {_ELSEWHERE}"
    return None


def file_problems(system: System, settings: Settings) -> Iterator[str]:
    for key, path in vars(settings).items():
        if not isinstance(path, Path) or key == "token_file":  # the service gets a copy of that
            continue
        flag = "--" + key.replace("_", "-")
        if _is_private(path):
            yield f"{flag}: the service has its own /tmp, and would not find {path}; choose another place"
        elif key == "state_dir":
            above = next(folder for folder in path.parents if folder.exists())
            if not _succeeds(system, "test", "-x", str(above)):
                yield f"{flag}: the user {layout.USER} cannot enter {above}; choose another place"
        elif not path.exists():
            yield f"{flag}: there is no file {path}"
        elif not _succeeds(system, "test", "-r", str(path)):
            yield (
                f"{flag}: the user {layout.USER} cannot read {path}. Copy it with `sudo install -D -m 640 "
                f"-g {layout.USER} {path} {layout.SETTINGS_DIR / path.name}`, and name the copy"
            )


def _is_private(path: Path) -> bool:
    return any(path.is_relative_to(folder) for folder in _PRIVATE)


def _succeeds(system: System, *argv: str) -> bool:
    """As the service's user, or as nobody until there is one. Without root it cannot be tried, and passes."""
    return os.geteuid() != 0 or (system.service_user() or _NOBODY).can_run(*argv)
