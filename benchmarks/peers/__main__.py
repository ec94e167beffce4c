"""Runs edgesched and its peers on the same work, in turns, and checks every answer.

Usage: .venv/bin/python -m benchmarks.peers [CONTEST ...] [--chart FILE.svg]     Run nothing else beside it.
"""

import argparse
import tempfile
from pathlib import Path

import psutil

from benchmarks.peers.arena import install_peers
from benchmarks.peers.chart import chart
from benchmarks.peers.contests import CONTESTS, Figure
from benchmarks.peers.targets import verdicts


def number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CONTEST", help=", ".join(CONTESTS))
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - CONTESTS.keys():
        parser.error(f"no such contest: {', '.join(sorted(unknown))}")
    install_peers()
    figures: list[Figure] = []
    print(f"{'':38}{'':26}{'median':>9}{'p99':>9}{'spread':>8}")
    for name in arguments.names or CONTESTS:
        psutil.cpu_times_percent()
        with tempfile.TemporaryDirectory(prefix="p") as folder:
            for one in CONTESTS[name](Path(folder)):
                title = "" if figures and figures[-1].work == one.work else f"{one.work} ({one.unit})"
                p99 = one.p99 if one.unit == "ms" else None
                print(
                    f"{title:38}{one.who:26}{number(one.median):>9}{number(p99):>9}{one.spread:8.0%}",
                    flush=True,
                )
                figures.append(one)
        if (stolen := psutil.cpu_times_percent().steal) >= 1:
            print(f"Noisy: the hypervisor took {stolen:.0f}% of the cores' time during `{name}`.")
    print("\n| Work | edgesched | Peer | Ratio | Target | Met |\n|---|---|---|---|---|---|")
    for verdict in (found := list(verdicts(figures))):
        target = verdict.target
        peer, ratio = (
            (f"{target.peer}: {number(verdict.theirs)}", number(verdict.ratio)) if target.peer else ("", "")
        )
        bound = f"{'≤' if target.at_most else '≥'} {target.bound:g}"
        cells = [verdict.title, f"{number(verdict.ours)} {verdict.unit}", peer, ratio, bound]
        print("|", " | ".join(cells), "| Yes |" if verdict.is_met else "| **No** |")
    if arguments.chart:
        arguments.chart.write_text(chart(found))


if __name__ == "__main__":
    main()
