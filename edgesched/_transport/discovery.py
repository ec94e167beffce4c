"""Finding agents by mDNS. It supplies addresses to try, never liveness or identity."""

import asyncio
import contextlib
import hashlib
import ipaddress
import logging
import secrets
import socket
import time
from collections.abc import Callable

from msgspec import Struct
from zeroconf import (  # type: ignore[attr-defined]  # its __all__ omits the record types
    DNSOutgoing,
    DNSPointer,
    DNSQuestion,
    DNSText,
    RecordUpdate,
    RecordUpdateListener,
    ServiceInfo,
    Zeroconf,
    current_time_millis,
)
from zeroconf.asyncio import AsyncZeroconf

from edgesched._text import is_name
from edgesched._transport.addresses import interfaces, is_loopback, is_wildcard, split_address

log = logging.getLogger(__name__)

SERVICE = "_edgesched._tcp.local."

_POLL_S = 3.0
# An agent repeats its announcement, ever more rarely, so that networks that come together find each other.
_FIRST_REPEAT_S = 1.0
_LAST_REPEAT_S = 64.0
_QUESTIONS = 4  # as many repeats also ask who is there
_TTL_S = 240
_ADDRESSES = 32

GROUP = "224.0.0.251"
PORT = 5353
_IP_MULTICAST_ALL = 49
_QUERY, _TYPE_PTR, _CLASS_IN = 0, 12, 1


class Announcement(Struct, frozen=True):
    mesh: str
    fingerprint: str
    name: str
    boot: str
    addresses: tuple[str, ...]  # "host:port", sorted


class Discovery:
    """Reports each announcement that it hears, of any mesh, but for our own. Agents repeat theirs.

    An error in `on_seen` ends `run`.
    """

    def __init__(self, bind: str, on_seen: Callable[[Announcement], None]) -> None:
        self._bind = bind
        self._on_seen = on_seen
        self._inbox = _Inbox()
        self._endpoint: _Endpoint | None = None
        self._problem = ""

    async def run(self, own: Callable[[], Announcement] | None = None) -> None:
        """Browse, and announce own() if given, until cancelled."""
        try:
            while True:
                ours = own() if own else None
                await self._follow_interfaces()
                repeat_s = self._endpoint.send_due(ours) if self._endpoint else _POLL_S
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(repeat_s, _POLL_S)):
                        await self._listen(ours)
        finally:
            await self._close(goodbye=True)

    async def _listen(self, ours: Announcement | None) -> None:
        while True:
            seen = _parse(await self._inbox.texts.get())
            if seen and not (ours and seen.boot == ours.boot):
                self._on_seen(seen)

    async def _follow_interfaces(self) -> None:
        try:
            hosts = multicast_hosts(self._bind)
            if self._endpoint and self._endpoint.hosts == hosts:
                return
            await self._close(goodbye=False)
            if not hosts:
                raise OSError(f"no interface for {self._bind} is up with an IPv4 address")
            self._endpoint = _Endpoint(hosts, self._inbox)
            await self._endpoint.zeroconf.async_wait_for_start()
        except OSError as error:
            await self._close(goodbye=False)
            if str(error) != self._problem:
                log.warning(
                    "mDNS is not working, and will be tried again; --peer works without it: %s", error
                )
            self._problem = str(error)
        else:
            self._problem = ""

    async def _close(self, goodbye: bool) -> None:
        endpoint, self._endpoint = self._endpoint, None
        if endpoint:
            await endpoint.close(goodbye)


class _Inbox(RecordUpdateListener):
    """Takes the TXT records. Each holds a whole announcement, so none is half heard."""

    def __init__(self) -> None:
        super().__init__()
        self.texts: asyncio.Queue[bytes] = asyncio.Queue()

    def async_update_records(self, zc: Zeroconf, now: float, records: list[RecordUpdate]) -> None:
        for update in records:
            record = update.new
            # A goodbye has expired, and a record that is its own update has only left zeroconf's cache.
            is_live = not record.is_expired(now) and record is not update.old
            if is_live and isinstance(record, DNSText) and record.key.endswith(SERVICE):
                self.texts.put_nowait(record.text)


