"""Small tasks a second, beside another checkout of edgesched. Both meshes stay up, and take turns.

Usage: .venv/bin/python -m benchmarks.versus OTHER_CHECKOUT     (after its own scripts/setup --dev)
"""

import argparse
import contextlib
import statistics
import subprocess
from pathlib import Path

from tests.support.harness import ROOT

TURNS = 9
# It runs in each checkout, with that one's code.
LOAD = """
import sys, tempfile, time
from benchmarks.basics import ANSWER, sdk_task
from tests.support.harness import Site

with tempfile.TemporaryDirectory() as folder, Site(folder) as site:
    with site.start("a", "b", "c")["a"].connect() as mesh:
        for line in sys.stdin:
            fields, began = {"needs": {"device_type": "cpu"}, "durable": int(line) == 1}, time.perf_counter()
            for result in mesh.map(sdk_task(**fields) for _ in range(3000)):
                assert result.outputs[0].tolist() == ANSWER
            print(3000 / (time.perf_counter() - began), flush=True)
"""


def start(checkout: Path) -> subprocess.Popen[str]:
    argv, pipe = [checkout / ".venv/bin/python", "-c", LOAD], subprocess.PIPE
    return subprocess.Popen(argv, cwd=checkout, stdin=pipe, stdout=pipe, text=True)


def tasks_per_s(load: subprocess.Popen[str], *, durable: bool) -> float:
    print(int(durable), file=load.stdin, flush=True)
    return float(load.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    checkouts = ROOT, parser.parse_args().other.absolute()
    with contextlib.ExitStack() as stack:
        loads = [stack.enter_context(start(checkout)) for checkout in checkouts]
        for load in loads:
            tasks_per_s(load, durable=True)  # warms it up
        print(f"{'':14}{'this':>8}{'other':>8}   ratio: median (range over {TURNS} turns)")
        for name, durable in (("durable", True), ("not durable", False)):
            rates: dict[subprocess.Popen[str], list[float]] = {load: [] for load in loads}
            for turn in range(TURNS):
                for load in loads[:: -1 if turn % 2 else 1]:
                    rates[load].append(tasks_per_s(load, durable=durable))
            ratios = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
            medians = "".join(f"{statistics.median(own):8,.0f}" for own in rates.values())
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{name:14}{medians}   {statistics.median(ratios):.2f} ({spread})")


if __name__ == "__main__":
    main()
