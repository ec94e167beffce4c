"""One replica under a bursty trace at twice its capacity, and beside tasks that saturate its CPU.

Usage: .venv/bin/python -m benchmarks.bursts TRACE.csv [--run-ms 15] [--deadline-ms 100]

The trace has a TIMESTAMP column, as Azure's LLM inference traces do. The model takes a fixed number
of rows, so it is never batched, and capacity is what the replica answers when it always has work waiting.
The caller has one core, as if on another box, and the node has the rest. Where that is one core, the
agent spends part of the replica's time on refusals: the quicker the model, the larger that part.
"""

import argparse
import asyncio
import csv
import os
import statistics
import tempfile
import time
from bisect import bisect_left
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import uvloop
from onnx import TensorProto, helper

import edgesched
from edgesched_agent.capacity.host import host_size
from tests.support import models
from tests.support.harness import Site

OVERLOAD = 2
BESIDE_S, BESIDE_GAP_S = 4.0, 0.04
WIDTH, ROWS = 512, 16
INPUTS = {"x": np.ones((1, WIDTH), np.float32)}


class Outcome(NamedTuple):
    kind: str  # on time, late, refused or unsent
    sent_s: float  # by the schedule
    ended_s: float


def spin(seconds: float) -> None:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


def save_model(path: Path, layers: int) -> Path:
    """Small on the wire and heavy to run, so that the replica is what runs out."""
    nodes = [helper.make_node("Mul", ["x", "rows"], ["h0"])]
    nodes += [helper.make_node("MatMul", [f"h{i}", "eye"], [f"h{i + 1}"]) for i in range(layers)]
    nodes += [helper.make_node("ReduceMean", [f"h{layers}"], ["y"])]
    weights = {"rows": np.ones((ROWS, 1), np.float32), "eye": np.eye(WIDTH, dtype=np.float32)}
    ports = {"x": (TensorProto.FLOAT, [1, WIDTH])}, {"y": (TensorProto.FLOAT, [1, 1])}
    return models.save(path, nodes, *ports, weights)


def read_trace(path: Path) -> list[float]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        moments = sorted(datetime.fromisoformat(row["TIMESTAMP"]) for row in csv.DictReader(file))
    return [(moment - moments[0]).total_seconds() for moment in moments]


def busy_periods(arrivals: list[float], run_s: float, deadline_s: float) -> list[tuple[float, float]]:
    """When an ideal server of that capacity would work without a break, for at least one deadline's length.

    It takes each request that it can answer in time, and no other.
    """
    periods: list[tuple[float, float]] = []
    for at in arrivals:
        if not periods or at > periods[-1][1]:
            periods.append((at, at + run_s))
        elif periods[-1][1] + run_s <= at + deadline_s:
            periods[-1] = (periods[-1][0], periods[-1][1] + run_s)
    return [(start, end) for start, end in periods if end - start >= deadline_s]


async def capacity_per_s(model: Any, seconds: float) -> float:
    began = time.monotonic()

    async def caller() -> int:
        answers = 0
        while time.monotonic() < began + seconds:
            await model.infer(INPUTS)
            answers += 1
        return answers

    return sum(await asyncio.gather(*(caller() for _ in range(4)))) / (time.monotonic() - began)


async def replay(model: Any, arrivals: list[float], deadline_ms: float) -> list[Outcome]:
    """Deadlines count from the schedule, so this process's own delays count too."""
    began = time.monotonic()

    async def ask(at: float) -> Outcome:
        left_ms = deadline_ms - (time.monotonic() - began - at) * 1000
        if left_ms <= 0:
            return Outcome("unsent", at, at)
        try:
            await model.infer(INPUTS, deadline_ms=left_ms)
        except edgesched.TaskError as error:
            if error.code != "deadline_missed":
                raise
            # The SDK raises in place of a late answer. Only the replica's own refusal is not one.
            kind = "refused" if "left at the replica" in error.message else "late"
        else:
            kind = "on time"
        ended_s = time.monotonic() - began
        return Outcome(
            "late" if kind == "on time" and ended_s > at + deadline_ms / 1000 else kind, at, ended_s
        )

    asked = []
    for at in arrivals:
        if (early_s := began + at - time.monotonic()) > 0 or len(asked) % 16 == 0:
            await asyncio.sleep(early_s)
        asked.append(asyncio.create_task(ask(at)))
    return await asyncio.gather(*asked)


