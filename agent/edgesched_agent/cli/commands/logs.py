"""`edgesched logs`."""

import click

from edgesched._sdk.logs import LogReader
from edgesched_agent.cli import completion
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.command_output import CommandOutput
from edgesched_agent.cli.interrupts import run_interruptibly
from edgesched_agent.cli.options import word
from edgesched_agent.config.exits import Failed


@click.command("logs")
@click.argument("task_id", metavar="ID", type=word, shell_complete=completion.task_ids())
@click.option("--follow", "-f", is_flag=True, help="Go on until the task ends. Ctrl-C leaves it running.")
@click.option("--rank", metavar="N", type=click.IntRange(0), help="Only this member of a gang, from 0.")
@client_options
def command(client: Client, task_id: str, follow: bool, rank: int | None) -> None:
    """Print what a command has printed.

    All its attempts come in order. Its stdout goes to stdout, and its stderr to stderr.
    """
    transcript = CommandOutput(task_id, all_ranks=rank is None, narrate=False, as_json=client.as_json)

    async def show() -> None:
        async with client.connect() as connection:
            reader = LogReader(connection, task_id, transcript.tell)
            await (reader.follow(rank) if follow else reader.read(rank))
            await transcript.finish()

    try:
        run_interruptibly(show())
    finally:
        transcript.abandon()
    if transcript.unreachable:
        raise Failed("part of the log is on a node that cannot be reached; try again once it is back")
