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

from edgesched._security.token import Token, new_token, parse_token
from edgesched._state_dir import CONTACT_FILE, IDENTITY_FILE, Identity, read_state, write_state
from edgesched_agent.config.log_format import name_node
from edgesched_agent.config.settings import DEFAULT_MESH, AgentError, Settings
from edgesched_agent.process import children
from edgesched_agent.storage.blob_store import holds_data
from edgesched_agent.storage.record_store import RECORDS_FILE, knows_others

log = logging.getLogger(__name__)

LOCK_FILE = "lock"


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
    stored_token = parse_token(stored.token) if stored else None
    token = settings.token or stored_token or new_token(settings.mesh or DEFAULT_MESH)
    if settings.mesh not in (None, token.mesh):
        log.warning("the token is of the mesh %r; --mesh makes a separate one, %r", token.mesh, settings.mesh)
        token = Token(settings.mesh or token.mesh, token.secret)
    name = name or settings.name or (stored.name if stored else _host_name())
    name_node(name)

    if stored and stored_token == token:
        credentials = [stored.node_credential, stored.operator_credential]
    else:
        if stored_token:
            _start_over(folder, stored_token)
        credentials = await _make_credentials(token)
    identity = Identity(
        token=token.text(), name=name, node_credential=credentials[0], operator_credential=credentials[1]
    )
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


async def _make_credentials(token: Token) -> list[str]:
    pipe = asyncio.subprocess.PIPE
    child = await children.spawn_module(
        "edgesched._security.certificates", stdin=pipe, stdout=pipe, stderr=pipe
    )
    output, errors = await child.communicate(token.text().encode())
    if child.returncode:
        raise AgentError(f"cannot make this node's certificate: {errors.decode(errors='replace')[-500:]}")
    return output.decode().split()
