"""Runs the fault simulator: many seeds with totals, or one with its trace.

Usage: .venv/bin/python -m benchmarks.simulate [--seeds 10000] [--first 0] [--jobs 1] | --seed N
"""

import argparse
import gc
import multiprocessing
import sys
import time
from collections import Counter
from typing import NamedTuple

from tests.simulator.history import replay_command, run

_SEEDS_AT_A_TIME = 16  # one of each kind of history


class Outcome(NamedTuple):
    seed: int
    counts: Counter[str]
    error: str | None
    cpu_s: float


def run_one(seed: int) -> Outcome:
    began = time.process_time()
    try:
        counts, error = run(seed), None
    except Exception as raised:  # noqa: BLE001 - the replay shows its traceback
        counts, error = Counter(), repr(raised)
    gc.collect()
    return Outcome(seed, counts, error, time.process_time() - began)


def collect_between_seeds() -> None:
    """Most of what a history makes lives until it ends, so collecting sooner finds little."""
    gc.disable()
    gc.freeze()


def run_many(seeds: range, jobs: int) -> list[int]:
    """Returns those that failed."""
    times: Counter[str] = Counter()
    histories: Counter[str] = Counter()
    failed, began, cpu_s = [], time.monotonic(), 0.0
    with multiprocessing.get_context("fork").Pool(jobs, collect_between_seeds) as pool:
        for outcome in pool.imap(run_one, seeds, _SEEDS_AT_A_TIME):
            times.update(outcome.counts)
            histories.update(outcome.counts.keys())
            cpu_s += outcome.cpu_s
            if outcome.error:
                failed.append(outcome.seed)
                replay = replay_command(outcome.seed)
                print(f"seed {outcome.seed}: {outcome.error}; replay with: {replay}", flush=True)
    print(f"{'':<34}{'times':>12}{'in seeds':>10}")
    for what in sorted(times):
        print(f"{what:<34}{times[what]:>12,}{histories[what]:>10,}")
    took = f"{time.monotonic() - began:.0f} s ({cpu_s:.1f} s of one core)"
    print(f"{len(seeds) - len(failed):,} of {len(seeds):,} seeds passed, from seed {seeds.start}, in {took}")
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs the fault simulator.")
    parser.add_argument("--seeds", type=int, default=1000, help="how many histories to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to run them in")
    parser.add_argument("--seed", type=int, help="replay this one, with its trace")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.seed is not None:
        run(options.seed, print)
        print(f"seed {options.seed} passed")
    elif failed := run_many(range(options.first, options.first + options.seeds), options.jobs):
        sys.exit(f"failed: {' '.join(map(str, failed))}")


if __name__ == "__main__":
    main()
