"""`edgesched service`."""

import secrets
import shlex
from typing import get_args

import click
import msgspec
from rich.text import Text

from edgesched._protocol.records import DEFAULT_ACCOUNT, Right, Service
from edgesched._protocol.views import ServiceView, StatusView
from edgesched._protocol.wire import AddService, ChangeRights, GetStatus, ListServices, RevokeService
from edgesched._sdk.connection import Connection
from edgesched._security.local_names import is_local
from edgesched._text import quoted, suggestion
from edgesched._transport.addresses import is_loopback, split_address
from edgesched_agent.cli import terminal
from edgesched_agent.cli.client import Client, client_options, warn_if_unlisted
from edgesched_agent.cli.commands.token import credential as new_credential
from edgesched_agent.cli.options import account_name, checked, plain_name, word
from edgesched_agent.cli.table import Column, table
from edgesched_agent.config.escaping import remark
from edgesched_agent.config.exits import BadInput
from edgesched_agent.config.stored_token import read_token
from edgesched_agent.config.values import Server, as_broker
from edgesched_agent.mqtt.broker.rules import emqx_acl, mosquitto_acl

_RIGHTS: tuple[Right, ...] = get_args(Right)
_COLUMNS = (Column("SERVICE"), Column("ACCOUNT"), Column("ALLOW"), Column("STATE"))
_ACL_FORMATS = {"mosquitto": mosquitto_acl, "emqx": emqx_acl}
_USUAL_USER = "edgesched"


@click.group("service")
def service() -> None:
    """Give services their credentials and rights; list and revoke them; print a broker's rules for them."""


service.add_command(new_credential)


@service.command("add")
@click.argument("name", type=plain_name)
@click.option(
    "--account",
    metavar="ACCOUNT",
    type=account_name,
    default=DEFAULT_ACCOUNT,
    help=f"The account of its tasks and data. Default: {DEFAULT_ACCOUNT}.",
)
@click.option(
    "--allow",
    metavar="RIGHT,...",
    multiple=True,
    help="Extra rights: source, to send OpenCL source; command, to run commands; monitor, to see "
    "every account on the status page and in metrics; or else plaintext, to log in from the network "
    "without TLS.",
)
@client_options
def add(client: Client, name: str, account: str, allow: tuple[str, ...]) -> None:
    """Add a service, and print its password and credential, once.

    Run this on a node: it needs the join token in the state folder.
    """
    from edgesched._security.certificates import mint
    from edgesched_agent.mqtt.broker.passwords import hash_password

    rights = _rights(allow, "--allow: ")
    target = client.target()
    if target.folder is None:
        raise BadInput("a credential cannot add services: run this on a node, with --state-dir")
    password, serial = secrets.token_hex(16), secrets.token_hex(16)
    credential = mint(read_token(target.folder), "service", name, serial)
    service = Service(name, account, rights, serial, hash_password(password))

    async def register(connection: Connection) -> tuple[StatusView, ServiceView]:
        # In this order, so that nothing can fail between adding a password and printing it.
        status = await connection.call(GetStatus(), StatusView)
        if (broker := _site_broker(status)) and broker.user == name:
            raise BadInput(f"the agents log in to the broker as {quoted(name)}; choose another name")
        if account != DEFAULT_ACCOUNT:
            await warn_if_unlisted(connection, account)
        return status, await connection.call(AddService(service), ServiceView)

    contact = target.contact()
    status, added = client.run(register)
    if contact and is_loopback(contact.bind):
        credential = msgspec.structs.replace(credential, loopback=True)
    login = {"username": name, "password": password, "credential": credential.text()}
    client.confirm(msgspec.structs.asdict(added) | login, *_welcome(service, login, status, target.node))


def _rights(allow: tuple[str, ...], where: str = "") -> tuple[Right, ...]:
    asked = ",".join(allow).lower().replace(",", " ").split()
    for right in asked:
        if right not in _RIGHTS:
            raise BadInput(f"{where}unknown right {quoted(right)}{suggestion(right, _RIGHTS)}")
    return tuple(right for right in _RIGHTS if right in asked)


def _site_broker(status: StatusView) -> Server | None:
    return as_broker(status.broker) if "://" in status.broker else None


