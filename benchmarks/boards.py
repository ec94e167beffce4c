"""Counts the reprogrammings of 200 tasks that alternate between two images, and times `split`.

Real agents and real PoCL program binaries. The boards are modelled: an OpenCL layer holds each load for
1.6 s, an Alveo's published time, and does the counting.

Usage: .venv/bin/python -m benchmarks.boards
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.mesh.tasks.test_split import churn
from tests.support.devices.accelerators import Accelerators, Board, Cpu, Gpu
from tests.support.devices.kernels import scaling, scaling_kernel
from tests.support.harness import Site

TASKS = 200
REPROGRAM_S = 1.6
X = np.arange(1024, dtype=np.float32)


def alternate(folder: Path, boards: int, in_flight: int) -> None:
    box = Accelerators(folder / "box", Cpu(), *[Board("alpha", REPROGRAM_S)] * boards)
    with Site(folder) as site, site.add("a", environment=box.environment).connect() as mesh:
        for name, factor in (("even", 2), ("odd", 3)):
            kernel = scaling_kernel(folder, name, factor, source=False, boards=["alpha"])
            assert site["a"].cli("kernel", "add", kernel).returncode == 0
        began = time.perf_counter()
        tasks = (scaling(("even", "odd")[number % 2], X + number) for number in range(TASKS))
        for number, result in enumerate(mesh.map(tasks, in_flight)):
            assert np.array_equal(result.outputs[0], (2 + number % 2) * (X + number))
        took_s = time.perf_counter() - began
    loads = [box.count(1 + index, "reprogramming") for index in range(boards)]
    print(
        f"{boards} board(s), {in_flight} in flight: reprogrammings {loads}, {took_s:.1f} s "
        f"({took_s / (TASKS * REPROGRAM_S):.3f} of one board taking them in order)"
    )


def split(folder: Path) -> None:
    x = np.arange(128 * 1024, dtype=np.float32)
    box = Accelerators(folder / "box", Cpu(slowdown=12), Gpu(slowdown=4))
    # A core for each, or the two devices would slow each other as real ones do not.
    environment = box.environment | {"POCL_MAX_PTHREAD_COUNT": "1", "POCL_CPU_MAX_CU_COUNT": "1"}
    with Site(folder) as site, site.add("a", environment=environment).connect() as mesh:
        times_s: dict[str, list[float]] = {"split": [], "a/cpu0": [], "a/gpu0": []}
        for _ in range(7):
            for way, samples in times_s.items():
                began = time.perf_counter()
                if way == "split":
                    result = shared = mesh.split(churn, x, step=64)
                else:
                    result = mesh.submit(churn(x) | {"needs": {"device_id": way}}).result()
                samples.append(time.perf_counter() - began)
                assert np.array_equal(result.outputs[0], 1e6 - x)
    shares = {part.device: f"{len(rows) / len(x):.0%}" for rows, part in shared.parts}
    medians = {way: f"{statistics.median(samples):.2f} s" for way, samples in times_s.items()}
    print(f"split over a modelled GPU and a CPU a third as fast: shares {shares}; medians {medians}")


def main() -> None:
    print(f"{TASKS} tasks alternate between two images; reprogramming is modelled, at {REPROGRAM_S} s")
    for boards in (1, 2):
        for in_flight in (TASKS, 64):
            with tempfile.TemporaryDirectory() as folder:
                alternate(Path(folder), boards, in_flight)
    with tempfile.TemporaryDirectory() as folder:
        split(Path(folder))


if __name__ == "__main__":
    main()
