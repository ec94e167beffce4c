"""Network addresses as users write them, and this host's own."""

import ipaddress
import re
import socket

from edgesched._text import quoted

DEFAULT_PORT = 7420

_HOST_NAME = re.compile(r"(?=.{1,254}$)([A-Za-z0-9_-]{1,63}\.)*[A-Za-z0-9_-]{1,63}\.?")
_BRACKETED = re.compile(r"\[([^\]]*)\](?::(.*))?")


def split_address(text: str, default_port: int = DEFAULT_PORT) -> tuple[str, int]:
    """Read HOST, HOST:PORT or [IPV6]:PORT."""
    port: str | None
    if "://" in text:
        raise ValueError(f"address {quoted(text)} is a URL; write HOST or HOST:PORT")
    if text.startswith("[") or text.count(":") > 1:
        parts = _BRACKETED.fullmatch(text)
        host, port = (parts[1], parts[2]) if parts else (text, None)
        if not isinstance(_ip(host), ipaddress.IPv6Address):
            raise ValueError(f"address {quoted(text)} is not a valid IPv6 address; write one as [HOST]:PORT")
    else:
        host, colon, rest = text.partition(":")
        port = rest if colon else None
        if not host:
            raise ValueError(f"address {quoted(text)} has no host; write HOST or HOST:PORT")
        if not _HOST_NAME.fullmatch(host):
            raise ValueError(f"address {quoted(text)}: {quoted(host)} is not a host name or an IP address")
    if port is None:
        return host, default_port
    if not (re.fullmatch(r"[0-9]{1,5}", port) and 1 <= int(port) <= 65535):
        raise ValueError(f"address {quoted(text)}: the port must be a number from 1 to 65535")
    return host, int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Judged by the text alone: no name is looked up."""
    address = _ip(host)
    if address is None:
        return host.lower().removesuffix(".") == "localhost"
    mapped = address.ipv4_mapped if isinstance(address, ipaddress.IPv6Address) else None
    return (mapped or address).is_loopback


def is_wildcard(host: str) -> bool:
    """Whether binding to it means every interface."""
    address = _ip(host)
    return address is not None and address.is_unspecified


def local_hosts(bind: str) -> tuple[str, ...]:
    """Where others may reach a server that is bound to `bind`."""
    if not is_wildcard(bind):
        return (bind,)
    hosts = {host for hosts in interfaces().values() for host in hosts}
    return tuple(sorted(host for host in hosts if ":" not in host and not is_loopback(host))) or (
        "127.0.0.1",
    )


def interfaces() -> dict[str, list[str]]:
    """The IP addresses of each interface that is up."""
    import psutil

    down = {name for name, state in psutil.net_if_stats().items() if not state.isup}
    return {
        name: [one.address for one in found if one.family in (socket.AF_INET, socket.AF_INET6)]
        for name, found in psutil.net_if_addrs().items()
        if name not in down
    }


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
