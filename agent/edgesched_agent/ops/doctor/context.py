"""What the checks share: the settings, the agent that runs with them, and the user that it runs as."""

import contextlib
import grp
import os
import pwd
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from edgesched._protocol.records import OPERATOR
from edgesched._protocol.wire import Message
from edgesched._security.certificates import mint
from edgesched._security.credential import Credential
from edgesched._security.token import Token, parse_token
from edgesched._state_dir import CONTACT_FILE, IDENTITY_FILE, Contact, Identity, StateError, read_state
from edgesched._transport.addresses import is_loopback
from edgesched._transport.discovery import Announcement
from edgesched_agent.config.settings import Settings
from edgesched_agent.ops.doctor.finding import Finding, warning
from edgesched_agent.ops.install import layout
from edgesched_agent.ops.user import User
from edgesched_agent.storage.identity import LOCK_FILE, token_to_use


@dataclass(frozen=True)
class CheckContext:
    settings: Settings
    pid: int | None  # of the agent that holds the state folder
    user: User
    identity: Identity | None
    contact: Contact | None
    stored_token: Token | None
    answer: Message | Exception | None = None  # of the running agent, if it could be asked
    seen: Sequence[Announcement] = ()  # the other agents that mDNS finds
    environment: Mapping[str, str] = field(default_factory=dict)

    @property
    def token(self) -> Token | None:
        return token_to_use(self.settings.token, self.identity if self.stored_token else None)

    def out_of_bounds(self, host: str) -> Finding | None:
        if is_loopback(self.settings.bind) and not is_loopback(host):
            return warning(
                f"{host} was not contacted, as --bind {self.settings.bind} keeps doctor on loopback",
                "To check it, run doctor with the --bind of an address that reaches it",
            )
        return None


def operator_of(token: Token) -> Credential:
    return mint(token, "service", OPERATOR)


def gather_context(settings: Settings) -> CheckContext:
    folder = settings.state_dir
    pid, contact, identity, token = _holder(folder / LOCK_FILE), None, None, None
    with contextlib.suppress(StateError):
        contact = read_state(folder / CONTACT_FILE, Contact)
    with contextlib.suppress(ValueError):  # the check of the disk says why
        if identity := read_state(folder / IDENTITY_FILE, Identity):
            token = parse_token(identity.token)
    if pid and contact and settings.bind == Settings.bind:  # its flags need not be repeated
        settings = replace(settings, bind=contact.bind)
    return CheckContext(settings, pid, _user(folder, pid), identity, contact, token)


def _holder(lock: Path) -> int | None:
    """Trying the lock itself would turn away an agent that starts at that moment."""
    try:
        rows = [line.split() for line in Path("/proc/locks").read_text().splitlines()]
    except OSError:
        return None
    for pid in {row[4] for row in rows if row[1] == "FLOCK"}:
        with contextlib.suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    was_deleted = str(descriptor.readlink()) == f"{lock.resolve()} (deleted)"
                    if was_deleted or descriptor.samefile(lock):
                        return int(pid)
    return None


def _user(folder: Path, pid: int | None) -> User:
    """Under sudo, that of the running agent, or else the state folder's owner."""
    if os.geteuid() == 0:
        with contextlib.suppress(OSError, KeyError):
            if pid:
                lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
                status = {key: rest.split() for key, _, rest in (line.partition(":") for line in lines)}
                return User(int(status["Uid"][1]), int(status["Gid"][1]), list(map(int, status["Groups"])))
            owner = pwd.getpwuid(folder.stat().st_uid)
            groups = os.getgrouplist(owner.pw_name, owner.pw_gid)
            if owner.pw_name == layout.USER and layout.UNIT.exists():  # its unit adds the devices' groups
                named = " ".join(re.findall(r"(?m)^SupplementaryGroups=(.*)", layout.UNIT.read_text()))
                groups += [group.gr_gid for group in grp.getgrall() if group.gr_name in named.split()]
            return User(owner.pw_uid, owner.pw_gid, groups)
    return User(os.geteuid(), os.getegid(), os.getgroups())
