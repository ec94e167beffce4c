"""The agent's side: finds what the kernel offers, and makes each child's `Confinement`."""

import contextlib
import hashlib
import json
import os
import stat
from asyncio.subprocess import PIPE
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from edgesched._errors import TaskError
from edgesched._security.token import Token
from edgesched._spec.policy import Policy
from edgesched._text import quoted
from edgesched_agent.process import children
from edgesched_agent.process.confinement import Confinement, Means, is_within
from edgesched_agent.process.confinement.owners import Owners
from edgesched_agent.process.folder_checks import own_folder, pocl_cache, temporary_folders
from edgesched_agent.process.users import User, for_another_user

HOMES, OWNERS_FILE = "homes", "owners.json"  # in the state folder


async def find_means(token: Token | None) -> Means:
    try:
        child = await children.spawn_module(f"{__package__}.child", stdout=PIPE)
        try:
            means = Means(*json.loads((await child.communicate())[0]))
        finally:
            await children.stop(child)
    except (OSError, ValueError) as error:
        return Means(False, 0, f"the agent could not try what the kernel offers ({error})")
    if not (means.has_namespaces or means.lack) and token and not _hide_from_process_list(token.text()):
        return means._replace(
            lack="user namespaces are refused, so nothing hides the --token on the command line of the "
            "program that started the agent: use --token-file"
        )
    return means


def _hide_from_process_list(secret: str) -> bool:
    """Overwrites it in this process's arguments. False if they, or those of a parent, still show it."""
    import psutil

    with contextlib.suppress(OSError), Path("/proc/self/mem").open("r+b", buffering=0) as memory:
        memory.seek(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45]))  # arg_start
        memory.write(Path("/proc/self/cmdline").read_bytes().replace(secret.encode(), b"x" * len(secret)))
    processes = (own := psutil.Process(), *own.parents())
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if any(secret in word for word in process.cmdline()):
                return False
    return True


