"""Real mDNS: on loopback, and between network namespaces where we may make them."""

import asyncio
import contextlib
import ctypes
import os
import secrets
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
import uvloop
from msgspec.structs import replace
from zeroconf import DNSIncoming, DNSOutgoing, DNSText

from edgesched._transport import discovery
from edgesched._transport.addresses import local_hosts
from edgesched._transport.discovery import SERVICE, Announcement, Discovery

GROUP = ("224.0.0.251", 5353)
MESH = f"test-{secrets.token_hex(4)}"  # other agents may be on this loopback
CLONE_NEWNET = 0x40000000


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(discovery, "_POLL_S", 0.02)


def announcement(name, *addresses):
    return Announcement(MESH, "f" * 64, name, secrets.token_hex(8), addresses or ("127.0.0.1:7420",))


class Peer:
    def __init__(self, own=None, bind="127.0.0.1"):
        self.own = own
        self.events = asyncio.Queue()
        self.known = set()
        self.discovery = Discovery(bind, self.note)

    def note(self, announcement):
        if announcement.mesh == MESH and announcement not in self.known:
            self.known.add(announcement)
            self.events.put_nowait(announcement)

    async def __aenter__(self):
        self.task = asyncio.create_task(self.discovery.run(self.own and (lambda: self.own)))
        await asyncio.sleep(0)  # its sockets are open after its first step
        return self

    async def __aexit__(self, *_):
        self.task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self.task


def run(scenario):
    uvloop.run(asyncio.wait_for(scenario(), 30))


def record(name, text=None, ttl_s=120):
    fields = [f"mesh={MESH}", "fingerprint=f", f"name={name}", f"boot={name}", "address0=10.0.0.1:1"]
    packet = DNSOutgoing(0x8400)
    text = b"".join(bytes([len(field)]) + field for field in (text or [field.encode() for field in fields]))
    packet.add_answer_at_time(DNSText(f"{secrets.token_hex(4)}.{SERVICE}", 16, 1, ttl_s, text), 0)
    return packet.packets()[0]


def group_socket(host):
    """Sends to the group, and hears it, on one interface."""
    udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    udp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    udp.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(host))
    udp.setsockopt(
        socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, socket.inet_aton(GROUP[0]) + socket.inet_aton(host)
    )
    udp.bind(GROUP)
    udp.setblocking(False)
    return udp


def test_agents_see_each_other_move_but_never_themselves():
    async def scenario():
        async with Peer(announcement("a.1", "10.0.0.1:1", "[fd00::1]:2")) as a:
            async with Peer(announcement("b")) as b:
                assert await a.events.get() == b.own
                assert await b.events.get() == a.own
                b.own = replace(b.own, addresses=("10.0.0.9:7420",))
                assert await a.events.get() == b.own
            assert b.events.empty()

    run(scenario)


def test_each_newcomers_first_question_is_answered(monkeypatch):
    monkeypatch.setattr(discovery, "_FIRST_REPEAT_S", 60)

    async def scenario():
        async with Peer() as witness, Peer(announcement("a")) as a:
            await witness.events.get()  # a's one announcement is past
            for _ in range(3):
                async with Peer() as client:
                    assert await client.events.get() == a.own

    run(scenario)


def test_malformed_records_are_ignored():
    good = [f"mesh={MESH}".encode(), b"fingerprint=f", b"boot=1"]
    packets = [
        b"\x00\x00\x84\x00\xff\xff" * 3,
        record("", good),
        record("", [*good, b"name=\xff"]),
        record("", [*good, b"name=a/b"]),
        record("", [*good, b"name=a", b"address0=host:port"]),
        record("", [*good, b"name=a", b"boot=\x1b[2J"]),
        record("leaving", ttl_s=0),
        record("sentinel"),
    ]

    async def scenario():
        async with Peer() as peer:
            with group_socket("127.0.0.1") as sender:
                for packet in packets:
                    sender.sendto(packet, GROUP)
            assert (await peer.events.get()).name == "sentinel"

    run(scenario)


def test_an_error_in_a_callback_reaches_the_owner():
    async def scenario():
        async with Peer(announcement("a")):
            await Discovery("127.0.0.1", lambda _: 1 / 0).run()

    with pytest.raises(ZeroDivisionError):
        run(scenario)


