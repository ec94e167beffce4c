"""`edgesched ca`."""

import click

from edgesched._protocol.wire import GetAuthority
from edgesched._security.public_authority import authority_pem
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.config.stored_token import read_token


@click.command("ca")
@client_options
def ca(client: Client) -> None:
    """Print the certificate that MQTT and HTTPS clients trust.

    It is no secret, and is the same on every node. With only a credential, the mesh is asked for it.
    """
    target = client.target()
    pem = authority_pem(read_token(target.folder)) if target.folder else client.ask(GetAuthority(), str)
    client.confirm({"mesh": target.credential.mesh, "certificate": pem}, *pem.splitlines())
