"""`edgesched forget`."""

import click

from edgesched._protocol.wire import ForgetNode
from edgesched_agent.cli import completion, terminal
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.options import word
from edgesched_agent.config.escaping import say


@click.command("forget")
@click.argument("node", type=word, shell_complete=completion.nodes)
@client_options
def command(client: Client, node: str) -> None:
    """Drop a node that is down for good, so that no task waits for it."""
    client.ask(ForgetNode(node), str)
    if client.as_json:
        terminal.show_json({"node": node, "forgotten": True})
    else:
        say(f"Forgot {node}")
