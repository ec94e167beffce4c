"""`edgesched token` and `service credential`, and the rotation that `forget --revoke` begins with."""

import asyncio
import contextlib
import sys
import time
from getpass import getpass
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from edgesched._errors import TaskError, Unreachable
from edgesched._protocol.views import StatusView
from edgesched._protocol.wire import GetStatus
from edgesched._security.token import Token, parse_token
from edgesched._spec.documents import read_text
from edgesched._state_dir import local_state_dir
from edgesched._text import quoted, suggestion
from edgesched._transport.addresses import is_loopback
from edgesched_agent.cli import rotation
from edgesched_agent.cli.client import Client
from edgesched_agent.cli.interrupts import run_interruptibly
from edgesched_agent.cli.options import json_option, state_dir_option, word
from edgesched_agent.cli.views.rotation import rotation_lines, rotation_report
from edgesched_agent.config.escaping import remark
from edgesched_agent.config.exits import BadInput, Failed, errors_in
from edgesched_agent.config.stored_token import read_identity, read_token
from edgesched_coordinator.cluster.registry import Registry

_REFORM_S = 20.0
_TOKEN_BYTES = 4096


@click.command("token")
@click.option("--rotate", is_flag=True, help="Replace it on every node that is up, and print the new one.")
@click.option("--dry-run", is_flag=True, help="With --rotate: only show which nodes would get it.")
@click.option("--force", is_flag=True, help="With --rotate: go on though most nodes would be left out.")
@click.option(
    "--rejoin", is_flag=True, help="On a node that missed a rotation: read the new token from stdin."
)
@state_dir_option
@json_option
def token(
    rotate: bool, dry_run: bool, force: bool, rejoin: bool, state_dir: str | None, as_json: bool
) -> None:
    """Print the join token, or replace it. Whoever has it has every right in the mesh."""
    if (rotate and rejoin) or ((dry_run or force) and not rotate):
        raise BadInput("--dry-run and --force go with --rotate, and --rejoin goes alone")
    folder = _folder(state_dir)
    client = Client(str(folder), (), as_json)
    if rejoin:
        _rejoin(client, folder)
    elif rotate:
        new, report, lines = replace_token(client, None, force=force, dry_run=dry_run)
        client.confirm(report | {"token": new and new.text()}, *([new.text()] if new else []))
        for line in () if as_json else lines:
            remark(line)
    else:
        stored = token_to_show(folder)
        client.confirm({"mesh": stored.mesh, "token": stored.text()}, stored.text())


def token_to_show(folder: Path) -> Token:
    if read_identity(folder).is_left_out:
        remark("warning: this is out of date, as the token was replaced without this node; ask another")
    return read_token(folder)


def replace_token(
    client: Client, revoked: str | None, *, force: bool, dry_run: bool
) -> tuple[Token | None, dict[str, Any], list[str]]:
    """Returns the new token and what to report, once the mesh has formed again."""
    folder = client.target().folder
    if folder is None:
        raise BadInput("a credential cannot replace the token: run this on a node, with --state-dir")
    done = run_interruptibly(rotation.rotate(folder, revoked, force=force, dry_run=dry_run))
    if done.token:
        run_interruptibly(_await_nodes(client, done.links.keys() - done.unconfirmed))
    report = rotation_report(done)
    return done.token, report, rotation_lines(report, revoked)


def _rejoin(client: Client, folder: Path) -> None:
    with errors_in("--rejoin"):
        new = parse_token(getpass("Join token: ") if sys.stdin.isatty() else read_text("-", _TOKEN_BYTES))
    try:
        run_interruptibly(rotation.rejoin(folder, new))
    except ConnectionError as error:
        raise Failed(f"{error}. Start the agent with the new token instead") from None
    name = read_identity(folder).name
    run_interruptibly(_await_nodes(client, {name}))
    client.confirm({"mesh": new.mesh, "node": name}, f"{name} has the new token")


async def _await_nodes(client: Client, names: set[str]) -> None:
    """The token has changed by now, so a mesh that is slow to form must not keep that from being reported."""
    give_up_at = time.monotonic() + _REFORM_S
    while time.monotonic() < give_up_at:
        with contextlib.suppress(Unreachable, TaskError):
            async with client.connect() as connection:
                status = await connection.call(GetStatus(), StatusView)
            if names <= {node.name for node in status.nodes if node.state != "down"}:
                return
        await asyncio.sleep(0.1)
    remark("warning: not every node has found the coordinator yet; see `edgesched status`")


@click.command("credential")
@click.argument("name", type=word)
@state_dir_option
@json_option
def credential(name: str, state_dir: str | None, as_json: bool) -> None:
    """Print a new credential for a service, as it needs after a rotation. Its password stays.

    Run this on a node: it needs the join token in the state folder.
    """
    from edgesched._security.certificates import mint

    folder = _folder(state_dir)
    client, identity = Client(str(folder), (), as_json), read_identity(folder)
    if identity.is_left_out:
        raise Failed("this node does not have the mesh's new token; run this on one that does")
    registry = Registry(run_interruptibly(rotation.read_roster(folder, identity)).records)
    if (service := registry.service(name)) is None:
        hint = suggestion(name, (known.name for known in registry.services()))
        raise TaskError("not_found", f"there is no service {quoted(name)}{hint}")
    if service.revoked:
        raise Failed(f"the service {name} was revoked; `edgesched service add` issues it anew")
    contact = client.target().contact()
    made = mint(parse_token(identity.token), "service", name, service.serial)
    text = replace(made, loopback=bool(contact and is_loopback(contact.bind))).text()
    client.confirm({"name": name, "credential": text}, text)


def _folder(state_dir: str | None) -> Path:
    return Path(state_dir) if state_dir else local_state_dir()