class Namespaces:
    """This thread's namespace, with the interface `near`, and a second one with its peer `far` (10.9.0.2)."""

    def __init__(self, stack):
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._stack = stack
        original = self._current()
        if not shutil.which("ip") or self._libc.unshare(CLONE_NEWNET) != 0:
            pytest.skip("needs ip, and the right to make network namespaces")
        stack.callback(self._enter, original)
        self._far = self._current()
        assert self._libc.unshare(CLONE_NEWNET) == 0
        self._near = self._current()
        self.ip(
            f"link add name near type veth peer name far netns /proc/{os.getpid()}/fd/{self._far.fileno()}"
        )
        with self.far():
            self.ip("address add 10.9.0.2/24 dev far", "link set far up")

    def _current(self):
        return self._stack.enter_context(Path("/proc/thread-self/ns/net").open("rb"))

    def _enter(self, namespace):
        assert self._libc.setns(namespace.fileno(), CLONE_NEWNET) == 0

    def ip(self, *commands):
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)

    def await_carrier(self):
        """The kernel readies a link a moment after it is set up, and drops what is sent until then."""
        due = time.monotonic() + 10
        for end, place in (("near", contextlib.nullcontext), ("far", self.far)):
            with place():
                while b"state UP" not in subprocess.check_output(["ip", "link", "show", end]):
                    assert time.monotonic() < due
                    time.sleep(0.01)

    def far_socket(self):
        with self.far():
            return self._stack.enter_context(group_socket("10.9.0.2"))

    @contextlib.contextmanager
    def far(self):
        self._enter(self._far)
        try:
            yield
        finally:
            self._enter(self._near)


@pytest.fixture
def network():
    with contextlib.ExitStack() as stack:
        yield Namespaces(stack)


async def receive(udp):
    return await asyncio.get_running_loop().sock_recv(udp, 9000)


def test_bound_to_loopback_nothing_leaves_and_nothing_outside_is_heard(network):
    network.ip("link set lo up", "address add 10.9.0.1/24 dev near", "link set near up")
    network.await_carrier()
    outside = network.far_socket()

    async def scenario():
        # The neighbour stands for avahi: its membership brings the outside's multicast into this host.
        with group_socket("10.9.0.1") as neighbour, group_socket("127.0.0.1") as inside:
            async with Peer(announcement("a")) as a:
                outside.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_LOOP, 0)
                outside.sendto(record("unicast"), ("10.9.0.1", 5353))
                outside.sendto(multicast := record("multicast"), GROUP)
                while await receive(neighbour) != multicast:
                    pass
                inside.sendto(record("inside"), GROUP)
                assert (await a.events.get()).name == "inside"
            neighbour.sendto(b"sentinel", GROUP)
            assert await receive(outside) == b"sentinel"

    run(scenario)


@pytest.mark.parametrize("bind", ["0.0.0.0", "10.9.0.1"])
def test_a_network_that_comes_up_late_is_used_and_its_absence_logged_once(network, bind, caplog):
    outside = network.far_socket()
    polls = asyncio.Queue()
    base = announcement("a")

    def own():
        polls.put_nowait(None)
        return replace(base, addresses=tuple(f"{host}:7420" for host in local_hosts(bind)))

    async def announcement_of(address):
        while not any(
            isinstance(answer, DNSText) and address in answer.text
            for answer in DNSIncoming(await receive(outside)).answers()
        ):
            pass

    async def scenario():
        seen = asyncio.Queue()
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(Discovery(bind, seen.put_nowait).run(own))
            for _ in range(3):
                await polls.get()
            network.ip("address add 10.9.0.1/24 dev near", "link set near up")
            await announcement_of(b"10.9.0.1:7420")
            outside.sendto(record("far"), GROUP)
            assert (await seen.get()).name == "far"
            if bind == "0.0.0.0":
                network.ip("address flush dev near", "address add 10.9.0.7/24 dev near")
                await announcement_of(b"10.9.0.7:7420")
            running.cancel()

    run(scenario)
    assert caplog.text.count("mDNS is not working") == 1
