"""`edgesched leave-etcd`."""

import asyncio
import os

import click

from edgesched_agent.config.exits import BadInput
from edgesched_agent.config.sources import SETTINGS, resolve

_OPTIONS = [
    click.Option([setting.flag], metavar=setting.metavar, help=setting.help)
    for setting in SETTINGS
    if setting.key == "state_dir" or setting.key.startswith("etcd")
]


@click.command("leave-etcd", params=[*_OPTIONS])
@click.option("--config", metavar="FILE", envvar="EDGESCHED_CONFIG", help="The agent's TOML file.")
@click.option("--abandon", is_flag=True, help="etcd is gone for good: go on without the tasks in it.")
@click.pass_context
def command(context: click.Context, /, config: str | None, abandon: bool, **flags: object) -> None:
    """Move a stopped mesh's ledger from etcd to this node.

    Then start every agent without --etcd.
    """
    from edgesched_agent.cluster.etcd.export import leave_etcd
    from edgesched_agent.storage.identity import claim_folder

    flags["state_dir"] = flags["state_dir"] or context.find_root().params["state_dir"]
    settings, _ = resolve(flags, os.environ, config)
    if not (settings.etcd or abandon):
        raise BadInput("say where etcd is, with --etcd or --config")
    folder = settings.state_dir
    if not folder.is_dir():
        raise BadInput(f"there is no state folder {folder}; name the agent's with --state-dir")
    if folder.stat().st_uid != os.geteuid():
        raise BadInput(f"run this as the user who owns {folder}, or the agent could not read what it writes")
    with claim_folder(folder):
        tasks = asyncio.run(leave_etcd(settings, abandon=abandon))
    moved = (
        "The tasks in etcd are given up" if abandon else f"Moved {tasks:,} task{'s' * (tasks != 1)} from etcd"
    )
    click.echo(f"{moved}. Start every agent without --etcd, this one first.")
