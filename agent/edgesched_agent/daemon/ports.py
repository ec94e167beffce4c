"""The ports that an agent listens on."""

import errno
import socket
from contextlib import ExitStack
from typing import NamedTuple

from edgesched._protocol.wire import Addresses
from edgesched._transport.addresses import join_address, local_hosts
from edgesched_agent.config.settings import AgentError, Settings

_OTHER_USERS = {"--mqtt-port": " or an MQTT broker", "--http-port": " or a web server"}


class Ports(NamedTuple):
    link: socket.socket
    mqtt: socket.socket | None
    http: socket.socket | None


def open_ports(settings: Settings, stack: ExitStack) -> Ports:
    """They close with the stack. Raises AgentError."""

    def listen(port: int, flag: str) -> socket.socket:
        try:
            return stack.enter_context(socket.create_server((settings.bind, port), backlog=1024))
        except OSError as error:
            raise AgentError(f"cannot listen on {settings.bind}:{port}: {_advice(error, flag)}") from None

    return Ports(
        listen(settings.port, "--port"),
        None if settings.broker else listen(settings.mqtt_port, "--mqtt-port"),
        None if settings.http_port is None else listen(settings.http_port, "--http-port"),
    )


def current_addresses(bind: str, port: int) -> Addresses:
    return tuple(sorted(join_address(host, port) for host in local_hosts(bind)))


def _advice(error: OSError, flag: str) -> str:
    if error.errno == errno.EADDRINUSE:
        holder = "Another agent" + _OTHER_USERS.get(flag, "")
        return f"the port is in use. {holder} may have it; choose another with {flag} (0 picks a free one)"
    if error.errno == errno.EADDRNOTAVAIL:
        return "this box does not have that address; check --bind"
    return f"{errno.errorcode.get(error.errno or 0, error)}; choose another {flag}"
