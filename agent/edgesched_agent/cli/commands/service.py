"""`edgesched service`."""

import secrets
from typing import get_args

import click
import msgspec
from rich.text import Text

from edgesched._addresses import is_loopback, split_address
from edgesched._records import DEFAULT_ACCOUNT, Right, Service
from edgesched._text import NAME_RULE, is_account, is_name, quoted, suggestion
from edgesched._views import ServiceView, StatusView
from edgesched._wire import AddService, GetStatus, ListServices, RevokeService
from edgesched_agent.cli import terminal
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.exits import BadInput
from edgesched_agent.cli.identity import read_token
from edgesched_agent.cli.interrupts import run_interruptibly
from edgesched_agent.cli.options import checked, word
from edgesched_agent.cli.table import Cell, Column, table

_RIGHTS: tuple[Right, ...] = get_args(Right)
_COLUMNS = (Column("SERVICE"), Column("ACCOUNT"), Column("ALLOW"), Column("STATE"))


@click.group("service")
def command() -> None:
    """Give services their credentials; list and revoke them."""


@command.command("add")
@click.argument("name", type=checked(is_name, NAME_RULE))
@click.option(
    "--account",
    metavar="ACCOUNT",
    type=checked(is_account, f"names joined by '/', each {NAME_RULE}"),
    default=DEFAULT_ACCOUNT,
    help=f"Whose data it reaches. Default: {DEFAULT_ACCOUNT}.",
)
@click.option(
    "--allow",
    metavar="source,command,monitor",
    multiple=True,
    help="Rights to run code of its own; to see every account on the status page and in metrics.",
)
@client_options
def add(client: Client, name: str, account: str, allow: tuple[str, ...]) -> None:
    """Add a service, and print its password and credential, once.

    Run this on a node: it needs the join token in the state folder.
    """
    from edgesched._mint import mint
    from edgesched_agent.broker.passwords import hash_password

    rights = _rights(allow)
    target = client.target()
    if target.folder is None:
        raise BadInput("a credential cannot add services: run this on a node, with --state-dir")
    password, serial = secrets.token_hex(16), secrets.token_hex(16)
    credential = mint(read_token(target.folder), "service", name, serial)
    service = Service(name, account, rights, serial, hash_password(password))

    async def register() -> tuple[StatusView, ServiceView]:
        async with client.connect() as connection:
            # In this order, so that nothing can fail between adding a password and printing it.
            status = await connection.call(GetStatus(), StatusView)
            return status, await connection.call(AddService(service), ServiceView)

    contact = target.contact()
    status, added = run_interruptibly(register())
    if contact and is_loopback(contact.bind):
        credential = msgspec.structs.replace(credential, loopback=True)
    login = {"username": name, "password": password, "credential": credential.text()}
    if client.as_json:
        terminal.show_json(msgspec.structs.asdict(added) | login)
    else:
        terminal.show(_welcome(added, login, status, target.node))


def _rights(allow: tuple[str, ...]) -> tuple[Right, ...]:
    asked = ",".join(allow).lower().replace(",", " ").split()
    for right in asked:
        if right not in _RIGHTS:
            raise BadInput(f"--allow: unknown right {quoted(right)}{suggestion(right, _RIGHTS)}")
    return tuple(right for right in _RIGHTS if right in asked)


def _welcome(service: ServiceView, login: dict[str, str], status: StatusView, here: str | None) -> list[Text]:
    door = min(status.nodes, key=lambda node: (node.state != "ready", node.name != here))
    rights = f", allowed {' and '.join(service.allow)}" if service.allow else ""
    lines = [
        f"Added the service {service.name}, of account {service.account}{rights}.",
        "Its password and credential are shown only now.",
        "",
        *(f"{key + ':':<12}{value}" for key, value in login.items()),
        "",
        "The SDK and this command read the credential from EDGESCHED_CREDENTIAL.",
        "Over MQTT, through any agent:",
        f"  mosquitto_sub -h {split_address(door.address)[0]} -p {door.mqtt_port} \\",
        f"    -u {service.name} -P {login['password']} \\",
        f"    -t 'edgesched/v1/{status.mesh}/results/{service.name}/#'",
        f"Tasks go to the topic edgesched/v1/{status.mesh}/submit/{service.name}",
    ]
    return [terminal.plain(line) for line in lines]


@command.command("list")
@client_options
def list_services(client: Client) -> None:
    """List services."""
    services = client.ask(ListServices(), list[ServiceView])
    if client.as_json:
        terminal.show_json(services)
    elif not services:
        terminal.remark("No services. `edgesched service add NAME` adds one.")
    else:
        terminal.show(table(_COLUMNS, [_row(service) for service in services]))


def _row(service: ServiceView) -> list[Cell]:
    state = terminal.state_text("revoked" if service.revoked else "active")
    return [service.name, service.account, ",".join(service.allow) or "-", state]


@command.command("revoke")
@click.argument("name", type=word)
@client_options
def revoke(client: Client, name: str) -> None:
    """Shut out a service's password and credential for good."""
    service = client.ask(RevokeService(name), ServiceView)
    if client.as_json:
        terminal.show_json(service)
    else:
        terminal.say(f"Revoked {service.name}")
