"""Whether the agent can listen where its settings say."""

import contextlib
import errno
import socket

import psutil

from edgesched_agent.config.settings import Settings
from edgesched_agent.ops.doctor.context import CheckContext
from edgesched_agent.ops.doctor.finding import Finding, failure, ok


def check_ports(context: CheckContext) -> list[Finding]:
    settings = context.settings
    wanted = {
        "--port": (settings.port, Settings.port),
        "--mqtt-port": (None if settings.broker else settings.mqtt_port, Settings.mqtt_port),
        "--http-port": (settings.http_port, None),
    }
    listeners = [one for one in psutil.net_connections("tcp") if one.status == psutil.CONN_LISTEN]
    holders = {one.laddr[1]: one.pid for one in listeners if one.laddr}
    own = sorted({one.laddr[1] for one in listeners if one.laddr and context.pid and one.pid == context.pid})
    findings = [ok(f"the running agent listens on {', '.join(map(str, own))}")] if own else []
    for flag, (port, default) in wanted.items():
        # A running agent that is not on a default port was told otherwise.
        if port is None or port in own or (context.pid and port in (0, default)):
            continue
        try:
            _try_binding(settings.bind, port)
        except OSError as error:
            findings.append(_refusal(error, settings.bind, port, flag, holders.get(port)))
            if error.errno == errno.EADDRNOTAVAIL:
                break
        else:
            findings.append(ok(f"{flag} {port} is free" if port else f"{flag} 0 picks a free port"))
    return findings


def _try_binding(host: str, port: int) -> None:
    """It does not listen, so an agent that starts at this moment still gets the port."""
    with socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        trial.bind((host, port))


def _refusal(error: OSError, host: str, port: int, flag: str, pid: int | None) -> Finding:
    if error.errno == errno.EADDRNOTAVAIL:
        fix = "Give --bind one that `ip address` lists, or leave it out"
        return failure(f"this box does not have the address {host}", fix)
    if error.errno != errno.EADDRINUSE:
        return failure(f"cannot listen on {host}:{port}: {error.strerror}", f"Choose a {flag} above 1023")
    holder = "another user's program, which `sudo edgesched doctor` can name"
    if pid:
        with contextlib.suppress(psutil.Error):
            holder = f"{psutil.Process(pid).name()} (pid {pid})"
    fix = f"Stop that program, or choose another {flag} (0 picks a free one)"
    if flag == "--mqtt-port":
        fix += ". If it is the site's broker, --broker uses it"
    return failure(f"port {port} is in use by {holder}", fix)
