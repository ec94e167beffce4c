"""What resident data and prefetching save, on a modelled GPU: PoCL behind a bus of a set speed.

Usage: .venv/bin/python -m benchmarks.resident [--bus-mb-per-s 1000]
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import edgesched
from tests.mesh.tasks.test_resident import step
from tests.support.devices.accelerators import Accelerators, Gpu
from tests.support.harness import Site
from tests.support.pool import kernel, out
from tests.support.runner import SingleNode

LINKS, CHAIN_BYTES = 10, 64_000_000
FRAMES, FRAME_BYTES = 12, 32_000_000
CHURN = """
__kernel void churn(__global const uint *x, __global uint *y) {
    uint sum = x[0];
    for (uint i = 0; i < 12000000; i++) sum = (sum ^ (sum >> 7)) * 31 + x[i & 1023];
    y[0] = sum;
}"""


def resident_chain(mesh: edgesched.Mesh, x: Any, *, durable: bool) -> Any:
    for _ in range(LINKS):
        (x,) = mesh.submit(step(x, CHAIN_BYTES // 4, durable=durable)).result(300).outputs
    return mesh.get(x)


def chain_through_client(mesh: edgesched.Mesh, x: Any) -> Any:
    for _ in range(LINKS):
        (x,) = (
            mesh.submit(step(x, x.size, durable=True) | {"args": [x, edgesched.out(x.size, "int32")]})
            .result(300)
            .outputs
        )
        x = x + 1  # or the node would know the content, and still have it on the device
    return x - LINKS


def chains(folder: Path, gpu: Gpu) -> None:
    box = Accelerators(folder / "box", gpu)
    with Site(folder / "site") as site, site.add("a", environment=box.environment).connect() as mesh:
        x = np.arange(CHAIN_BYTES // 4, dtype=np.int32)
        mesh.submit(step(x + 999, x.size, durable=True)).result(300)  # starts the worker, and compiles
        print(f"A chain of {LINKS} kernels over {CHAIN_BYTES / 1e6:g} MB, from the client and back to it")
        for name, chain in (
            ("kept, durable", partial(resident_chain, durable=True)),
            ("through the client", chain_through_client),
            ("kept, not durable", partial(resident_chain, durable=False)),  # last: it leaves outputs unsaved
        ):
            start = x + len(box.events())
            written, read, began = box.bytes(0, "write"), box.bytes(0, "read"), time.perf_counter()
            answer = chain(mesh, start)
            elapsed_s = time.perf_counter() - began
            assert np.array_equal(answer, start + LINKS)
            written, read = box.bytes(0, "write") - written, box.bytes(0, "read") - read
            print(
                f"  {name:20} {written / 1e6:5g} MB to the device, {read / 1e6:5g} MB back, {elapsed_s:.2f} s"
            )


def stream_s(node: SingleNode, *, hints: bool) -> float:
    frames = [node.put(np.full(FRAME_BYTES // 4, number, np.uint32)) for number in range(FRAMES)]
    began = time.perf_counter()
    for number, frame in enumerate(frames):
        attempt = node.start(kernel(CHURN, "churn", (1,), frame, out(1, "uint32")))
        if hints:
            node.hint(*frames[number + 1 : number + 2])
        node.outputs(attempt)
    elapsed_s = time.perf_counter() - began
    for frame in frames:
        node.delete(frame)
    return elapsed_s


def overlap(folder: Path, gpu: Gpu) -> None:
    box = Accelerators(folder / "box", gpu)
    node = SingleNode(box.probe()[0], folder / "state")
    try:
        stream_s(node, hints=False)  # starts the worker, and compiles
        rounds = [(stream_s(node, hints=False), stream_s(node, hints=True)) for _ in range(3)]
    finally:
        node.close()
    plain_s, hinted_s = np.median(rounds, axis=0)
    run_ms = np.median([event.end - event.start for event in box.events(0, "run")]) * 1000
    print(f"{FRAMES} tasks on one agent, each with {FRAME_BYTES / 1e6:g} MB in and {run_ms:.0f} ms of work")
    print(f"  {plain_s:.2f} s in turn; {hinted_s:.2f} s with overlap: {plain_s / hinted_s:.2f} times as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bus-mb-per-s", type=float, default=1000)
    speed = parser.parse_args().bus_mb_per_s
    gpu = Gpu(memory_bytes=2 << 30, bytes_per_s=speed * 1e6)
    print(
        f"The GPU is modelled: PoCL on this CPU, behind a modelled bus of {speed:g} MB/s. Its driver counts."
    )
    for measure in (chains, overlap):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), gpu)


if __name__ == "__main__":
    main()
