"""The Unix user that an account's work runs as."""

import os
import pwd
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from edgesched._errors import TaskError
from edgesched_agent.process.folder_checks import folder_fault, temporary_folders

if TYPE_CHECKING:
    from edgesched._spec.policy import Policy

_PASSED_ON = re.compile(
    r"PATH|LD_LIBRARY_PATH|PYTHON(PATH|HOME)|LANG|TZ|TMPDIR|\w+_NUM_THREADS|MALLOC_\w+"
    r"|(LC|CUDA|NVIDIA|NCCL|GLOO|ROCM|ROCR|HIP|HSA|ZE|OCL|OPENCL|PYOPENCL|POCL|CL|XILINX|XCL|XRT)_\w+"
    r"|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|(?i:(https?|all|no)_proxy)|PIP_(INDEX_URL|CERT)"
)
_LOGIN = re.compile(r"(^[^/]*|://[^/]*)@")  # in a URL
_UNDER_SYSTEMD = ". As a service, it needs AmbientCapabilities=CAP_SETUID in `systemctl edit edgesched`"


class User(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str
    shell: str

    def variables(self) -> dict[str, str]:
        return {"HOME": self.home, "USER": self.name, "LOGNAME": self.name, "SHELL": self.shell}

    def become(self) -> None:
        """For good. Raises TaskError."""
        try:
            os.setgroups(self.groups)
            os.setgid(self.gid)
            os.setuid(self.uid)
        except OSError as error:
            hint = _UNDER_SYSTEMD if isinstance(error, PermissionError) else ""
            raise self.refusal(f"{error.strerror}{hint}") from None

    def refusal(self, cause: str | None) -> TaskError:
        return TaskError(
            "forbidden", f"the policy's run_as is {self.name!r}, and the agent cannot switch to it: {cause}"
        )


def for_another_user(agents: Mapping[str, str]) -> dict[str, str]:
    """Of the agent's variables, those that find programs, drivers and the network: others may be secret."""
    passed = {
        name: value
        for name, value in agents.items()
        if _PASSED_ON.fullmatch(name) and not _LOGIN.search(value)
    }
    passed.pop("POCL_CACHE_DIR", None)  # it holds code, so each user needs their own
    return passed


def temporary_folder() -> Path:
    """For the files of another user, who may not enter the state folder."""
    return min(temporary_folders(os.environ), key=lambda folder: folder_fault(folder) is not None)


def run_as(policy: "Policy", account: str) -> str | None:
    """That of the nearest account, this one or above it, that names a user."""
    while account:
        if (rule := policy.accounts.get(account)) and rule.run_as:
            return rule.run_as
        account = account.rpartition("/")[0]
    return None


def find_user(name: str) -> User | None:
    """None for the agent's own. Raises TaskError. It may wait for a directory server: not for the loop."""
    try:
        entry = pwd.getpwnam(name)
    except (KeyError, ValueError):
        raise TaskError(
            "forbidden", f"the policy's run_as is {name!r}, and this node has no such user"
        ) from None
    if entry.pw_uid == os.geteuid():
        return None
    groups = tuple(os.getgrouplist(name, entry.pw_gid))
    user = User(name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir, entry.pw_shell)
    if os.geteuid() != 0:
        raise user.refusal("it does not run as root")
    return user
