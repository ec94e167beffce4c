"""`edgesched simulate`."""

import math

import click

from edgesched._policy import Policy
from edgesched_agent.cli import files, terminal
from edgesched_agent.cli.policy_file import PolicyFile, read_policy
from edgesched_agent.cli.quantities import parse_duration
from edgesched_agent.cli.simulation.lists import read_jobs, read_nodes
from edgesched_agent.cli.simulation.runs_file import runs_csv
from edgesched_coordinator.sharing.replay import replay
from edgesched_coordinator.sharing.tariffs import Tariffs


@click.command("simulate")
@click.argument("jobs")
@click.option("--policy")
@click.option("--nodes", required=True)
@click.option("--until", type=parse_duration)
@click.option("--runs")
def command(jobs: str, policy: str | None, nodes: str, until: float | None, runs: str | None) -> None:
    """Replay a list of jobs through the scheduler."""
    tariffs = Tariffs(*(read_policy(policy) if policy else PolicyFile(Policy())))
    rows, hosts = read_jobs(jobs, terminal.remark), read_nodes(nodes, terminal.remark)
    played = replay(rows, hosts, tariffs, until or math.inf)
    if runs:
        with files.whole_or_nothing(runs) as file:
            file.write(runs_csv(played.stretches).encode())