class _Endpoint:
    """zeroconf on one fixed set of interfaces."""

    def __init__(self, hosts: tuple[str, ...], inbox: _Inbox) -> None:
        self.hosts = hosts
        with contextlib.ExitStack() as on_error:
            listener = on_error.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
            join_group(listener, hosts)
            self._owner = AsyncZeroconf(interfaces=list(hosts))
            on_error.pop_all()
        self.zeroconf = self._owner.zeroconf
        # zeroconf's own listener takes unicast from anywhere, and multicast from every interface on which
        # any program has joined the group. It has not been read yet, so it can still be swapped.
        # zeroconf has no public way to be given a socket.
        engine = self.zeroconf.engine
        assert engine._listen_socket is not None
        engine._listen_socket.close()
        engine._listen_socket = listener
        self.zeroconf.async_add_listener(inbox, None)
        self._announced: Announcement | None = None
        self._repeats = 0
        self._next_repeat = 0.0

    def send_due(self, own: Announcement | None) -> float:
        """Send whatever is due. Returns the seconds until more is."""
        now = time.monotonic()
        if own != self._announced:
            self._announced = own
            self._repeats, self._next_repeat = 0, now
            # The name is unique by its boot, so the usual second of probing for it is skipped.
            self.zeroconf.registry.async_remove(self.zeroconf.registry.async_get_service_infos())
            if own:
                self.zeroconf.registry.async_add(_service_info(own))
        if now >= self._next_repeat:
            if own is None:  # it browses only while it needs an answer, and what it has heard may be stale
                self._ask(urgent=True)
            elif self._repeats < _QUESTIONS:
                self._ask(urgent=self._repeats == 0)
            for info in self.zeroconf.registry.async_get_service_infos():
                self.zeroconf.async_send(self.zeroconf.generate_service_broadcast(info, None))
            longest_s = _LAST_REPEAT_S if own else _POLL_S
            self._next_repeat = now + min(_FIRST_REPEAT_S * 2 ** min(self._repeats, 16), longest_s)
            self._repeats += 1
        return self._next_repeat - now

    def _ask(self, urgent: bool) -> None:
        query = DNSOutgoing(_QUERY)
        query.add_question(DNSQuestion(SERVICE, _TYPE_PTR, _CLASS_IN))
        if urgent:
            # Peers hold back an answer for up to 1.2 s, and ignore a query identical to a recent one. A
            # probe for a fresh name is spared both (RFC 6762, section 6).
            fresh_name = f"{secrets.token_hex(8)}.{SERVICE}"
            query.add_authorative_answer(DNSPointer(SERVICE, _TYPE_PTR, _CLASS_IN, _TTL_S, fresh_name))
        else:
            now_ms = current_time_millis()
            for known in self.zeroconf.cache.get_all_by_details(SERVICE, _TYPE_PTR, _CLASS_IN):
                query.add_answer_at_time(known, now_ms)
        self.zeroconf.async_send(query)

    async def close(self, goodbye: bool) -> None:
        # Taking the goodbye here spares the 250 ms over which zeroconf would repeat it.
        unregistering = self.zeroconf.generate_unregister_all_services()
        if unregistering and goodbye:
            self.zeroconf.async_send(unregistering)
        await self._owner.async_close()


def multicast_hosts(bind: str) -> tuple[str, ...]:
    """One IPv4 address for each interface that `bind` covers."""
    if is_loopback(bind):
        return ("127.0.0.1",) if any("127.0.0.1" in hosts for hosts in interfaces().values()) else ()
    covered = [hosts for hosts in interfaces().values() if is_wildcard(bind) or bind in hosts]
    by_interface = [[host for host in hosts if ":" not in host] for hosts in covered]
    return tuple(sorted({bind if bind in hosts else hosts[0] for hosts in by_interface if hosts}))


def join_group(listener: socket.socket, hosts: tuple[str, ...]) -> None:
    """Hear the mDNS group on these interfaces, and nothing else."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    try:
        listener.setsockopt(socket.IPPROTO_IP, _IP_MULTICAST_ALL, 0)
    except OSError as error:  # sandboxed kernels lack it
        log.info("mDNS may also hear other interfaces than those of %s: %s", ", ".join(hosts), error)
    listener.bind((GROUP, PORT))
    refusals = {}
    for host in hosts:
        try:
            membership = socket.inet_aton(GROUP) + socket.inet_aton(host)
            listener.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
        except OSError as error:
            refusals[host] = f"cannot join the multicast group on {host}: {error}"
    if len(refusals) == len(hosts):
        raise OSError(refusals[hosts[0]])
    for refusal in refusals.values():
        log.warning("mDNS %s", refusal)


def _service_info(own: Announcement) -> ServiceInfo:
    label = f"{own.name[:40].replace('.', '-')}-{hashlib.sha256(own.boot.encode()).hexdigest()[:16]}"
    addresses = own.addresses[:_ADDRESSES]
    properties = {"mesh": own.mesh, "fingerprint": own.fingerprint, "name": own.name, "boot": own.boot}
    properties |= {f"address{number}": address for number, address in enumerate(addresses)}
    # The SRV and A records are only for other tools, such as avahi-browse.
    endpoints = [split_address(address) for address in addresses]
    packed = []
    for host, _ in endpoints:
        with contextlib.suppress(ipaddress.AddressValueError):
            packed.append(ipaddress.IPv4Address(host).packed)
    return ServiceInfo(
        SERVICE,
        f"{label}.{SERVICE}",
        port=endpoints[0][1] if endpoints else 0,
        properties=properties,
        server=f"{label}.local.",
        addresses=packed,
        other_ttl=_TTL_S,
    )


def _parse(text: bytes) -> Announcement | None:
    """Anyone on the network may have written this. None if it is not an announcement."""
    fields = {}
    try:
        while text:
            field, text = text[1 : 1 + text[0]], text[1 + text[0] :]
            key, _, value = field.decode("ascii").partition("=")
            fields[key] = value
        addresses = sorted({value for key, value in fields.items() if key.startswith("address")})
        for address in addresses:
            split_address(address)
        announcement = Announcement(
            fields["mesh"],
            fields["fingerprint"],
            fields["name"],
            fields["boot"],
            tuple(addresses[:_ADDRESSES]),
        )
    except (ValueError, KeyError) as error:
        log.debug("ignoring a malformed mDNS record: %r", error)
        return None
    printable = all(value.isprintable() for value in fields.values())
    return announcement if printable and is_name(announcement.mesh) and is_name(announcement.name) else None
