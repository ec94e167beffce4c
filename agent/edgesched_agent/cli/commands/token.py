"""`edgesched token`."""

import json
from pathlib import Path

import click

from edgesched._state_dir import local_state_dir
from edgesched_agent.cli.options import json_option, state_dir_option
from edgesched_agent.config.stored_token import read_token


@click.command("token")
@state_dir_option
@json_option
def command(state_dir: str | None, as_json: bool) -> None:
    """Print the join token. Whoever has it has every right in the mesh."""
    token = read_token(Path(state_dir) if state_dir else local_state_dir())
    print(json.dumps({"mesh": token.mesh, "token": token.text()}) if as_json else token.text())
