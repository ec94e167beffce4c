"""Test hosts in network namespaces of their own, on bridges that lead nowhere else."""

import ctypes
import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.harness import wait_for

os.environ["PATH"] += ":/usr/sbin:/sbin"
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def available():
    """Namespaces need root."""
    return (
        bool(shutil.which("ip"))
        and subprocess.run(["unshare", "-n", "true"], check=False).returncode == 0
        and os.geteuid() == 0
    )


class Network:
    def __init__(self):
        self._tag = f"es{secrets.token_hex(3)}"
        self._spaces = []
        self._processes = []
        self._folder = tempfile.TemporaryDirectory()
        self.addresses = {}
        self._new_space("switch")
        self._subnets = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()
        for space in self._spaces:
            subprocess.run(["ip", "netns", "delete", space], check=True)
        self._folder.cleanup()

    def prefix(self, host):
        return ["ip", "netns", "exec", f"{self._tag}-{host}"]

    def run(self, host, command):
        subprocess.run([*self.prefix(host), *command.split()], check=True)

    def add(self, host, subnet=1, delay_ms=0):
        """Subnets are routed, so multicast does not cross. Each way takes `delay_ms` or more."""
        bridge = f"br{subnet}"
        if subnet not in self._subnets:
            self._subnets.add(subnet)
            self.run("switch", f"ip link add {bridge} up type bridge mcast_snooping 0")
            self.run("switch", f"ip address add 10.77.{subnet}.254/24 dev {bridge}")
            self.run("switch", "sysctl -q net.ipv4.ip_forward=1")
        self._new_space(host)
        address = self.addresses[host] = f"10.77.{subnet}.{len(self.addresses) + 1}"
        self.run("switch", f"ip link add to-{host} up type veth peer name eth0 netns {self._tag}-{host}")
        self.run(
            "switch",
            f"ip link set to-{host} master {self._slow(host, bridge, delay_ms) if delay_ms else bridge}",
        )
        self.run(host, "ip link set eth0 up")
        self.set_address(host, address)
        return address

    def set_address(self, host, address):
        self.addresses[host] = address
        self.run(host, "ip -4 address flush dev eth0")
        self.run(host, f"ip address add {address}/24 dev eth0")
        self.run(host, f"ip route replace default via {address.rpartition('.')[0]}.254")

    def drop(self, host, *matches, hook="input", verdict="drop"):
        """Packets that meet any of these nftables matches. On `output`, the sender gets an error."""
        rules = "".join(f"{match} {verdict}; " for match in matches)
        chain = f"chain {hook} {{ type filter hook {hook} priority 0; {rules}}}"
        subprocess.run([*self.prefix(host), "nft", f"table ip faults {{ {chain}; }}"], check=True)

    def unplug(self, host):
        """Silently, as a radio link fades: the host's own interface stays up."""
        self.drop(host, "iifname eth0")
        self.drop(host, "oifname eth0", hook="postrouting")

    def throttle(self, host, mbit):
        """Both ways, behind a queue of 200 ms as in a modem."""
        for space, device in ((host, "eth0"), ("switch", f"to-{host}")):
            self.run(space, f"tc qdisc replace dev {device} root tbf rate {mbit}mbit burst 64k latency 200ms")

    def mend(self, host):
        self.run(host, "nft flush ruleset")

    def add_agent(self, site, host, *flags, **options):
        return site.add(host, *flags, prefix=self.prefix(host), bind="0.0.0.0", **options)

    @contextmanager
    def inside(self, host):
        """Sockets, threads and processes made in this block are on that host."""
        with (
            Path("/proc/thread-self/ns/net").open() as home,
            Path(f"/run/netns/{self._tag}-{host}").open() as away,
        ):
            assert _libc.setns(away.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert _libc.setns(home.fileno(), _CLONE_NEWNET) == 0

    def _new_space(self, host):
        subprocess.run(["ip", "netns", "add", f"{self._tag}-{host}"], check=True)
        self._spaces.append(f"{self._tag}-{host}")
        self.run(host, "ip link set lo up")

    def _slow(self, host, bridge, delay_ms):
        """A bridge that reaches the given one through VDE's wirefilter: not all kernels have netem."""
        near, far, own = f"near-{host}", f"far-{host}", f"br-{host}"
        self.run("switch", f"ip link add {own} up type bridge mcast_snooping 0")
        for tap, master in ((near, own), (far, bridge)):
            self.run("switch", f"ip tuntap add {tap} mode tap")
            self.run("switch", f"ip link set {tap} up master {master}")
        socket_dir = Path(self._folder.name) / host
        self._start(["vde_switch", "--hub", "--tap", near, "--sock", socket_dir])
        wait_for((socket_dir / "ctl").exists, "vde_switch")
        # wirefilter rounds a packet's arrival down to a whole ms, so it holds it up to 1 ms less than asked.
        self._start(["wirefilter", "-v", f"{socket_dir}:tap://{far}", "-d", str(delay_ms + 1)])
        return own

    def _start(self, argv):
        # Both programs end when their input does, so it is a pipe that stays open.
        quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._processes.append(subprocess.Popen([*self.prefix("switch"), *argv], **quiet))
