"""The broker and etcd: whether they answer, and take this node's certificate and password."""

import asyncio
import contextlib
import http.client
import importlib.util
import secrets
import socket
import ssl
from functools import partial
from pathlib import Path

import aiomqtt
import msgspec
from aiomqtt.exceptions import MqttConnectError

from edgesched._limits import KIB
from edgesched_agent.broker.mosquitto import find_mosquitto
from edgesched_agent.broker.rules import topic_prefix
from edgesched_agent.capacity.sensors import threaded
from edgesched_agent.doctor.box import Box
from edgesched_agent.doctor.finding import Finding, failure, ok, warning
from edgesched_agent.settings import DEFAULT_MESH, Server

_ANSWER_S = 3.0
_WRONG_NAME = (62, 64)  # OpenSSL's codes, for a host name and for an IP address
_WRONG_TIME = (9, 10)


class _Health(msgspec.Struct):
    health: str


async def check_broker(box: Box) -> list[Finding]:
    settings = box.settings
    if (server := settings.broker) is None:
        if mosquitto := find_mosquitto():
            return [ok(f"as coordinator, this node runs {mosquitto}")]
        return [ok("as coordinator, this node runs the built-in broker; Mosquitto, if installed, is faster")]
    if skipped := box.out_of_bounds(server.host):
        return [skipped]
    try:
        context = _context(server, settings.broker_ca)
        password = _password(settings.broker_password_file)
    except (OSError, ValueError):
        return [_bad_files(server)]
    try:
        await threaded(partial(_shake_hands, server, context))()
    except OSError as error:
        return [_unreached(server, error, "--broker")]
    return [await _log_in(box, server, context, password)]


def _password(path: Path | None) -> str | None:
    return path.read_text("utf-8-sig").rstrip("\r\n") if path else None


def _shake_hands(server: Server, context: ssl.SSLContext | None) -> None:
    """aiomqtt keeps only the text of such errors."""
    with socket.create_connection((server.host, server.port), _ANSWER_S) as connection:
        if context:
            context.wrap_socket(connection, server_hostname=server.host).close()


async def _log_in(box: Box, server: Server, context: ssl.SSLContext | None, password: str | None) -> Finding:
    prefix = topic_prefix(box.token.mesh if box.token else box.settings.mesh or DEFAULT_MESH)
    mark, user = secrets.token_hex(8), repr(server.user) if server.user else "a client with no user"
    topic = f"{prefix}doctor/{mark}"  # which no agent or service reads
    client = aiomqtt.Client(
        server.host,
        server.port,
        username=server.user,
        password=password,
        identifier=f"doctor{mark}",
        tls_context=context,
        timeout=_ANSWER_S,
    )
    try:
        async with client:
            with contextlib.suppress(TimeoutError, aiomqtt.MqttError):
                async with asyncio.timeout(_ANSWER_S):
                    await client.subscribe(topic)
                    await client.publish(topic)
                    await anext(client.messages)
                    return ok(f"{server} lets {user} in, and passes its messages")
    except MqttConnectError as error:
        fix = "Check the user in --broker, and the password in --broker-password-file"
        return failure(f"{server} refuses the login of {user}: {error}", fix)
    except aiomqtt.MqttError as error:
        fix = "Check the port, and that --broker starts with mqtts:// if the port has TLS"
        return failure(f"{server} does not answer as an MQTT broker: {error}", fix)
    fix = "Give the broker the rules that `edgesched service acl` prints"
    return failure(f"the ACL of {server} keeps {user} from the topics under {prefix}", fix)


async def check_etcd(box: Box) -> list[Finding]:
    if not (servers := box.settings.etcd):
        return []
    findings = await asyncio.gather(*(threaded(partial(_check_member, box, one))() for one in servers))
    if any(finding.level == "ok" for finding in findings):  # so there is a quorum, and agents move on to it
        findings = [warning(one.message, one.fix) if one.fix else one for one in findings]
    if importlib.util.find_spec("aetcd") is None:
        findings.append(failure("etcd's client library is missing", "Run `pip install 'edgesched[etcd]'`"))
    return findings


def _check_member(box: Box, server: Server) -> Finding:
    settings = box.settings
    if skipped := box.out_of_bounds(server.host):
        return skipped
    try:
        context = _context(server, settings.etcd_ca)
        if context and settings.etcd_cert:
            context.load_cert_chain(settings.etcd_cert, settings.etcd_key, password="")
    except OSError:
        return _bad_files(server)
    connect = partial(http.client.HTTPSConnection, context=context) if context else http.client.HTTPConnection
    try:
        with contextlib.closing(connect(server.host, server.port, timeout=_ANSWER_S)) as connection:
            connection.request("GET", "/health")
            answer = msgspec.json.decode(connection.getresponse().read(4 * KIB), type=_Health)
    except (http.client.HTTPException, msgspec.DecodeError, ConnectionResetError):
        fix = "Give etcd's client port, usually 2379; with TLS, https:// and any --etcd-cert that it wants"
        return failure(f"{server} does not answer as etcd", fix)
    except OSError as error:
        return _unreached(server, error, "--etcd")
    if answer.health != "true":
        fix = "Start etcd's other members; `etcdctl alarm list` shows whether its quota is spent"
        return failure(f"etcd at {server} has no quorum, or has raised an alarm", fix)
    return ok(f"etcd at {server} is healthy")


def _context(server: Server, authority: Path | None) -> ssl.SSLContext | None:
    return ssl.create_default_context(cafile=authority) if server.tls else None


def _bad_files(server: Server) -> Finding:
    return failure(f"{server} was not contacted, as a file for it cannot be used", "Mend that file first")


def _unreached(server: Server, error: OSError, flag: str) -> Finding:
    if isinstance(error, ssl.SSLCertVerificationError):
        fix = f"Give {flag}-ca the authority that signed it"
        if error.verify_code in _WRONG_NAME:
            fix = f"In {flag}, use a name that the certificate has"
        elif error.verify_code in _WRONG_TIME:
            fix = "Renew it, or check this box's clock"
        return failure(f"the certificate of {server} is not trusted: {error.verify_message}", fix)
    if isinstance(error, ssl.SSLError):
        wants_one = "ALERT" in str(error.reason) and flag == "--etcd"
        fix = "Give an --etcd-cert that it trusts" if wants_one else f"Check the scheme and port in {flag}"
        return failure(f"TLS with {server} failed: {error.reason or error}", fix)
    if isinstance(error, socket.gaierror):
        return failure(
            f"cannot look up {server.host}: {error.strerror}", f"Check the name in {flag}, and DNS"
        )
    cause = f"no answer in {_ANSWER_S:g} s" if isinstance(error, TimeoutError) else error.strerror or error
    return failure(f"cannot reach {server}: {cause}", f"Start it, and check {flag} and the firewalls between")
