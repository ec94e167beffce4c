"""Fair share on a contended cluster, packing on a real trace, and deferral against a carbon curve.

Usage: .venv/bin/python benchmarks/sharing.py WORKLOADS_DIR [--only PART] [--seeds N] [--first N]
       [--nodes 32x8]

All of it is simulated. The folder holds contended.py, score.py and alibaba-gpu-2023/.

Packing follows Weng et al.'s simulator: every task of the trace in a random order, then copies drawn at
random until 130% of the GPUs are asked for. None ends, and one that does not fit is passed over. A task's
gpu_spec is the models that it takes. Where the trace has none, `models` gives a third of the tasks one, drawn
in proportion to the GPUs.

The carbon curve is made up: a cosine from 450 gCO2/kWh at 01:00 to 150 at 13:00, by the hour, as on a grid
with much solar power. So are the jobs, which come at all hours; half of them may wait for a day.
"""

import argparse
import csv
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from edgesched._spec.policy import DAY_S, HOUR_S, Forecast, Policy, Power
from edgesched_coordinator.fairshare.engine.jobs import Allocation, Host, Shape
from edgesched_coordinator.fairshare.engine.packing import Packer
from edgesched_coordinator.fairshare.engine.replay import JobRow, NodeRow, host_of, replay, shape_of
from edgesched_coordinator.state.tariffs import Tariffs

AT_LEAST = {
    "occupancy": 0.98,
    "owed_received": 0.99,
    "worst_account": 0.95,
    "large_job_service": 0.85,
    "allocated_share": 0.55,
}
AT_MOST = {"debug_wait_p90_s": 30, "preemptions_per_job": 0.6, "wall_s": 60}
DRAWN = 1.3
CURVE = Forecast(
    tuple(hour * HOUR_S for hour in range(24)),
    tuple(300 + 150 * math.cos((hour - 1) * math.tau / 24) for hour in range(24)),
    daily=True,
)
LOADS = {"light": 0.3, "heavy": 0.7}  # of the devices, on average


def show(name: str, value: float, *, least: float = -math.inf, most: float = math.inf) -> None:
    target = f"at least {least:g}" if most == math.inf else f"at most {most:g}"
    print(f"    {name} {value:.4g} (target: {target}){'' if least <= value <= most else ' MISSED'}")


def run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def contended(args: argparse.Namespace, seed: int) -> None:
    gpus = math.prod(map(int, args.nodes.split("x")))
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, args.workloads / "contended.py", folder, "--seed", seed, "--gpus", gpus)
        began = time.perf_counter()
        run(
            *(Path(sys.executable).with_name("edgesched"), "simulate", f"{folder}/jobs.csv"),
            *("--policy", f"{folder}/policy.toml", "--nodes", args.nodes),
            *("--until", int(30 * DAY_S), "--runs", f"{folder}/runs.csv"),
        )
        figures = {"wall_s": time.perf_counter() - began}
        figures |= json.loads(run(sys.executable, args.workloads / "score.py", folder, "--nodes", args.nodes))
    for name, least in AT_LEAST.items():
        show(name, figures[name], least=least)
    for name, most in AT_MOST.items():
        show(name, figures[name], most=most)


def draw(folder: Path, rng: random.Random) -> tuple[list[NodeRow], list[JobRow]]:
    nodes = [
        NodeRow(
            row["sn"],
            int(row["gpu"]),
            int(row["cpu_milli"]) / 1000,
            int(row["memory_mib"]) << 20,
            row["model"],
        )
        for row in csv.DictReader((folder / "nodes.csv").read_text().splitlines())
    ]
    pods = [
        JobRow(
            *(row["name"], 0, "", int(row["num_gpu"]) * int(row["gpu_milli"]) / 1000, 1e9, HOUR_S),
            cpus=int(row["cpu_milli"]) / 1000,
            memory_bytes=int(row["memory_mib"]) << 20,
            device_models=frozenset(filter(None, row["gpu_spec"].split("|"))),
        )
        for row in csv.DictReader((folder / "pods.csv").read_text().splitlines())
    ]
    drawn = rng.sample(pods, len(pods))
    left = DRAWN * sum(node.devices for node in nodes) - sum(pod.devices for pod in pods)
    while (left := left - (pod := rng.choice(pods)).devices) >= 0:
        drawn.append(pod)
    return nodes, [pod._replace(id=str(number), submit_s=number) for number, pod in enumerate(drawn)]


def placed(
    nodes: list[NodeRow], rows: list[JobRow], choose: Callable[[Shape, list[Host]], Allocation | None]
) -> float:
    """In devices."""
    hosts, total = list(map(host_of, nodes)), 0.0
    for shape in map(shape_of, rows):
        if allocation := choose(shape, hosts):
            allocation.host.room.add(shape, allocation.devices, -1)
            total += shape.size if shape.devices else 0
    return total


def first_fit(shape: Shape, hosts: list[Host]) -> Allocation | None:
    """On the host's fullest devices that will do."""
    for host in hosts:
        shares, usable = host.room.shares, host.usable(shape.where)
        if usable is not None and host.room.millicpus >= shape.millicpus and host.room.fits(shape, usable):
            able = sorted((share, index) for index, share in enumerate(shares) if share >= shape.share)
            return Allocation(host, tuple(index for _, index in able[: shape.devices]))
    return None


