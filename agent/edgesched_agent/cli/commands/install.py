"""`edgesched install` and `uninstall`."""

import contextlib
import os
import time
from typing import Any

import click

from edgesched._errors import Unreachable
from edgesched._protocol.views import StatusView
from edgesched._protocol.wire import GetStatus
from edgesched_agent.cli.client import Client
from edgesched_agent.cli.commands.agent import given_flags, setting_options
from edgesched_agent.config.escaping import remark, say
from edgesched_agent.ops.install import layout, steps
from edgesched_agent.ops.install.config import Configured, configure
from edgesched_agent.ops.install.system import System

_JOIN_S = 5.0


@click.command("install", params=setting_options())
@click.option("--dry-run", is_flag=True, help="Show what would be written and run, and change nothing.")
@click.option(
    "--root",
    metavar="DIR",
    type=click.Path(file_okay=False),
    help="Install below DIR, as for an image, and start nothing.",
)
def install(config: str | None, dry_run: bool, root: str | None, **flags: Any) -> None:
    """Run the agent as a systemd service. With no token it founds a mesh.

    It takes the settings of `edgesched agent`, and keeps those of an earlier install that are not given
    again. To join a mesh, paste or pipe its token into `sudo edgesched install --token-file -`.
    """
    if flags["token"] not in (None, "-"):
        remark("warning: --token shows in process lists and sudo's log; --token-file - reads it from stdin")
    system = System(root, dry_run=dry_run)
    configured = configure(system, given_flags(flags), os.environ, config)
    steps.install(system, configured)
    if dry_run:
        return
    say("")
    if not system.is_live:
        say(f"The service is installed below {system.root}.")
    elif not system.runs_systemd:
        say("The service is installed, but not started: systemd is not running here.")
    else:
        say("The service is running. See `sudo edgesched status`, and `sudo journalctl -u edgesched`.")
    if configured.founds:
        say(f"This box founds the mesh {configured.token.mesh!r}.")
    if configured.founds or (system.is_live and system.runs_systemd and not _report_other_nodes(configured)):
        say("To add a box: run `sudo edgesched token` here, and paste what it prints")
        say("into `sudo edgesched install --token-file -` there.")


def _report_other_nodes(configured: Configured) -> bool:
    """Whether there are any: with a wrong token or no multicast, an agent starts well and stays alone."""
    client, until = Client(str(configured.settings.state_dir), (), False), time.monotonic() + _JOIN_S
    while time.monotonic() < until:
        with contextlib.suppress(Unreachable):
            status = client.ask(GetStatus(), StatusView)
            if (up := sum(node.state != "down" for node in status.nodes)) > 1:
                say(f"It is one of {up} nodes in the mesh {status.mesh!r}.")
                return True
        time.sleep(0.25)
    say("It has found no other node. If there is one, `sudo edgesched doctor` says why.")
    return False


@click.command("uninstall")
@click.option("--purge", is_flag=True, help="Also delete the settings, the token and all this node's data.")
@click.option("--dry-run", is_flag=True, help="Show what would be removed, and change nothing.")
@click.option("--root", metavar="DIR", type=click.Path(file_okay=False), help="Remove from below DIR.")
def uninstall(purge: bool, dry_run: bool, root: str | None) -> None:
    """Stop and remove the systemd service. The settings and the data stay."""
    system = System(root, dry_run=dry_run)
    was_installed = system.path(layout.UNIT).exists()
    state_dir = steps.uninstall(system, purge=purge)
    if not was_installed:
        say("The service is not installed.")
    kept = [str(system.path(path)) for path in (layout.SETTINGS_DIR, state_dir) if system.path(path).exists()]
    if kept and not purge:
        say(f"Kept {' and '.join(kept)}: `install` takes them up again, and --purge deletes them.")