class Confiner:
    def __init__(
        self,
        means: Means,
        state_dir: Path,
        secrets: Iterable[Path],
        functions: Iterable[str],
        script: str,
        policy: Callable[[], Policy],
    ) -> None:
        """`functions` and the shell `script` are what the agent runs unconfined."""
        self.means = means
        self._state_dir = state_dir
        self._secrets = tuple(secrets)
        self._functions = tuple(functions)
        self._script = script
        self._owners = Owners(state_dir / OWNERS_FILE, policy)

    @property
    def guards_descriptors(self) -> bool:
        """Whether a child that is given a file to read cannot open it again, by /proc, to write to it."""
        return "landlock" in self.means.names

    def reaches(self, folder: Path) -> bool:
        """Whether a child can get at a folder of the agent's. Confined, root cannot enter another user's."""
        found = [path.stat() for path in (folder, *folder.parents) if path.exists()]
        return os.geteuid() != 0 or all(one.st_uid == 0 or one.st_mode & stat.S_IXOTH for one in found)

    def confinement(self, account: str, user: str | None, variables: Mapping[str, str]) -> Confinement:
        """For a child with this `run_as`, and these variables besides the usual. Raises TaskError."""
        if self.means.lack:
            raise TaskError("forbidden", f"this node cannot confine a service's code: {self.means.lack}")
        common = self._common(variables)
        others = [
            folder
            for folder in self._owners.hidden_from(account)
            if not any(is_within(program, [folder]) for program in common.programs)  # all need those
        ]
        return common._replace(
            secrets=(*common.secrets, *others),
            has_namespaces=None if user else self.means.has_namespaces,
            home=self._home(account, user),
        )

    def working_in(
        self, cwd: str, account: str, confinement: Confinement, user: User | None
    ) -> tuple[Confinement, str | None]:
        """Adds the folder that a command names, and says why if that is read-only. Raises TaskError."""
        if not Path(folder := os.path.realpath(cwd)).is_dir():
            return confinement, None  # entering it says what is wrong
        why_not_its = self._why_not_its(folder, account)
        why = self._why_read_only(folder, confinement, user)
        programs = set(confinement.programs) - {"/", *confinement.private}
        if why_not_its and is_within(folder, confinement.private) and not is_within(folder, programs):
            raise TaskError(
                "forbidden", f"a service's command may not work in {quoted(folder)}: {why_not_its}"
            )
        if why := why or why_not_its:
            return confinement._replace(readable=(*confinement.readable, folder)), why
        if os.access(folder, os.W_OK):  # or it is left for all to read
            self._owners.take(folder, account, is_operator=False)
        # git runs what its hooks and settings say, at its user's next `git status`.
        git = [path for path in [f"{folder}/.git"] if os.path.lexists(path)]
        readable, writable = (*confinement.readable, *git), (*confinement.writable, folder)
        return confinement._replace(readable=readable, writable=writable), None

    def operator_works_in(self, cwd: str, account: str, user: User | None) -> None:
        """Unless the folder has an owner, services can no longer change what the operator runs there."""
        folder = os.path.realpath(cwd)
        with contextlib.suppress(TaskError):  # the operator may work anywhere
            if os.access(f"{folder}/", os.W_OK) and not self._why_read_only(folder, self._common({}), user):
                self._owners.take(folder, account, is_operator=True)

    def _why_not_its(self, folder: str, account: str) -> str | None:
        """Someone may run what is in any folder, so a service has only those given to it, and unused ones."""
        from edgesched_agent.process.confinement import places

        owners = self._owners.check(folder, account)
        if is_within(folder, (owner.folder for owner in owners if not owner.is_operator)):
            return None
        if any(owner.is_operator for owner in owners):
            cause = "the operator works there"
        elif not places.is_empty_or_temporary(folder):
            cause = "it is neither empty nor temporary"
        else:
            return None
        path = json.dumps(folder, ensure_ascii=not folder.isprintable())
        entry = f'`folders = [{path}]` under `[accounts."{account}"]`'
        return f"{cause}; the operator can give it to the account with {entry} in the policy"

    def _why_read_only(self, folder: str, confinement: Confinement, user: User | None) -> str | None:
        from edgesched_agent.process.confinement import places

        words = [word.strip("'\";") for word in self._script.split()]
        run_later = [str(pocl_cache(os.environ)), *places.imported(self._functions)]
        words += [value for name, value in os.environ.items() if name.startswith("XDG_")]
        run_later += [word for word in words if word.startswith("/")]
        guarded = confinement._replace(private=(*confinement.private, *([user.home] if user else ())))
        return places.why_read_only(folder, guarded, run_later)

    def _common(self, variables: Mapping[str, str]) -> Confinement:
        """What does not depend on the account."""
        from edgesched_agent.process.confinement import places

        return Confinement(
            tuple(places.secrets(self._state_dir, self._secrets)),
            tuple(places.private_folders()),
            tuple(places.programs({**for_another_user(os.environ), **variables})),
            has_namespaces=None,
            home="",
        )

    def _home(self, account: str, user: str | None) -> str:
        """It lasts, for the caches of pip and of drivers. No other user may enter the state folder."""
        spares = [folder / f"edgesched-{HOMES}-{os.geteuid()}" for folder in temporary_folders(os.environ)]
        usual = [] if user or not self.reaches(self._state_dir / HOMES) else [self._state_dir / HOMES]
        parent = own_folder([*usual, *spares], to_execute=True)
        if parent is None:
            raise TaskError(
                "overloaded", "no folder can hold the account's home: all are full, read-only or noexec"
            )
        key = hashlib.sha256(os.fsencode(f"{self._state_dir}\0{account}\0{user}")).hexdigest()
        home = parent.resolve() / f"{account.replace('/', '.')[:64]}-{key[:16]}"
        try:
            home.mkdir(mode=0o700, exist_ok=True)
            if user:
                parent.chmod(0o711)
        except OSError as error:
            raise TaskError(
                "overloaded", f"cannot make the account's home {home}: {error.strerror}"
            ) from None
        return str(home)