async def bursts(model: Any, trace: list[float], deadline_ms: float) -> None:
    capacity = await capacity_per_s(model, 5)
    length_s = len(trace) / (OVERLOAD * capacity)
    arrivals = [at * length_s / trace[-1] for at in trace]
    outcomes = await replay(model, arrivals, deadline_ms)
    after = await capacity_per_s(model, 3)
    periods = busy_periods(arrivals, 1 / capacity, deadline_ms / 1000)
    busy_s = sum(end - start for start, end in periods)
    ends = sorted(one.ended_s for one in outcomes if one.kind == "on time")
    in_busy = sum(bisect_left(ends, end) - bisect_left(ends, start) for start, end in periods)
    late = sum(one.kind == "late" for one in outcomes)
    refusals_ms = [(one.ended_s - one.sent_s) * 1000 for one in outcomes if one.kind == "refused"]
    print(f"capacity: {capacity:.0f} requests/s before the trace, {after:.0f} after it")
    print(f"{len(trace):,} requests in {length_s:.1f} s, each with a deadline of {deadline_ms:g} ms")
    print(f"{len(periods)} busy periods, {busy_s:.1f} s in all")
    share = in_busy / busy_s / max(capacity, after)
    print(f"on time in the busy periods: {share:.1%} of the higher capacity (target: 90%)")
    print(f"answers on time: {len(ends) / (len(ends) + late):.2%} of {len(ends) + late:,} (target: 99%)")
    print(f"refused: {len(refusals_ms):,}, after a median of {statistics.median(refusals_ms):.1f} ms")
    print(f"past their deadline before this process sent them: {sum(o.kind == 'unsent' for o in outcomes):,}")


async def beside_tasks(mesh: Any, model: Any, cpus: int) -> None:
    async def latencies(label: str) -> None:
        outcomes = await replay(model, list(np.arange(0, BESIDE_S, BESIDE_GAP_S)), 10_000)
        p50, p99 = np.percentile([(one.ended_s - one.sent_s) * 1000 for one in outcomes], [50, 99])
        print(f"{label}: p50 {p50:.1f} ms, p99 {p99:.1f} ms")

    async def spinning(seconds: float) -> list[Any]:
        task = {"function": "spin", "args": [seconds], "needs": {"cpus": 1}}
        return [await mesh.submit(task) for _ in range(cpus)]

    for task in await spinning(0.5):  # starts the workers
        await task.result(60)
    await latencies("inference on an idle node")
    tasks = await spinning(BESIDE_S + 0.5)
    await latencies(f"beside tasks that fill its cores ({cpus})")
    for task in tasks:
        await task.result(60)


async def measure(site: Site, trace: list[float], run_ms: float, deadline_ms: float, cpus: int) -> None:
    async with edgesched.connect_async(state_dir=site["a"].state_dir) as mesh:
        await mesh.deploy("m", save_model(site.folder / "sizing.onnx", 50))
        model = mesh.model("m")
        layers = max(1, round(50 * await capacity_per_s(model, 2) * run_ms / 1000))
        await mesh.deploy("m", save_model(site.folder / "model.onnx", layers))
        await bursts(model, trace, deadline_ms)
        await beside_tasks(mesh, model, cpus)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--run-ms", type=float, default=15.0, help="the model is sized to take this long")
    parser.add_argument("--deadline-ms", type=float, default=100.0)
    options = parser.parse_args()
    trace = read_trace(options.trace)
    own, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others or [own])  # which the agent inherits
    cpus = host_size()[0]
    with tempfile.TemporaryDirectory() as folder, Site(folder) as site:
        site.add("a", "--function=spin=benchmarks.bursts:spin")
        os.sched_setaffinity(0, [own])
        site.ready()
        uvloop.run(measure(site, trace, options.run_ms, options.deadline_ms, cpus))


if __name__ == "__main__":
    main()
