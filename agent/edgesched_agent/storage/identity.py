"""Claims a state folder, and settles the node's name, its mesh and its credentials."""

import asyncio
import fcntl
import logging
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from edgesched._security import rotation
from edgesched._security.token import Token, new_token, parse_token
from edgesched._state_dir import CONTACT_FILE, IDENTITY_FILE, Identity, TokenOffer, read_state, write_state
from edgesched_agent.config.log_format import name_node
from edgesched_agent.config.settings import DEFAULT_MESH, AgentError, Settings
from edgesched_agent.process import children
from edgesched_agent.storage.blob_store import holds_data
from edgesched_agent.storage.record_store import RECORDS_FILE, knows_others

log = logging.getLogger(__name__)

LOCK_FILE = "lock"
LEFT_OUT = "the mesh's token was replaced without this node, so it takes no work"
HOW_TO_REJOIN = (
    "Unless it was revoked, run `edgesched token` on a node of the mesh, and give what it prints to "
    "`edgesched token --rejoin` here, or start this agent with it. The node keeps its data"
)


@contextmanager
def claim_folder(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / LOCK_FILE).open("a")
    except OSError as error:
        raise AgentError(f"cannot use the state folder {folder}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AgentError(
                f"another agent is running with the state folder {folder}; give this one its own --state-dir"
            ) from None
        yield


async def settle_identity(settings: Settings, name: str | None = None) -> Identity:
    """`name` overrides the stored one."""
    folder = settings.state_dir
    stored = read_state(folder / IDENTITY_FILE, Identity)
    token = token_to_use(settings.token, stored) or new_token(settings.mesh or DEFAULT_MESH)
    if settings.mesh not in (None, token.mesh):
        log.warning("the token is of the mesh %r; --mesh makes a separate one, %r", token.mesh, settings.mesh)
        token = Token(settings.mesh or token.mesh, token.secret)
    name = name or settings.name or (stored.name if stored else _host_name())
    name_node(name)

    relation = rotation.compare(token, stored) if stored else "foreign"
    if stored and settings.token and rotation.compare(settings.token, stored) == "earlier":
        log.info("the token that this agent was given has been replaced; it uses the newer one that it has")
    if stored and relation == "later":
        identity = replace(rotation.switched(stored, await make_offer(token, stored, ())), name=name)
    elif stored and relation == "same" and name == stored.name:
        identity = stored
    elif stored and relation == "same":  # it may be a copy of another node's disk, and needs its own keys
        node, operator = await _make_credentials(token, stored.retired)
        identity = replace(stored, name=name, node_credential=node, operator_credential=operator, offers=())
    else:
        if stored:
            _start_over(folder, parse_token(stored.token))
        node, operator = await _make_credentials(token, ())
        identity = Identity(token=token.text(), name=name, node_credential=node, operator_credential=operator)
    if identity != stored:
        write_state(folder / IDENTITY_FILE, identity)
    if not stored and not settings.token:
        log.info(
            "founded the mesh %r. To add a box: run `edgesched token --state-dir %s` here, "
            "then `edgesched agent --token TOKEN` there",
            token.mesh,
            folder,
        )
    return identity


def token_to_use(given: Token | None, stored: Identity | None) -> Token | None:
    """A rotation changes the state folder, and no config file or unit, so these may name an old token."""
    if stored and (given is None or rotation.compare(given, stored) == "earlier"):
        return parse_token(stored.token)
    return given


async def make_offer(token: Token, identity: Identity, trusted: tuple[str, ...]) -> TokenOffer:
    retired = rotation.retired_by(token, identity)
    node, operator = await _make_credentials(token, retired)
    return TokenOffer(token.text(), node, operator, retired, trusted)


def is_committed(folder: Path) -> bool:
    """Whether the node has anything to lose by joining another mesh."""
    return knows_others(folder) or holds_data(folder)


def spare_name(taken: str) -> str:
    return f"{taken[:58]}-{secrets.token_hex(2)}"


def _host_name() -> str:
    label = re.sub(r"[^A-Za-z0-9_-]+", "-", socket.gethostname().partition(".")[0])
    return label.strip("-_")[:63] or "node"


def _start_over(folder: Path, stored: Token) -> None:
    """A node that was started once without its token, or with a wrong one, has nothing to lose."""
    if is_committed(folder):
        raise AgentError(
            f"the state folder {folder} belongs to a mesh ({stored.mesh!r}) with another token or name. "
            "Leave out --token and --mesh to stay in that mesh, or use another --state-dir",
            exit_code=2,
        )
    for name in (RECORDS_FILE, CONTACT_FILE):  # its ledger stays, and is offered to the new mesh
        (folder / name).unlink(missing_ok=True)


async def _make_credentials(token: Token, retired: tuple[str, ...]) -> list[str]:
    pipe = asyncio.subprocess.PIPE
    child = await children.spawn_module(
        "edgesched._security.certificates", stdin=pipe, stdout=pipe, stderr=pipe
    )
    output, errors = await child.communicate(
        " ".join((token.text(), *rotation.marks(token, retired))).encode()
    )
    if child.returncode:
        raise AgentError(f"cannot make this node's certificate: {errors.decode(errors='replace')[-500:]}")
    return output.decode().split()