def _welcome(service: Service, login: dict[str, str], status: StatusView, here: str | None) -> list[str]:
    if server := _site_broker(status):
        trust = " --cafile ca.pem" * server.tls
        way = [
            f"Over MQTT, once the broker at {server} has this user. For Mosquitto, put this line in its",
            "password file, in place of any other of that name, and reload it:",
            f"  {service.name}:{service.password_hash}",
            "Then:",
        ]
    else:
        nearest = min(
            status.nodes, key=lambda node: (not node.mqtt_port, node.state != "ready", node.name != here)
        )
        server = Server(split_address(nearest.address)[0], nearest.mqtt_port, nearest.tls)
        way, trust = ["Over MQTT, through any agent:"], " --cafile ca.pem"
        if is_loopback(server.host) and not server.tls:
            trust = ""
        elif not server.tls:
            way.append("  edgesched ca > ca.pem")
            if not is_local(server.host):
                way.append("  # No certificate names a public address. --insecure skips only that check.")
                trust += " --insecure"
    rights = f", allowed {' and '.join(service.rights)}" if service.rights else ""
    return [
        f"Added the service {service.name}, of account {service.account}{rights}.",
        "Its password and credential are shown only now.",
        "",
        *(f"{key + ':':<12}{value}" for key, value in login.items()),
        "",
        "The SDK and this command read the credential from EDGESCHED_CREDENTIAL.",
        *way,
        f"  mosquitto_sub -h {shlex.quote(server.host)} -p {server.port}{trust} \\",
        f"    -u {service.name} -P {login['password']} \\",
        f"    -t 'edgesched/v1/{status.mesh}/results/{service.name}/#'",
        f"Tasks go to the topic edgesched/v1/{status.mesh}/submit/{service.name}",
    ]


@service.command("list")
@client_options
def list_services(client: Client) -> None:
    """List services."""
    if_empty = "No services. `edgesched service add NAME` adds one."
    client.show(client.ask(ListServices(), list[ServiceView]), _service_lines, if_empty)


def _service_lines(services: list[ServiceView]) -> list[Text]:
    states = {False: terminal.state_text("active"), True: terminal.state_text("revoked")}
    rows = [(one.name, one.account, ",".join(one.allow) or "-", states[one.revoked]) for one in services]
    return table(_COLUMNS, rows)


@service.command("allow")
@click.argument("name", type=word)
@click.argument("rights", metavar="RIGHT...", nargs=-1, required=True)
@client_options
def allow_rights(client: Client, name: str, rights: tuple[str, ...]) -> None:
    """Give a service rights: source, command or monitor; or else plaintext."""
    _change_rights(client, ChangeRights(name, allow=_rights(rights)))


@service.command("deny")
@click.argument("name", type=word)
@click.argument("rights", metavar="RIGHT...", nargs=-1, required=True)
@client_options
def deny_rights(client: Client, name: str, rights: tuple[str, ...]) -> None:
    """Take rights from a service, on its open connections too. Its accepted tasks go on."""
    _change_rights(client, request := ChangeRights(name, deny=_rights(rights)))
    if "plaintext" in request.deny:
        remark("If its password has crossed the network in the clear, revoke the service and add it again.")


def _change_rights(client: Client, request: ChangeRights) -> None:
    if not (request.allow or request.deny):
        raise BadInput(f"name a right: {', '.join(_RIGHTS)}")
    changed = client.ask(request, ServiceView)
    rights = f"is allowed {' and '.join(changed.allow)}" if changed.allow else "has no extra rights"
    client.confirm(changed, f"The service {changed.name} {rights}.")


@service.command("revoke")
@click.argument("name", type=word)
@client_options
def revoke(client: Client, name: str) -> None:
    """Revoke a service's password and credential for good."""
    broker = _site_broker(client.ask(GetStatus(), StatusView))
    client.confirm(client.ask(RevokeService(name), ServiceView), f"Revoked {name}")
    if broker:
        remark(
            f"The mesh no longer reads its topics. Remove its user from the broker at {broker} too: until "
            "then it can stay connected there, and its password would work for a new service of that name."
        )


def _is_user(text: str) -> bool:
    return bool(text) and text.isprintable() and text == text.strip()


@service.command("acl")
@click.option(
    "--format",
    "form",
    type=click.Choice(list(_ACL_FORMATS), case_sensitive=False),
    default="mosquitto",
    help="The kind of broker. Default: mosquitto.",
)
@click.option(
    "--user",
    "users",
    metavar="USER",
    multiple=True,
    type=checked(_is_user, "printable, with no space at either end"),
    help=f"Whom agents log in as; may be repeated. Default: the coordinator's user, or {_USUAL_USER}.",
)
@click.option("--mesh", metavar="NAME", type=plain_name, help="The mesh's name. No agent is then asked.")
@client_options
def acl(client: Client, form: str, users: tuple[str, ...], mesh: str | None) -> None:
    """Print the access rules for the site's own broker.

    They hold for every service, so they need no change when one is added.
    """
    if mesh is None:
        status = client.ask(GetStatus(), StatusView)
        mesh, broker = status.mesh, _site_broker(status)
        if not users and broker and broker.user:
            users = (broker.user,)
    if not users:
        users = (_USUAL_USER,)
        remark(f"These rules are for agents that log in as {_USUAL_USER}; --user names another.")
    rules = _ACL_FORMATS[form](mesh, users)
    client.confirm({"format": form, "mesh": mesh, "users": users, "acl": rules}, *rules.splitlines())
