"""What it costs to copy a running command's checkpoint and log, on three real agents.

Usage: .venv/bin/python -m benchmarks.checkpoints [quick] [large] [many]
"""

import statistics
import sys
import time

import psutil

from benchmarks.parts import run_parts
from tests.support.checkpoints import copies
from tests.support.harness import Site, wait_for

_SAVE = """
import os, pathlib, sys, time
folder, count, size = pathlib.Path(os.environ["EDGESCHED_CHECKPOINT_DIR"]), int(sys.argv[1]), int(sys.argv[2])
for number in range(count):
    with (folder / str(number)).open("wb") as file:
        for at in range(0, size, 1 << 20):
            file.write(os.urandom(min(1 << 20, size - at)))
pathlib.Path("1").touch()
while not os.path.exists("go"):
    time.sleep(0.05)
with (folder / "0").open("r+b") as file:
    file.seek(size // 2 + 1)
    file.write(os.urandom(size // 100))
pathlib.Path("2").touch()
time.sleep(600)
"""


def quick(site: Site) -> None:
    with site.start("a", "b", "c")["a"].connect() as mesh:
        times_ms = []
        for _ in range(100):
            began = time.perf_counter()
            mesh.submit({"argv": ["echo", "done"]}).result(30)
            times_ms.append((time.perf_counter() - began) * 1000)
    print(f"  `echo`, from submit to result: median {statistics.median(times_ms):.1f} ms")


def large(site: Site) -> None:
    _copy(site, 1, 1 << 30)


def many(site: Site) -> None:
    _copy(site, 10_000, 10_000)


def _copy(site: Site, count: int, size_bytes: int) -> None:
    agents = site.start("a", "b", "c").agents.values()
    argv = [sys.executable, "-c", _SAVE, str(count), str(size_bytes)]
    with site["a"].connect() as mesh:
        mesh.submit({"argv": argv, "cwd": str(site.folder), "needs": {"node": "a"}})
        had: set[str] = set()
        for serial, what in ((1, f"{count:,} x {size_bytes:,} bytes"), (2, "1% of one file changed")):
            wait_for((site.folder / str(serial)).exists, "the command to save", 300)
            began, slowest_s, rss_bytes = time.monotonic(), 0.0, 0
            while len(copies(site, serial=serial)) < 2:
                asked = time.monotonic()
                assert asked - began < 300, "it was never copied"
                mesh.status()
                slowest_s = max(slowest_s, time.monotonic() - asked)
                rss_bytes = max(
                    rss_bytes, *(psutil.Process(one.process.pid).memory_info().rss for one in agents)
                )
                time.sleep(0.05)
            took_s = time.monotonic() - began
            new = [path for path in site.folder.glob("[bc]/pieces/*") if path.name not in had]
            print(
                f"  {what}: on two nodes after {took_s:.1f} s, "
                f"with {sum(path.stat().st_size for path in new) / 2**20:,.2f} MiB of pieces sent; "
                f"largest agent {rss_bytes / 2**20:.0f} MiB, slowest status {slowest_s * 1000:.0f} ms"
            )
            had |= {path.name for path in new}
            (site.folder / "go").touch()


if __name__ == "__main__":
    run_parts(__doc__, "part", quick, large, many)
