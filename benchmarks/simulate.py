"""Runs the fault simulator: many seeds with totals, or one with its trace.

Usage: .venv/bin/python -m benchmarks.simulate [--seeds 10000] [--first 0] | --seed N
"""

import argparse
import sys
import time
from collections import Counter

from tests.simulator.history import replay_command, run


def run_many(seeds: range) -> int:
    """Returns how many failed."""
    times: Counter[str] = Counter()
    histories: Counter[str] = Counter()
    failed, began, began_cpu = 0, time.monotonic(), time.process_time()
    for seed in seeds:
        try:
            counts = run(seed)
        except Exception as error:  # noqa: BLE001 - the replay shows its traceback
            failed += 1
            print(f"seed {seed}: {error!r}; replay with: {replay_command(seed)}", flush=True)
        else:
            times.update(counts)
            histories.update(counts.keys())
    print(f"{'':<34}{'times':>12}{'in seeds':>10}")
    for what in sorted(times):
        print(f"{what:<34}{times[what]:>12,}{histories[what]:>10,}")
    took = f"{time.monotonic() - began:.0f} s ({time.process_time() - began_cpu:.0f} s of one core)"
    print(f"{len(seeds) - failed:,} of {len(seeds):,} seeds passed, from seed {seeds.start}, in {took}")
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs the fault simulator.")
    parser.add_argument("--seeds", type=int, default=1000, help="how many histories to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--seed", type=int, help="replay this one, with its trace")
    options = parser.parse_args()
    if options.seed is not None:
        run(options.seed, print)
        print(f"seed {options.seed} passed")
    elif run_many(range(options.first, options.first + options.seeds)):
        sys.exit(1)


if __name__ == "__main__":
    main()
