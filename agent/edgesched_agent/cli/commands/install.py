"""`edgesched install`."""

import contextlib
import os
import time
from typing import Any

import click

from edgesched._errors import Unreachable
from edgesched._protocol.views import StatusView
from edgesched._protocol.wire import GetStatus
from edgesched_agent.cli.client import Client
from edgesched_agent.cli.commands.agent import command as agent
from edgesched_agent.config.escaping import remark, say
from edgesched_agent.ops.install import steps
from edgesched_agent.ops.install.config import Configured, configure
from edgesched_agent.ops.install.system import System

_JOIN_S = 5.0


@click.command("install", params=list(agent.params))
@click.option("--dry-run", is_flag=True, help="Show what would be written and run, and change nothing.")
@click.option(
    "--root", metavar="DIR", type=click.Path(file_okay=False), help="Write below DIR; start nothing."
)
@click.pass_context
def command(
    context: click.Context, /, config: str | None, dry_run: bool, root: str | None, **flags: Any
) -> None:
    """Run the agent as a systemd service. With no token it founds a mesh.

    It takes the settings of `edgesched agent`, and keeps those of an earlier install that are not given
    again. To join a mesh, paste or pipe its token into `sudo edgesched install --token-file -`.
    """
    if flags["token"] not in (None, "-"):
        remark("warning: --token shows in process lists and sudo's log; --token-file - reads it from stdin")
    flags["state_dir"] = flags["state_dir"] or context.find_root().params["state_dir"]
    box = System(root, dry_run=dry_run)
    configured = configure(box, flags, os.environ, config)
    steps.install(box, configured)
    if dry_run:
        return
    say("")
    if not box.is_live:
        say(f"The service is installed below {box.root}.")
    elif not box.runs_systemd:
        say("The service is installed, but not started: systemd is not running here.")
    else:
        say("The service is running. See `sudo edgesched status`, and `sudo journalctl -u edgesched`.")
    if configured.founds:
        say(f"This box founds the mesh {configured.token.mesh!r}.")
    if configured.founds or (box.is_live and box.runs_systemd and not _report_company(configured)):
        say("To add a box: run `sudo edgesched token` here, and paste what it prints")
        say("into `sudo edgesched install --token-file -` there.")


def _report_company(configured: Configured) -> bool:
    """Whether it has any: with a wrong token or no multicast, an agent starts well and stays alone."""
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
