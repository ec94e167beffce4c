"""`edgesched ca`."""

import click

from edgesched._protocol.wire import GetAuthority
from edgesched._security.local_names import WHICH_VERIFY
from edgesched._security.public_authority import authority_pem
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.commands.token import token_to_show
from edgesched_agent.config.escaping import remark


@click.command("ca")
@client_options
def ca(client: Client) -> None:
    """Print the certificate that MQTT and HTTPS clients trust.

    It is no secret, and is the same on every node. With only a credential, the mesh is asked for it.
    """
    target = client.target()
    pem = authority_pem(token_to_show(target.folder)) if target.folder else client.ask(GetAuthority(), str)
    client.confirm({"mesh": target.credential.mesh, "certificate": pem}, *pem.splitlines())
    if not client.as_json:
        remark(WHICH_VERIFY)
