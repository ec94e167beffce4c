"""`edgesched explain`."""

import click

from edgesched._protocol.views import Explanation
from edgesched._protocol.wire import Explain
from edgesched_agent.cli import completion, terminal
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.options import word
from edgesched_agent.cli.views.explanation import explanation_lines


@click.command("explain")
@click.argument("task_id", metavar="ID", type=word, shell_complete=completion.task_ids())
@client_options
def command(client: Client, task_id: str) -> None:
    """Say why a task went where it did, or why it waits.

    Where several services have that id, write SERVICE/ID.
    """
    explanation = client.ask(Explain(task_id), Explanation)
    if client.as_json:
        terminal.show_json(explanation)
    else:
        terminal.show(explanation_lines(explanation))
