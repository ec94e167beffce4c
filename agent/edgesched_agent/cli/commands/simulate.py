"""`edgesched simulate`."""

import contextlib
import math
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import click

from edgesched._spec.policy import Policy
from edgesched_agent.cli import files, terminal
from edgesched_agent.cli.options import json_option
from edgesched_agent.cli.simulation.comparison import comparison_lines
from edgesched_agent.cli.simulation.figures import figures_of, timeline_of
from edgesched_agent.cli.simulation.inputs import Warn, read_jobs, read_nodes
from edgesched_agent.cli.simulation.plots import COLOURS
from edgesched_agent.cli.simulation.report import report_html
from edgesched_agent.cli.simulation.runs_file import runs_csv
from edgesched_agent.cli.simulation.summary import summary_lines
from edgesched_agent.cli.simulation.warnings import forecast_warnings, input_warnings
from edgesched_agent.config.csv_files import some
from edgesched_agent.config.escaping import printable, remark
from edgesched_agent.config.exits import BadInput
from edgesched_agent.config.policy.forecast_times import UNIX_TIME_S
from edgesched_agent.config.policy.reader import PolicyFile, read_policy
from edgesched_agent.config.quantities import parse_duration
from edgesched_coordinator.fairshare.engine.replay import JobRow, NodeRow, Replay, replay
from edgesched_coordinator.state.tariffs import Tariffs

_MOST_POLICIES = len(COLOURS)


@click.command("simulate")
@click.argument("jobs", metavar="JOBS.csv")
@click.option(
    "--policy",
    "policies",
    metavar="FILE",
    multiple=True,
    help="A policy file. Repeat it to compare policies. Default: one account for all.",
)
@click.option(
    "--nodes",
    metavar="NxD|FILE",
    required=True,
    help="32x8 for 32 nodes of 8 devices, or a CSV list of nodes.",
)
@click.option("--until", metavar="DURATION", type=parse_duration, help="When to stop, such as 3600 or 30d.")
@click.option("--runs", metavar="OUT.csv", help="Write where and when each job ran.")
@click.option("--report", metavar="OUT.html", help="Write a page with plots.")
@json_option
def simulate(
    jobs: str,
    policies: tuple[str, ...],
    nodes: str,
    until: float | None,
    runs: str | None,
    report: str | None,
    as_json: bool,
) -> None:
    """Try a policy on a list of jobs, or compare several. Needs no mesh.

    The list's columns are id, submit_s, account, devices, duration_s, min_runtime_s and priority; and
    optionally cpus, memory_bytes, device_model and defer_s.
    """
    warnings: list[str] = []

    def warn(warning: str) -> None:
        warnings.append(warning)
        remark(f"warning: {warning}")

    outputs = [runs, report, "-" if as_json else None]
    _refuse_clashes([jobs, nodes, *policies], outputs)
    rows, hosts = read_jobs(jobs, warn), read_nodes(nodes, warn)
    first_s = min(row.submit_s for row in rows)
    if start_s := first_s if first_s >= UNIX_TIME_S else None:
        rows = [row._replace(submit_s=row.submit_s - first_s) for row in rows]
    given = {name: read_policy(path, start_s) for name, path in _named(policies).items()}
    given = given or {"": PolicyFile(Policy())}
    _refuse_clashes([path for one in given.values() for path in one.forecast_files], outputs)
    tariffs = {name: Tariffs(one.policy, one.start_s) for name, one in given.items()}
    _warn_of({n: [*one.warnings, *input_warnings(rows, hosts, tariffs[n])] for n, one in given.items()}, warn)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that drafts are removed
    with contextlib.ExitStack() as stack:
        # Opened first, as a path that cannot be written should not cost a whole simulation.
        runs_file, report_file = (
            None if name is None else stack.enter_context(files.whole_or_nothing(name))
            for name in (runs, report)
        )
        replayed = {name: _play(rows, hosts, tariffs[name], until or math.inf) for name in given}
        _warn_of({name: _later_warnings(one, replayed[name]) for name, one in given.items()}, warn)
        by_node = {host.name: host.devices for host in hosts}
        figures = [
            figures_of(rows, sum(by_node.values()), replayed[name], tariffs[name], name, ran_out=not until)
            for name in given
        ]
        if runs_file:
            stretches = {name: one.stretches for name, one in replayed.items()}
            runs_file.write(runs_csv(stretches, start_s or 0.0).encode())
        if report_file:
            end_s = max(one.end_s for one in figures)
            timelines = {
                name: timeline_of(by_node, replayed[name], tariffs[name], end_s) for name in given if end_s
            }
            title = f"Simulation of {'stdin' if jobs == '-' else Path(jobs).name}"
            report_file.write(report_html(title, figures, timelines, warnings).encode())
    if as_json:
        terminal.show_json({"policies": figures} if len(figures) > 1 else figures[0])
    elif "-" not in (runs, report):
        terminal.show(comparison_lines(figures) if len(figures) > 1 else summary_lines(figures[0]))


def _named(paths: Sequence[str]) -> dict[str, str]:
    """By their files' names, or by their paths where those are alike."""
    if len(paths) > _MOST_POLICIES:
        raise BadInput(f"at most {_MOST_POLICIES} policies can be compared")
    for names in (["stdin" if path == "-" else Path(path).name for path in paths], paths):
        if len(named := dict(zip(map(printable, names), paths, strict=True))) == len(paths):
            return named
    raise BadInput("--policy names the same file twice")


def _play(rows: list[JobRow], hosts: list[NodeRow], tariffs: Tariffs, until_s: float) -> Replay:
    devices = max(1, sum(host.devices for host in hosts))
    work_s = sum(row.devices * row.duration_s for row in rows if row.devices <= devices) / devices
    likely_s = max(1.0, work_s, *(row.submit_s + row.duration_s for row in rows))
    with terminal.progress_bar("Simulating", min(until_s, likely_s), is_guess=True) as progress:
        return replay(rows, hosts, tariffs, until_s, progress)


def _later_warnings(given: PolicyFile, replayed: Replay) -> list[str]:
    found = [*forecast_warnings(given.policy, given.start_s, given.start_s + replayed.end_s)]
    if replayed.unplaceable:
        named = some("job", [row.id for row in replayed.unplaceable])
        found.append(f"{named} could never run: no node has the devices, model, CPUs and memory asked for")
    return found


def _warn_of(by_policy: dict[str, list[str]], warn: Warn) -> None:
    """Each once, with the names of the policies if it does not hold for all."""
    holders = defaultdict(list)
    for name, found in by_policy.items():
        for warning in dict.fromkeys(found):
            holders[warning].append(name)
    for warning, names in holders.items():
        warn(warning if len(names) == len(by_policy) else f"{', '.join(names)}: {warning}")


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
