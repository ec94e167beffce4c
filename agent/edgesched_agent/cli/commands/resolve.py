"""`edgesched resolve`."""

import click

from edgesched._protocol.views import ConflictView
from edgesched._protocol.wire import ResolveConflict
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.options import word
from edgesched_coordinator.cluster.conflicts import subject_of


@click.command("resolve")
@click.argument("change", metavar="ID", type=word)
@client_options
def resolve(client: Client, change: str) -> None:
    """Choose among changes that were made on both sides of a split network.

    `status` lists them, each with its ID. The others are dropped, but a model keeps them as earlier versions.
    """
    view = client.run(lambda connection: connection.call_long(ResolveConflict(change), ConflictView))
    client.confirm(view, f"The {subject_of(view)} is now {view.in_force}")
