"""What many refs cost the coordinator: its memory, its tick, and a failover.

Usage: .venv/bin/python -m benchmarks.copies [--refs 10000 100000]

It drives the real scheduler with three made-up nodes, each of which holds two thirds of the refs.
"""

import argparse
import hashlib
import time
import tracemalloc
from collections.abc import Callable

import msgspec

from edgesched._protocol.data import Holding
from tests.support.scheduler import FakeMesh

NODES = "abc"


def inventory(node: int, refs: int) -> bytes:
    digests = (hashlib.sha256(b"%d" % number).hexdigest() for number in range(refs) if number % 3 != node)
    shape = (1 << 20,)
    return msgspec.msgpack.encode(
        [
            Holding(f"data-{one[:32]}", "default", one, 4 << 20, "float32", shape, "result", 8e4)
            for one in digests
        ]
    )


def joined(inventories: list[bytes]) -> FakeMesh:
    mesh = FakeMesh("")
    for name, packed in zip(NODES, inventories, strict=False):
        mesh.join(name, holdings=msgspec.msgpack.decode(packed, type=tuple[Holding, ...]))
    return mesh


def cpu_ms(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return (time.process_time() - began) * 1000


def measure(refs: int) -> None:
    inventories = [inventory(node, refs) for node in range(len(NODES))]
    failover_ms = cpu_ms(lambda: joined(inventories[:2]))
    tracemalloc.start()
    mesh = joined(inventories)
    memory_mib = tracemalloc.get_traced_memory()[0] / 2**20
    tracemalloc.stop()
    tick_ms = max(cpu_ms(lambda: mesh.wait(1)) for _ in range(70))
    leave_ms = cpu_ms(lambda: mesh.leave("c"))
    repair_ms = max(cpu_ms(lambda: mesh.wait(1)) for _ in range(10))
    status_ms = cpu_ms(lambda: mesh.scheduler.status("default", 1, "mosquitto", mesh.now))
    times = "".join(f"{ms:10.1f}" for ms in (tick_ms, repair_ms, leave_ms, status_ms, failover_ms))
    print(f"{refs:9,}{memory_mib:9.1f}{times}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--refs", type=int, nargs="+", default=[10_000, 100_000])
    options = parser.parse_args()
    print("Times are of the processor, in ms. A tick is the slowest of many; a failover takes in two nodes.")
    print(
        f"{'Refs':>9}{'MiB':>9}"
        + "".join(f"{name:>10}" for name in ("tick", "repairing", "leave", "status", "failover"))
    )
    for refs in options.refs:
        measure(refs)


if __name__ == "__main__":
    main()