def best_fit(shape: Shape, hosts: list[Host]) -> Allocation | None:
    """The host with the least left: CPUs and GPUs count alike, each as a share of the largest host's."""
    hosts.sort(key=lambda host: host.room.millicpus / 128_000 + sum(host.room.shares) / 8000)
    return first_fit(shape, hosts)


def packed(nodes: list[NodeRow], rows: list[JobRow], *, heeds_models: bool = True) -> float:
    """In devices. Without `heeds_models`, the packer's record of demand leaves them out."""
    packer = Packer(Tariffs(Policy()))

    def choose(shape: Shape, hosts: list[Host]) -> Allocation | None:
        packer.note(shape if heeds_models else shape._replace(model=None))
        return allocations[0] if (allocations := packer.place(shape, hosts, 0.0)) else None

    return placed(nodes, rows, choose)


def replayed(nodes: list[NodeRow], rows: list[JobRow]) -> tuple[float, float]:
    """The devices that the whole engine places, and the seconds that it takes."""
    began = time.perf_counter()
    held = sum(one.row.devices for one in replay(rows, nodes, Tariffs(Policy()), len(rows)).stretches)
    return held, time.perf_counter() - began


def packing(args: argparse.Namespace, seed: int) -> None:
    rng = random.Random(seed)
    nodes, rows = draw(args.workloads / "alibaba-gpu-2023", rng)
    percent = 100 / sum(node.devices for node in nodes)

    def at_random(shape: Shape, hosts: list[Host]) -> Allocation | None:
        rng.shuffle(hosts)
        return first_fit(shape, hosts)

    print(f"    random {percent * placed(nodes, rows, at_random):.2f}% (published: 87.5%)")
    print(f"    best fit {percent * placed(nodes, rows, best_fit):.2f}% (published: 93.1%)")
    print(f"    edgesched {percent * packed(nodes, rows):.2f}% (target: over 93.1%; goal: 95.4%)")
    held, took_s = replayed(nodes, rows)
    print(f"    through the whole engine {percent * held:.2f}%, in {took_s:.0f} s")


def models(args: argparse.Namespace, seed: int) -> None:
    rng = random.Random(seed)
    nodes, rows = draw(args.workloads / "alibaba-gpu-2023", rng)
    percent = 100 / sum(node.devices for node in nodes)
    names = [node.device_model for node in nodes for _ in range(node.devices)]
    if not any(row.device_models for row in rows):
        rows = [
            row._replace(device_models=frozenset([rng.choice(names)]))
            if row.devices and rng.random() < 1 / 3
            else row
            for row in rows
        ]
    print(f"    best fit {percent * placed(nodes, rows, best_fit):.2f}%")
    blind = packed(nodes, rows, heeds_models=False)
    print(f"    edgesched, blind to the demand for models {percent * blind:.2f}%")
    print(f"    edgesched {percent * packed(nodes, rows):.2f}%")
    held, took_s = replayed(nodes, rows)
    print(f"    through the whole engine {percent * held:.2f}%, in {took_s:.0f} s")
    _, plain_s = replayed(nodes, [row._replace(device_models=frozenset()) for row in rows])
    print(f"    that is {took_s / plain_s:.1f} times as long as with no model asked for")


def carbon(args: argparse.Namespace, seed: int) -> None:
    tariffs = Tariffs(Policy(power=(Power(nodes="*", watts=300, carbon=CURVE),)))
    nodes = [NodeRow(f"n{number}", 8) for number in range(8)]
    for name, load in LOADS.items():
        rng, rows, left_s = random.Random(seed), [], load * 64 * 14 * DAY_S
        while left_s > 0:
            devices, duration_s = rng.choice((1, 1, 2, 4, 8)), rng.uniform(0.5, 4) * HOUR_S
            row = JobRow(str(len(rows)), rng.uniform(0, 14 * DAY_S), "", devices, duration_s, duration_s)
            rows.append(row._replace(defer_s=rng.choice((0, DAY_S))))
            left_s -= devices * duration_s
        deferrable = {row.id for row in rows if row.defer_s}
        grams, starts = [], {}
        for jobs in ([row._replace(defer_s=0) for row in rows], rows):
            runs = [one for one in replay(jobs, nodes, tariffs).stretches if one.row.id in deferrable]
            bills = (tariffs.bill(tariffs.of(one.nodes[0][0]), one.start_s, one.end_s) for one in runs)
            grams.append(sum(one.row.devices * bill.carbon_g for one, bill in zip(runs, bills, strict=True)))
            starts = {one.row.id: one.start_s - one.row.submit_s for one in reversed(runs)}
        show(f"{name} load ({load:.0%}): % less carbon", 100 * (1 - grams[1] / grams[0]), least=20)
        late = sum(starts.get(job, math.inf) > DAY_S for job in deferrable)
        show(f"{name} load: of {len(deferrable)} deferrable jobs, late", late, most=0)


PARTS = {part.__name__: part for part in (contended, packing, models, carbon)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first", type=int, default=1, help="the seed to start from")
    parser.add_argument("--nodes", default="32x8", help="of the contended cluster")
    args = parser.parse_args()
    for name in [args.only] if args.only else PARTS:
        for seed in range(args.first, args.first + args.seeds):
            print(f"{name}, seed {seed}", flush=True)
            PARTS[name](args, seed)


if __name__ == "__main__":
    main()
