"""How inference requests are routed: their round trip, round a slow replica, and through faults.

Usage: .venv/bin/python -m benchmarks.routing [PART ...]     All of them take about two minutes.

A replica's run is a `pre` that sleeps 5 ms, or 25 ms on the slow node, so that three can run on two cores.
Requests arrive at random (Poisson) times that are fixed beforehand, and are timed from those.
"""

import asyncio
import itertools
import time
from collections import Counter

import numpy as np
from onnx import TensorProto, helper

import edgesched
from benchmarks.parts import run_parts
from edgesched._routing.request import Request
from tests.support import models
from tests.support.harness import Site
from tests.support.inference_drills import FUNCTIONS, RUN_MS, SLOWER, ReplicaFaults

STREAM_S = 6.0
ROUND_ROBIN_PER_S = 3 * 1000 / (RUN_MS * SLOWER)  # the most that it can sustain
ROW = np.arange(4, dtype=np.float32)


def round_trip(site: Site) -> None:
    kind = (TensorProto.UINT8, ["n"])
    nodes = [helper.make_node("Identity", ["x"], ["y"])]
    with site.start("a")["a"].connect() as mesh:
        mesh.deploy("same", models.save(site.folder / "same.onnx", nodes, {"x": kind}, {"y": kind}))
        model = mesh.model("same")
        for size_bytes, count in ((64, 3000), (600_000, 400)):
            x, times_ms = np.random.default_rng(1).integers(0, 256, size_bytes, np.uint8), []
            for _ in range(count):
                began = time.perf_counter()
                outputs = model.infer({"x": x})
                times_ms.append(1000 * (time.perf_counter() - began))
                assert np.array_equal(outputs["y"], x)
            p50, p99 = np.percentile(times_ms[count // 10 :], [50, 99])
            print(f"  an identity model, {size_bytes:,} B: p50 {p50:.2f} ms, p99 {p99:.2f} ms")


async def stream(
    site: Site, per_s: float, slow_from_s: float, round_robin: bool
) -> tuple[float, float, float]:
    """A new caller's p50 and p99 in ms, and the share of its answers that came from the slow node."""
    slow_file, nodes = site.folder / "slow", Counter[str]()
    slow_file.unlink(missing_ok=True)
    turns = itertools.cycle("abc" if round_robin else [None])
    offsets_s = np.random.default_rng(1).exponential(1 / per_s, int(per_s * STREAM_S)).cumsum()
    async with edgesched.connect_async(state_dir=site["a"].state_dir) as mesh:

        async def ask(node: str | None, due: float) -> float:
            answer = await mesh._client.router.infer(Request("paced", raw=ROW.tobytes(), node=node))
            assert answer.raw == (2 * ROW).tobytes()
            nodes[answer.node] += 1
            return 1000 * (time.monotonic() - due)

        await mesh.model("paced").call(ROW.tobytes())  # the links are open
        began, asked = time.monotonic(), []
        asyncio.get_running_loop().call_later(slow_from_s, slow_file.touch)
        for offset_s in offsets_s:
            await asyncio.sleep(began + offset_s - time.monotonic())
            asked.append(asyncio.create_task(ask(next(turns), began + offset_s)))
        p50, p99 = np.percentile(await asyncio.gather(*asked), [50, 99])
    return p50, p99, nodes["c"] / len(asked)


def slow_replica(site: Site) -> None:
    for name in "abc":
        site.add(
            name, *FUNCTIONS, environment={"SLOW_FILE": str(site.folder / "slow")} if name == "c" else {}
        )
    site.ready()
    with site["a"].connect() as mesh:
        path = models.scaler(site.folder / "paced.onnx", 2)
        deployed = mesh.deploy("paced", path, replicas=3, pre="paced", post="packed")
    assert sorted(replica["node"] for replica in deployed["replicas"]) == ["a", "b", "c"]
    for load, slow_from_s in ((0.7, 0.0), (1.5, 0.0), (0.7, STREAM_S / 2)):
        per_s = load * ROUND_ROBIN_PER_S
        print(f"  {per_s:.0f} a second, {load:.0%} of what round robin sustains; slow from {slow_from_s:g} s")
        p99s = []
        for name in ("edgesched", "round robin"):
            p50, p99, share = asyncio.run(stream(site, per_s, slow_from_s, name == "round robin"))
            print(f"    {name:12} p50 {p50:7.1f} ms, p99 {p99:7.1f} ms; {share:.0%} from the slow one")
            p99s.append(p99)
        print(f"    p99 is {p99s[0] / p99s[1]:.2f} of round robin's (target: at most 0.5)")


def faults(site: Site) -> None:
    load = ReplicaFaults(site).run(deadline_ms=1000, per_s=200, between=50)
    for (phase, kind), times_ms in load.times_ms.items():
        print(f"  {phase:34} {kind:4} {len(times_ms):5,} requests, the slowest {max(times_ms):4.0f} ms")
    total = sum(map(len, load.times_ms.values()))
    print(f"  {len(load.failures)} of {total:,} requests with a 1 s deadline failed (target: 0)")
    for failure in load.failures[:10]:
        print("   ", failure)


if __name__ == "__main__":
    run_parts(__doc__, "part", round_trip, slow_replica, faults)
