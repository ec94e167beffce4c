"""Runs the real placement code on simulated mixed nodes, against round robin, least-loaded and HEFT.

Usage: .venv/bin/python -m benchmarks.placement [--seeds 3] [--graphs 100] [--only PART]
"""

import argparse
import random
from collections import Counter
from itertools import chain
from statistics import fmean, median

from benchmarks.mixed import heft, workloads
from benchmarks.mixed.baselines import LeastLoaded, LeastLoadedFastest, RoundRobin
from benchmarks.mixed.hardware import BOARD, CONVOLVE, GRAPH_ROUTINES, MINI, MIXES, REPROGRAM_MS, Box
from benchmarks.mixed.ours import Ours
from benchmarks.mixed.world import Job, World, luck_of, play, play_in_order

STREAM_JOBS = 2000
LOADS = (0.2, 0.6)
SIZES = {"1 KiB": 1 << 8, "64 KiB": 1 << 14, "1 MiB": 1 << 18, "16 MiB": 1 << 22}


def types_by_size(mix, seed):
    """One kernel, a job at a time, from cold. Returns where the second half ran, by size."""
    chance, world = random.Random(seed), World(MIXES[mix])
    sizes = [chance.choice(list(SIZES)) for _ in range(400)]
    jobs = [Job(f"t{i}", CONVOLVE, SIZES[size], luck_of(chance)) for i, size in enumerate(sizes)]
    play_in_order(Ours(world), jobs, in_flight=1)
    types = {size: Counter() for size in SIZES}
    for job, size in list(zip(jobs, sizes, strict=True))[200:]:
        types[size][world.models[world.placed[job.id]].type] += 1
    return types


def quickest_type(mix, size):
    world = World(MIXES[mix])
    orders, _ = heft.plan(world, [Job("t", CONVOLVE, SIZES[size])])
    return next(world.models[device].type for device, order in orders.items() if order)


def mean_completion_ms(kind, mix, load, seed, count=STREAM_JOBS):
    """From cold: nothing is built, and nothing has been learned."""
    jobs = workloads.stream(random.Random(seed), MIXES[mix], count, load)
    return fmean(ended_ms - job.at_ms for job, ended_ms in play(kind(World(MIXES[mix])), jobs).items())


def makespans_ms(mix, seed, graphs, *, calibrated, noisy=True):
    """Ours, HEFT's plan as carried out with the same noise, and as planned; for each graph."""
    chance, world, theirs = random.Random(seed), World(MIXES[mix]), World(MIXES[mix])
    ours = Ours(world)
    if calibrated:
        play(ours, workloads.calibration(random.Random(seed), world.models))
    for number in range(graphs):
        jobs = workloads.graph(chance, f"g{number}")
        for job in () if noisy else jobs:
            job.luck = 1.0
        # HEFT knows nothing of warm-ups, so it is spared them.
        theirs.warm = {device: {routine.name for routine in GRAPH_ROUTINES} for device in theirs.models}
        orders, planned_ms = heft.plan(theirs, jobs)
        yield max(play(ours, jobs).values()), heft.follow(theirs, orders), planned_ms


def reprogrammings(boards, run_ms, in_flight, seed):
    """For 200 jobs that alternate between two images, from cold. Returns each board's loads, and the time."""
    world = World([Box("a", (MINI, *[BOARD] * boards))])
    jobs = workloads.alternating(random.Random(seed), 200, run_ms, BOARD)
    play_in_order(Ours(world), jobs, in_flight)
    return sorted(world.loads.values()), world.now_ms


def print_sizes(options):
    print("Share of one kernel's jobs that run on a CPU, with no hints: the last 200 of 400, from cold")
    print("  In brackets, the type that is truly quickest, with the way there and back.")
    for mix in MIXES:
        runs = [types_by_size(mix, seed) for seed in range(options.seeds)]
        cells = []
        for size in SIZES:
            types = sum((run[size] for run in runs), Counter())
            share = 100 * types["cpu"] / types.total()
            cells.append(f"{size}: {share:3.0f}% ({quickest_type(mix, size):<4})")
        print(f"  {mix:<8}", "   ".join(cells))


def print_streams(options):
    print(f"Mean completion time of {STREAM_JOBS:,} jobs from cold, and ours as a share of each other's")
    print(
        f"  {'mix':<8}{'load':>5}{'ours':>10}{'round robin':>22}{'least-loaded':>22}{'... fastest first':>22}"
    )
    for mix in MIXES:
        for load in LOADS:
            ours, *others = (
                fmean(mean_completion_ms(kind, mix, load, seed) for seed in range(options.seeds))
                for kind in (Ours, RoundRobin, LeastLoaded, LeastLoadedFastest)
            )
            cells = "".join(f"{ms:>12,.0f} ms {ours / ms:>6.2f}" for ms in others)
            print(f"  {mix:<8}{load:>5}{ours:>7,.0f} ms{cells}")


def print_graphs(options):
    print(f"Makespan of {options.graphs} random graphs on each mix, as the mean of its ratios to HEFT's")
    print("  Ours is sent a job at a time. HEFT has the whole graph, the true costs, and no warm-ups.")
    for calibrated, noisy, how in (
        (True, True, "Each kernel has run 9 times on each device before"),
        (True, False, "The same, and the graphs have no noise, so HEFT's costs are exact"),
        (False, True, "Nothing has been built or learned before the first graph"),
    ):
        print(f"  {how}:")
        print(
            f"  {'mix':<8}{'to its plan, run with our noise':>34}{'median':>8}{'worst':>8}{'to its plan':>14}"
        )
        runs = {
            m: list(makespans_ms(m, options.graph_seed, options.graphs, calibrated=calibrated, noisy=noisy))
            for m in MIXES
        }
        for mix, some in (runs | {"all": list(chain(*runs.values()))}).items():
            ratios = [ours / followed for ours, followed, _ in some]
            planned = fmean(ours / planned for ours, _, planned in some)
            print(
                f"  {mix:<8}{fmean(ratios):>34.3f}{median(ratios):>8.2f}{max(ratios):>8.2f}{planned:>14.3f}"
            )


def print_boards(options):
    print(
        f"Loads of 200 jobs that alternate between two images, with a modelled {REPROGRAM_MS / 1000:g} s each"
    )
    for boards in (1, 2):
        for in_flight, how in ((200, "at once"), (64, "64 in flight")):
            cells = []
            for run_ms in (1, 20, 200):
                runs = [reprogrammings(boards, run_ms, in_flight, seed) for seed in range(options.seeds)]
                loads, took_ms = max(runs, key=lambda run: sum(run[0]))
                cells.append(f"{run_ms} ms jobs: {'+'.join(map(str, loads))} in {took_ms / 1000:4.1f} s")
            print(f"  {boards} board{'s' * (boards > 1):<1} {how:<13}", "   ".join(cells))


PARTS = {"boards": print_boards, "sizes": print_sizes, "streams": print_streams, "graphs": print_graphs}


def main():
    parser = argparse.ArgumentParser(description="Compares placement with other schedulers, in simulation.")
    parser.add_argument("--seeds", type=int, default=3, help="how many runs of each stream")
    parser.add_argument("--graphs", type=int, default=100, help="how many graphs on each mix")
    parser.add_argument("--graph-seed", type=int, default=0, help="the seed of the graphs")
    parser.add_argument("--only", choices=PARTS)
    options = parser.parse_args()
    for name, part in PARTS.items():
        if options.only in (None, name):
            part(options)


if __name__ == "__main__":
    main()
