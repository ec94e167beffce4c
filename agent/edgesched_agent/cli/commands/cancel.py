"""`edgesched cancel`."""

import click

from edgesched._protocol.wire import Cancel
from edgesched._spec.results import present
from edgesched._spec.task import Report
from edgesched_agent.cli import completion, terminal
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.options import word
from edgesched_agent.config.escaping import say
from edgesched_agent.config.exits import Failed


@click.command("cancel")
@click.argument("task_id", metavar="ID", type=word, shell_complete=completion.task_ids(live=True))
@client_options
def command(client: Client, task_id: str) -> None:
    """Stop a task that waits or runs.

    Where several services have that id, write SERVICE/ID.
    """
    report = client.ask(Cancel(task_id), Report)
    if client.as_json:
        terminal.show_json(present(report))
    if report.state != "cancelled":
        raise Failed(f"task {report.id} has already {report.state}")
    if not client.as_json:
        say(f"Task {report.id} cancelled")
