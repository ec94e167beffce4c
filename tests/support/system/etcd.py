"""Real etcd clusters, on loopback or on the hosts of a test network."""

import contextlib
import json
import shutil
import signal
import socket
import subprocess
from pathlib import Path

from tests.support.harness import ROOT, clean_environment, wait_for


def program(name):
    found = shutil.which(name, path=ROOT / ".tools/servers/usr/bin") or shutil.which(name)
    assert found, f"{name} is missing: run scripts/setup --dev"
    return found


def free_ports(count):
    with contextlib.ExitStack() as held:
        return [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


class Etcd:
    """`hosts` are (address, command prefix). `tls` is a folder from `certificates`; `login` demands one."""

    def __init__(self, folder, size=3, *flags, hosts=None, tls=None, login=True):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._hosts = hosts or [("127.0.0.1", ())] * size
        ports = free_ports(2 * size)
        scheme = "https" if tls else "http"
        self.urls = [f"{scheme}://{host}:{ports.pop()}" for host, _ in self._hosts]
        self._peers = [f"http://{host}:{ports.pop()}" for host, _ in self._hosts]
        self._flags, self._client_flags = list(flags), []
        if tls:
            self._flags += [f"--cert-file={tls}/server.pem", f"--key-file={tls}/server.key"]
            self._flags += ["--client-cert-auth", f"--trusted-ca-file={tls}/ca.pem"] if login else []
            self._client_flags = [f"--cacert={tls}/ca.pem", f"--cert={tls}/node.pem", f"--key={tls}/node.key"]
        self.flag = "--etcd=" + ",".join(self.urls)
        self.members = {}

    def __enter__(self):
        try:
            for index in range(len(self.urls)):
                self.start(index)
            wait_for(lambda: self._ctl("get", "any").returncode == 0, "etcd to form")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for index in self.members:
            self.kill(index)

    def start(self, index):
        everyone = ",".join(f"m{number}={peer}" for number, peer in enumerate(self._peers))
        argv = [
            *self._hosts[index][1],
            program("etcd"),
            f"--name=m{index}",
            f"--data-dir={self.folder}/m{index}",
        ]
        argv += [f"--{kind}-client-urls={self.urls[index]}" for kind in ("listen", "advertise")]
        argv += [f"--{kind}-peer-urls={self._peers[index]}" for kind in ("listen", "initial-advertise")]
        with (self.folder / f"m{index}.log").open("a") as log:
            self.members[index] = subprocess.Popen(
                [*argv, f"--initial-cluster={everyone}", *self._flags],
                stdout=log,
                stderr=log,
                env=_environment(),
            )

    def kill(self, index):
        self.members[index].kill()
        self.members[index].wait()

    def leader(self):
        statuses = [one["Status"] for one in json.loads(self.ctl("endpoint", "status", "--write-out=json"))]
        return next(i for i, one in enumerate(statuses) if one["header"]["member_id"] == one["leader"])

    @contextlib.contextmanager
    def frozen(self, *indexes):
        try:
            for index in indexes:
                self.members[index].send_signal(signal.SIGSTOP)
            yield
        finally:
            for index in indexes:
                self.members[index].send_signal(signal.SIGCONT)

    def ctl(self, *args):
        done = self._ctl(*args)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def list_keys(self, prefix="/edgesched/"):
        return self.ctl("get", "--prefix", "--keys-only", prefix).split()

    def _ctl(self, *args):
        argv = [
            *self._hosts[0][1],
            program("etcdctl"),
            "--endpoints=" + ",".join(self.urls),
            *self._client_flags,
        ]
        return subprocess.run([*argv, *args], capture_output=True, text=True, env=_environment(), check=False)


def _environment():
    return {name: value for name, value in clean_environment().items() if "proxy" not in name.lower()}


def certificates(folder):
    """An authority, and a certificate each for the server and a node."""
    folder.mkdir()

    def make(name, *more):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
        argv = ["openssl", "req", "-x509", *key, "-subj", f"/CN={name}", "-out", f"{name}.pem", *more]
        subprocess.run(argv, cwd=folder, check=True, capture_output=True)

    make("ca")
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    make("server", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    make("node", *signed)
    return folder
