"""`edgesched simulate`."""

import contextlib
import math
import os
import signal
import sys
from pathlib import Path

import click

from edgesched._policy import Policy
from edgesched_agent.cli import files, terminal
from edgesched_agent.cli.exits import BadInput
from edgesched_agent.cli.options import json_option
from edgesched_agent.cli.policy_file import PolicyFile, read_policy
from edgesched_agent.cli.quantities import parse_duration
from edgesched_agent.cli.simulation.doubts import doubts, some
from edgesched_agent.cli.simulation.figures import figures_of, timeline_of
from edgesched_agent.cli.simulation.lists import read_jobs, read_nodes
from edgesched_agent.cli.simulation.report import report_html
from edgesched_agent.cli.simulation.runs_file import runs_csv
from edgesched_agent.cli.views.simulation import summary_lines
from edgesched_coordinator.sharing.replay import JobRow, replay
from edgesched_coordinator.sharing.tariffs import Tariffs


@click.command("simulate")
@click.argument("jobs", metavar="JOBS.csv")
@click.option("--policy", metavar="FILE", help="Budgets, caps and power. Default: one account for all.")
@click.option("--nodes", metavar="NxD|FILE", required=True, help="Such as 32x8, or a CSV list of nodes.")
@click.option("--until", metavar="DURATION", type=parse_duration, help="When to stop, such as 3600 or 30d.")
@click.option("--runs", metavar="OUT.csv", help="Write where and when each job ran.")
@click.option("--report", metavar="OUT.html", help="Write a page with plots.")
@json_option
def command(
    jobs: str,
    policy: str | None,
    nodes: str,
    until: float | None,
    runs: str | None,
    report: str | None,
    as_json: bool,
) -> None:
    """Try a policy on a list of jobs. Needs no mesh.

    The list's columns are id, submit_s, account, devices, duration_s, min_runtime_s and priority; and
    optionally cpus, memory_bytes, device_model and defer_s.
    """
    warnings: list[str] = []

    def warn(warning: str) -> None:
        warnings.append(warning)
        terminal.remark(f"warning: {warning}")

    given = PolicyFile(Policy()) if policy is None else read_policy(policy)
    _refuse_clashes([jobs, nodes, policy, *given.forecast_files], [runs, report, "-" if as_json else None])
    rows, hosts = read_jobs(jobs, warn), read_nodes(nodes, warn)
    tariffs, devices = Tariffs(given.policy, given.start_s), sum(host.devices for host in hosts)
    for doubt in doubts(rows, hosts, tariffs):
        warn(doubt)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that drafts are removed
    with contextlib.ExitStack() as stack:
        # Opened first, as a path that cannot be written should not cost a whole simulation.
        runs_file, report_file = (
            None if name is None else stack.enter_context(files.whole_or_nothing(name))
            for name in (runs, report)
        )
        with terminal.share_bar(
            "Simulating", min(until or math.inf, _likely_end_s(rows, devices))
        ) as progress:
            played = replay(rows, hosts, tariffs, until or math.inf, progress)
        if played.unplaceable:
            named = some("job", [row.id for row in played.unplaceable])
            warn(f"{named} could never run: no node has the devices, model, CPUs and memory asked for")
        figures = figures_of(rows, devices, played, tariffs)
        if runs_file:
            runs_file.write(runs_csv(played.stretches).encode())
        if report_file:
            by_node = {host.name: host.devices for host in hosts}
            timeline = timeline_of(by_node, played, tariffs) if played.stretches and played.end_s else None
            title = f"Simulation of {'stdin' if jobs == '-' else Path(jobs).name}"
            report_file.write(report_html(title, figures, timeline, warnings).encode())
    if as_json:
        terminal.show_json(figures)
    elif "-" not in (runs, report):
        terminal.show(summary_lines(figures))


def _refuse_clashes(inputs: list[str | None], outputs: list[str | None]) -> None:
    if inputs.count("-") > 1:
        raise BadInput("only one file can come from stdin")
    if outputs.count("-") > 1:
        raise BadInput("only one of --runs, --report and --json can go to stdout")
    taken = {os.path.realpath(name) for name in inputs if name and name != "-"}
    for name in outputs:
        if name and name not in ("-", os.devnull):
            if (path := os.path.realpath(name)) in taken:
                raise BadInput(f"{name} is also an input or the other output, which would be overwritten")
            taken.add(path)


def _likely_end_s(rows: list[JobRow], devices: int) -> float:
    work_s = sum(row.devices * row.duration_s for row in rows if row.devices <= devices) / max(1, devices)
    return max(1.0, work_s, *(row.submit_s + row.duration_s for row in rows))
