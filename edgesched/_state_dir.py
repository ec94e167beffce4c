"""The files of an agent's state folder that its clients read too."""

import errno
import os
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

IDENTITY_FILE = "identity.json"
CONTACT_FILE = "contact.json"
SERVICE_STATE_LINK = Path("/etc/edgesched/state")  # to the state folder, while the service is installed
# Of the JSON files. Each has the number at which it last changed.
FORMAT = 2
T = TypeVar("T")


class StateError(ValueError):
    """A file of the state folder cannot be used."""


class StateDamaged(StateError):
    """It was read, and makes no sense."""


class TokenOffer(Struct, frozen=True):
    """A token that is ready to be switched to. The fields become the `Identity`'s."""

    token: str
    node_credential: str
    operator_credential: str
    retired: tuple[str, ...]
    trusted: tuple[str, ...]


class Identity(Struct, frozen=True, kw_only=True):
    format: int = 1
    token: str
    name: str
    node_credential: str
    operator_credential: str
    # Since format 2, which a node writes once it has met a rotation of the token.
    retired: tuple[str, ...] = ()  # the marks of the tokens that it has given up
    trusted: tuple[str, ...] = ()  # the keys, under the last token, of all who got this one with it
    offers: tuple[TokenOffer, ...] = ()
    is_left_out: bool = False  # its token was replaced, and it did not get the new one


class Contact(Struct, frozen=True, kw_only=True):
    """Where this folder's agent listened last, and the peers that it knew."""

    format: int = 1
    bind: str
    addresses: tuple[str, ...]
    peers: tuple[tuple[str, ...], ...]


class _Versioned(Struct):
    format: int


def default_state_dir() -> Path:
    if chosen := os.environ.get("EDGESCHED_STATE_DIR"):
        return Path(os.path.expanduser(chosen))  # noqa: PTH111 - pathlib's raises for an unknown user
    from platformdirs import user_state_path

    return user_state_path("edgesched")


def local_state_dir() -> Path:
    """For clients: the installed service's, unless this user cannot read it and has an agent of their own."""
    own = default_state_dir()
    if os.environ.get("EDGESCHED_STATE_DIR") or not os.path.islink(SERVICE_STATE_LINK):  # noqa: PTH114 - never raises
        return own
    if os.access(folder := SERVICE_STATE_LINK.readlink(), os.X_OK):
        return folder
    if os.access(own / IDENTITY_FILE, os.F_OK):
        return own
    raise StateError(
        f"the agent runs here as a service, and only root and its own user may read {folder}. "
        "Use sudo, or set EDGESCHED_CREDENTIAL to a credential from `sudo edgesched service add NAME`"
    )


def stored_format(path: Path) -> int:
    """0 for a damaged file."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Versioned).format
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return 0


def too_new(path: Path, found: int, known: int) -> str:
    return f"{path} has format {found}, from a newer edgesched; this one reads {known}"


def read_state(path: Path, kind: type[T]) -> T | None:
    """None if there is no such file."""
    try:
        text = path.read_bytes()
        if (found := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
            raise StateError(too_new(path, found, FORMAT))
        return msgspec.json.decode(text, type=kind)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StateError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise StateDamaged(f"{path} is damaged: {error}") from None


def write_state(path: Path, value: Struct) -> None:
    """Private, and whole or not at all, even across a power cut."""
    draft = path.with_suffix(".new")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(msgspec.json.format(msgspec.json.encode(value)))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    sync_path(path.parent)


def overwrite_state(path: Path, value: Struct) -> None:
    """Within the blocks that the file has, for a full disk. A power cut may tear it."""
    with path.open("r+b", buffering=0) as file:
        before = file.read()
        text = msgspec.json.encode(value).ljust(len(before))
        if (written := os.pwrite(file.fileno(), text, 0)) < len(text):
            os.pwrite(file.fileno(), before.ljust(written), 0)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
