"""`edgesched policy`."""

import time

import click

from edgesched._protocol.usage import PolicyView
from edgesched._protocol.wire import ApplyPolicy, GetPolicy
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.simulation.warnings import forecast_warnings, policy_warnings
from edgesched_agent.config.escaping import remark
from edgesched_agent.config.policy.reader import read_policy
from edgesched_agent.config.policy.writer import policy_document, policy_toml


@click.group("policy")
def policy() -> None:
    """Set the accounts' budgets and caps; show them."""


@policy.command("apply")
@click.argument("file")
@client_options
def apply(client: Client, file: str) -> None:
    """Replace the mesh's policy with a TOML file. An empty file removes the policy."""
    given = read_policy(file, applied_s=(now_s := round(time.time())))
    view = client.ask(ApplyPolicy(given.policy), PolicyView)
    for warning in (
        *given.warnings,
        *policy_warnings(view.policy, view.nodes, view.devices),
        *forecast_warnings(view.policy, now_s, now_s),
    ):
        remark(f"warning: {warning}")
    accounts, devices = _count(len(view.budgets), "account"), _count(view.devices, "accelerator")
    client.confirm(_json_fields(view), f"Applied the policy, for {accounts} and {devices}")


@policy.command("show")
@client_options
def show(client: Client) -> None:
    """Print the mesh's policy, as a file that can be applied again."""
    view = client.ask(GetPolicy(), PolicyView)
    devices = _count(view.devices, "device")
    remarks = {name: f"now {round(budget, 2):g} of {devices}" for name, budget in view.budgets.items()}
    client.confirm(_json_fields(view), *policy_toml(view.policy, remarks).split("\n"))


def _json_fields(view: PolicyView) -> dict[str, object]:
    return {**policy_document(view.policy), "devices": view.devices, "budget_devices": view.budgets}


def _count(number: float, noun: str) -> str:
    return f"{number:,g} {noun}{'s' * (number != 1)}"
