"""Whether mDNS gets out of this box and back in, and which agents it finds."""

import asyncio
import contextlib
import ipaddress
import secrets
import socket
import time
from collections.abc import Iterator, Sequence

import psutil
from zeroconf import DNSOutgoing, DNSQuestion  # type: ignore[attr-defined]  # its __all__ omits them

from edgesched._transport import discovery
from edgesched._transport.addresses import is_loopback, is_wildcard, split_address
from edgesched._transport.discovery import GROUP, PORT, SERVICE, Announcement, Discovery
from edgesched_agent.ops.doctor.context import CheckContext
from edgesched_agent.ops.doctor.finding import Finding, failure, ok, warning

_BROWSE_S = 1.5  # an agent holds back an answer for up to 1.2 s
_ECHO_S = 1.0
_QUERY, _TYPE_TXT, _CLASS_IN = 0, 16, 1
_OPEN_IT = (
    f"Allow UDP port {PORT} to and from {GROUP} (`sudo ufw allow {PORT}/udp`, or "
    "`sudo firewall-cmd --add-service=mdns`), or name another agent with --peer HOST"
)


async def browse(context: CheckContext) -> list[Announcement]:
    """The agents of any mesh, but for this folder's own. It asks, and announces nothing."""
    seen: dict[str, Announcement] = {}
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_BROWSE_S):
            await Discovery(context.settings.bind, lambda one: seen.update({one.boot: one})).run()
    if not (context.pid and context.identity and context.contact):
        return list(seen.values())
    own = context.identity.name, _ports(context.contact.addresses)
    return [one for one in seen.values() if (one.name, _ports(one.addresses)) != own]


def _ports(addresses: Sequence[str]) -> set[int]:
    return {split_address(address)[1] for address in addresses}


def check_multicast(context: CheckContext) -> list[Finding]:
    settings, seen = context.settings, context.seen
    hosts = discovery.multicast_hosts(settings.bind)
    if is_wildcard(settings.bind):
        hosts = tuple(host for host in hosts if not is_loopback(host))
    if not hosts:
        problem = f"no network interface for {settings.bind} is up with an IPv4 address"
        return [warning(problem, "Connect this box; the agent finds the others once it has an address")]
    faults = {host: fault for host in hosts if (fault := _echo_fault(host))}
    fatal = len(faults) == len(hosts) and not (settings.peers or settings.etcd)
    findings = [
        (failure if fatal else warning)(f"multicast is blocked on {host}: {fault}", _OPEN_IT)
        for host, fault in faults.items()
    ]
    if not (working := ", ".join(host for host in hosts if host not in faults)):
        return findings
    if seen:
        others = "another agent" if len(seen) == 1 else f"{len(seen)} other agents"
        return [*findings, ok(f"mDNS works on {working}, and finds {others}")]
    if neighbour := next(_neighbours(context), None):
        problem = f"mDNS does not find the agent at {neighbour}: it is down, or the network blocks multicast"
        fix = "If it is up, turn off client isolation or IGMP snooping on the switch or Wi-Fi, or use --peer"
        return [*findings, warning(problem, fix)]
    passes = f"this box lets mDNS through on {working}, and no other agent answers"
    if settings.token and not settings.peers and not context.identity:
        fix = "If the mesh is running, the network between blocks multicast: name an agent with --peer HOST"
        return [*findings, warning(passes, fix)]
    return [*findings, ok(passes)]


def _echo_fault(host: str) -> str | None:
    """The kernel hands a copy of what is sent back to this box, through its firewall both ways."""
    query = DNSOutgoing(_QUERY)
    query.add_question(DNSQuestion(f"{secrets.token_hex(8)}.{SERVICE}", _TYPE_TXT, _CLASS_IN))
    packet = query.packets()[0]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as line:
        try:
            discovery.join_group(line, (host,))
        except OSError as error:
            return f"cannot listen on UDP port {PORT}: {error.strerror or error}"
        try:
            line.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(host))
            line.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, 255)  # as RFC 6762 asks
            line.sendto(packet, (GROUP, PORT))
        except PermissionError:
            return "this box's firewall drops mDNS on its way out"
        except OSError as error:
            return f"cannot send: {error.strerror}"
        give_up_at = time.monotonic() + _ECHO_S
        with contextlib.suppress(TimeoutError):
            while (left_s := give_up_at - time.monotonic()) > 0:
                line.settimeout(left_s)
                if line.recv(len(packet)) == packet:
                    return None
    return "this box's firewall drops mDNS on its way in"


def _neighbours(context: CheckContext) -> Iterator[str]:
    """The known agents that share a subnet with this box, and so should be heard."""
    subnets = [
        ipaddress.ip_network(f"{one.address}/{one.netmask}", strict=False)
        for interface in psutil.net_if_addrs().values()
        for one in interface
        if one.family == socket.AF_INET and one.netmask
    ]
    remembered = [address for peer in context.contact.peers for address in peer] if context.contact else []
    for address in (*context.settings.peers, *remembered):
        with contextlib.suppress(ValueError):  # a host name
            if any(ipaddress.ip_address(split_address(address)[0]) in subnet for subnet in subnets):
                yield address
