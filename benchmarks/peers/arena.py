"""Starts the contenders, each in a network namespace with nothing but loopback, and has them take turns."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.harness import ROOT, clean_environment

PEERS = ROOT / ".tools" / "peers"
_OURS = ("ours", "floor", "direct")
_ISOLATED = ["unshare", "--net", *(() if os.geteuid() == 0 else ("--map-root-user",))]


def install_peers() -> None:
    requirements, uv = Path(__file__).with_name("requirements.txt"), ROOT / ".tools" / "bin" / "uv"
    if not (PEERS / "bin" / "python").exists():
        print(f"Installing the peers into {PEERS.relative_to(ROOT)}", file=sys.stderr)
        subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, PEERS], check=True)
    install = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", PEERS, "-r", requirements]
    subprocess.run(install, check=True)
    if not (shutil.which("redis-server") or shutil.which("redis-check-rdb")):
        print("Installing redis-tools with apt-get", file=sys.stderr)
        as_root = [] if os.geteuid() == 0 else ["sudo"]
        subprocess.run(
            [*as_root, "apt-get", "install", "-y", "-qq", "redis-tools"],
            check=True,
            stdout=subprocess.DEVNULL,
        )


class Contender:
    def __init__(self, name: str, folder: Path) -> None:
        self.began = time.perf_counter()
        self._log = folder / "log"
        python = sys.executable if name.partition(":")[0] in _OURS else PEERS / "bin" / "python"
        driver = [python, "-m", "benchmarks.peers.driver", name, folder]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*_ISOLATED, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *driver],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=ROOT,
                env=clean_environment(PATH=f"{os.environ['PATH']}:/usr/sbin:/sbin", PYTHONPATH=str(ROOT)),
            )

    def measure(self, work: str, *, size_bytes: int = 64, seconds: float = 0, count: int = 0) -> list[float]:
        """Round trips in ms for that long; or with `count`, calls a second."""
        assert self.process.stdin and self.process.stdout
        order = {"work": work, "size_bytes": size_bytes, "seconds": seconds, "count": count}
        print(json.dumps(order), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"{self.process.args} failed:\n{self._log.read_text()[-4000:]}")
        return json.loads(line)

    def servers(self) -> list[psutil.Process]:
        """All its processes but the client."""
        return psutil.Process(self.process.pid).children(recursive=True)

    def close(self) -> None:
        left = self.servers() if self.process.poll() is None else []
        with suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=30)
        self.process.kill()
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def entered(name: str, parent: Path) -> Iterator[Contender]:
    folder = parent / name.replace(":", "")[:10]  # Ray's sockets need a short path
    folder.mkdir()
    contender = Contender(name, folder)
    try:
        yield contender
    finally:
        contender.close()
        shutil.rmtree(folder, ignore_errors=True)
