"""Where this node's secrets and programs are, and so what a command may do in the folder it names."""

import contextlib
import os
import pwd
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import edgesched
import edgesched_agent
from edgesched._errors import TaskError
from edgesched._state_dir import IDENTITY_FILE, SERVICE_STATE_LINK
from edgesched._text import quoted
from edgesched_agent.process.confinement import Confinement, is_within, overlaps
from edgesched_agent.process.folder_checks import pocl_cache, temporary_folders

# They hold sockets, and the mail, logs and jobs of users.
_CLOSED = ("/run", "/var/log", "/var/spool", "/var/mail", "/var/snap", "/var/crash")
_KERNEL = ("/dev", "/proc", "/sys")
_SYSTEM = ("/bin", "/boot", "/etc", "/lib", "/lib32", "/lib64", "/sbin", "/usr")
_SYSTEM_FOR_ROOT = ("/nix", "/opt", "/snap", "/var")  # any other user writes there only by an admin's leave
# What the programs of a `bin` folder need, as a venv, conda and pyenv lay them out.
_BESIDE_BIN = ("lib", "lib64", "libexec", "include", "pyvenv.cfg", "envs", "versions", "version")
# How the names start under which programs keep their sockets and compiled code in a temporary folder.
_PRIVATE_IN_TEMPORARY = (".", "edgesched-", "tmux-", "ssh-", "nvidia-mps", "torchinductor_")
# In a home. Many people keep these in a repository, and link to them.
_START_UP = (".*", ".config/*", ".config/systemd/user/*", ".ssh/*", ".local/bin/*", "bin/*")


def homes() -> list[str]:
    """Of the agent's user."""
    named = [os.environ.get("HOME", "")]
    with contextlib.suppress(KeyError):  # as in many containers
        named.append(pwd.getpwuid(os.geteuid()).pw_dir)
    return _real(home for home in named if home.startswith("/") and home != "/")


def private_folders() -> list[str]:
    """What the agent's user and the operator's work keep there is not for a service."""
    return [*homes(), *map(str, temporary_folders(os.environ)), *_real(_CLOSED)]


def secrets(state_dir: Path, files: Iterable[Path]) -> list[str]:
    """With the agent's log, and the state folders of other agents that lie beside its own."""
    logs = [path for number in (1, 2) if (path := Path(f"/proc/self/fd/{number}")).is_file()]
    others = [path.parent for path in state_dir.parent.glob(f"*/{IDENTITY_FILE}")]
    service = (SERVICE_STATE_LINK.parent, SERVICE_STATE_LINK)
    return _real(map(str, (state_dir, *files, *logs, *others, *service)))


def programs(environment: Mapping[str, str]) -> list[str]:
    """The agent's installation, and the programs and drivers that a child's variables name."""
    packages = [str(Path(module.__path__[0])) for module in (edgesched, edgesched_agent)]
    found = [sys.executable, sys.prefix, sys.base_prefix, *packages, *sys.path[not sys.flags.safe_path :]]
    for name, value in environment.items():
        paths = [path for path in value.split(os.pathsep) if path.startswith("/")]
        found += paths if name != "TMPDIR" else []
        for folder in map(Path, paths if name == "PATH" else ()):
            found += [str(path) for beside in _BESIDE_BIN if os.path.lexists(path := folder.parent / beside)]
    return [path for path in dict.fromkeys(found) if path.startswith("/")]


def imported(modules: Iterable[str]) -> Iterator[str]:
    """The agent's working folder, if it imports from there. Of a home, only the modules."""
    names = [module.partition(":")[0].partition(".")[0] for module in modules]
    if (names or not sys.flags.safe_path) and os.path.exists(folder := os.path.realpath("/proc/self/cwd")):  # noqa: PTH110
        is_general = folder in ("/", *private_folders())
        yield from (str(Path(folder, name)) for name in names) if is_general else [folder]


def is_empty_or_temporary(folder: str) -> bool:
    """Confined code cannot list a temporary folder, so it knows a name there only if it was told."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        if next(entries, None) is None:
            return True
    return is_within(folder, map(str, temporary_folders(os.environ)))


def why_read_only(folder: str, confinement: Confinement, run_later: Iterable[str]) -> str | None:
    """Of a command's working folder, by its real path. Raises TaskError if it may not even be read."""
    if why := _why_closed(folder, confinement):
        raise TaskError(
            "forbidden",
            f"a service's command may not work in {quoted(folder)}, which {why}; give another --cwd",
        )
    is_temporary = is_within(folder, map(str, temporary_folders(os.environ)))
    system = (*_SYSTEM, *(_SYSTEM_FOR_ROOT if os.geteuid() == 0 and not is_temporary else ()))
    if is_within(folder, system):
        return "it belongs to the system"
    if any(part.startswith(".") or part == "bin" for part in Path(folder).parts):
        return "hidden folders and `bin` hold settings and programs"
    tops = (Path(folder), *Path(folder).parents[:-1])
    if any(os.path.lexists(top / name) for top in tops for name in ("pyvenv.cfg", "conda-meta")):
        return "it is an installation of Python"
    linked = (path for home in homes() for pattern in _START_UP for path in Path(home).glob(pattern))
    given = {*confinement.programs, *run_later, *(str(path) for path in linked if path.is_symlink())} - {
        "/",
        *confinement.private,
    }
    for path in sorted({*given, *_real(given)}):
        if overlaps(folder, [path]):
            return f"the agent or its user runs what is in {quoted(path)}"
    return None


def _why_closed(folder: str, confinement: Confinement) -> str | None:
    path = Path(folder)
    if any(is_within(other, [folder]) for other in (*confinement.private, "/home", *_owners_home(path))):
        return "is or holds a home, temporary or system folder"
    if overlaps(folder, confinement.secrets) or any(
        all(os.access(one / name, os.F_OK) for name in (IDENTITY_FILE, "lock"))
        for one in (path, *path.parents)
    ):
        return "has the agent's own files"
    temporary = temporary_folders(os.environ)
    tops = {
        top: path.relative_to(top).parts[0]
        for top in (*temporary, *map(Path, homes()))
        if top in path.parents
    }
    if any(name.startswith(_PRIVATE_IN_TEMPORARY if top in temporary else ".") for top, name in tops.items()):
        return "has the private files of the agent, its user or another account"
    if is_within(folder, [os.path.realpath(pocl_cache(os.environ))]):
        return "has the agent's compiled kernels"
    if is_within(folder, (*_KERNEL, *_CLOSED)) and not is_within(folder, ("/dev/shm", "/run/media")):
        return "belongs to the system"
    return None


def _owners_home(folder: Path) -> list[str]:
    """Whoever lets the agent's user into a home also lets it at the start-up files."""
    try:
        return _real([pwd.getpwuid(folder.stat().st_uid).pw_dir])
    except (KeyError, OSError):
        return []


def _real(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(os.path.realpath, paths)))
