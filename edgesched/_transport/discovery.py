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
_MOST_KNOWN = 4096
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
    """Reports each agent of any mesh, but for our own, when it appears and when its addresses change.

    `on_gone` follows a goodbye, or minutes of silence. An error in a callback ends `run`.
    """

    def __init__(
        self,
        bind: str,
        on_seen: Callable[[Announcement], None],
        on_gone: Callable[[Announcement], None] | None = None,
    ) -> None:
        self._bind = bind
        self._on_seen = on_seen
        self._on_gone = on_gone
        self._inbox = _Inbox()
        self._known: dict[str, tuple[Announcement, float]] = {}  # by instance, with the time it expires
        self._endpoint: _Endpoint | None = None
        self._own: Announcement | None = None
        self._problem = ""

    async def run(self, own: Callable[[], Announcement] | None = None) -> None:
        """Browse, and announce own() if given, until cancelled."""
        next_poll = 0.0
        try:
            while True:
                if time.monotonic() >= next_poll:
                    self._own = own() if own else None
                    await self._follow_interfaces()
                    repeat_s = self._endpoint.send_due(self._own) if self._endpoint else _POLL_S
                    next_poll = time.monotonic() + min(repeat_s, _POLL_S)
                    self._expire()
                self._read_inbox()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(next_poll - time.monotonic()):
                        await self._inbox.filled.wait()
        finally:
            await self._close(goodbye=True)

    async def _follow_interfaces(self) -> None:
        try:
            hosts = multicast_hosts(self._bind)
            if self._endpoint and self._endpoint.hosts == hosts:
                return
            await self._close(goodbye=False)
            if not hosts:
                raise OSError(f"no interface for {self._bind} is up with an IPv4 address")
            self._endpoint = _Endpoint(hosts, self._inbox)
            await self._endpoint.start()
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

    def _read_inbox(self) -> None:
        for instance, record in self._inbox.take().items():
            announcement = _parse(record.text)
            if announcement is None or (self._own and announcement.boot == self._own.boot):
                continue
            known, _ = self._known.get(instance, (None, 0.0))
            if record.ttl == 0:
                self._forget(instance)
            elif known or len(self._known) < _MOST_KNOWN:
                self._known[instance] = (announcement, time.monotonic() + min(record.ttl, _TTL_S))
                if announcement != known:
                    self._on_seen(announcement)

    def _expire(self) -> None:
        now = time.monotonic()
        for instance in [instance for instance, (_, expiry) in self._known.items() if expiry <= now]:
            self._forget(instance)

    def _forget(self, instance: str) -> None:
        announcement, _ = self._known.pop(instance, (None, 0.0))
        if announcement and self._on_gone:
            self._on_gone(announcement)


class _Inbox(RecordUpdateListener):
    """The latest TXT record of each instance. It holds a whole announcement, so none is half heard."""

    def __init__(self) -> None:
        super().__init__()
        self.filled = asyncio.Event()
        self._records: dict[str, DNSText] = {}

    def async_update_records(self, zc: Zeroconf, now: float, records: list[RecordUpdate]) -> None:
        for update in records:
            record = update.new
            # A record that is its own update has only left zeroconf's cache.
            if isinstance(record, DNSText) and record is not update.old and record.key.endswith(SERVICE):
                self._records[record.key] = record
                self.filled.set()

    def take(self) -> dict[str, DNSText]:
        records, self._records = self._records, {}
        self.filled.clear()
        return records


class _Endpoint:
    """zeroconf on one fixed set of interfaces."""

    def __init__(self, hosts: tuple[str, ...], inbox: _Inbox) -> None:
        self.hosts = hosts
        with contextlib.ExitStack() as on_error:
            listener = on_error.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
            join_group(listener, hosts)
            self._owner = AsyncZeroconf(interfaces=list(hosts))
            on_error.pop_all()
        self._zeroconf = self._owner.zeroconf
        # zeroconf's own listener takes unicast from anywhere, and multicast from every interface on which
        # any program has joined the group. It has not been read yet, so it can still be swapped.
        # zeroconf has no public way to be given a socket.
        engine = self._zeroconf.engine
        assert engine._listen_socket is not None
        engine._listen_socket.close()
        engine._listen_socket = listener
        self._zeroconf.async_add_listener(inbox, None)
        self._announced: Announcement | None = None
        self._repeats = 0
        self._next_repeat = 0.0

    async def start(self) -> None:
        await self._zeroconf.async_wait_for_start()

    def send_due(self, own: Announcement | None) -> float:
        """Send whatever is due. Returns the seconds until more is."""
        now = time.monotonic()
        if own != self._announced:
            self._announced = own
            self._repeats, self._next_repeat = 0, now
            # The name is unique by its boot, so the usual second of probing for it is skipped.
            self._zeroconf.registry.async_remove(self._zeroconf.registry.async_get_service_infos())
            if own:
                self._zeroconf.registry.async_add(_service_info(own))
        if now >= self._next_repeat:
            if self._repeats < _QUESTIONS:
                self._ask(urgent=self._repeats == 0)
            for info in self._zeroconf.registry.async_get_service_infos():
                self._zeroconf.async_send(self._zeroconf.generate_service_broadcast(info, None))
            self._next_repeat = now + min(_FIRST_REPEAT_S * 2 ** min(self._repeats, 16), _LAST_REPEAT_S)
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
            for known in self._zeroconf.cache.get_all_by_details(SERVICE, _TYPE_PTR, _CLASS_IN):
                query.add_answer_at_time(known, now_ms)
        self._zeroconf.async_send(query)

    async def close(self, goodbye: bool) -> None:
        # Taking the goodbye here spares the 250 ms over which zeroconf would repeat it.
        unregistering = self._zeroconf.generate_unregister_all_services()
        if unregistering and goodbye:
            self._zeroconf.async_send(unregistering)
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
            entry, text = text[1 : 1 + text[0]], text[1 + text[0] :]
            key, _, value = entry.decode("ascii").partition("=")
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
