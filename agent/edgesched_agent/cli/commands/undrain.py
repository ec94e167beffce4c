"""`edgesched undrain`."""

import click

from edgesched._protocol.views import StatusView
from edgesched._protocol.wire import GetStatus, SetDrain
from edgesched_agent.cli import completion, terminal
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.options import word
from edgesched_agent.cli.views.drains import drain_report
from edgesched_agent.config.escaping import say


@click.command("undrain")
@click.argument("node", type=word, shell_complete=completion.nodes)
@client_options
def command(client: Client, node: str) -> None:
    """Let a drained node take work again, once it passes its health checks."""
    client.ask(SetDrain(node, False), str)
    view = next((one for one in client.ask(GetStatus(), StatusView).nodes if one.name == node), None)
    if client.as_json:
        terminal.show_json(drain_report(node, view))
    elif view is None or view.state == "down":
        say(f"{node} will take work when it returns")
    elif view.drain and view.drain.faults:
        say(f"{node} will take work once it passes its health checks: {'; '.join(view.drain.faults)}")
    else:
        say(f"{node} takes work again")
