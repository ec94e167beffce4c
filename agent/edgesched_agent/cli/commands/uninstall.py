"""`edgesched uninstall`."""

import click

from edgesched_agent.config.escaping import say
from edgesched_agent.ops.install import layout, steps
from edgesched_agent.ops.install.system import System


@click.command("uninstall")
@click.option("--purge", is_flag=True, help="Also delete the settings, the token and all this node's data.")
@click.option("--dry-run", is_flag=True, help="Show what would be removed, and change nothing.")
@click.option("--root", metavar="DIR", type=click.Path(file_okay=False), help="Remove from below DIR.")
def command(purge: bool, dry_run: bool, root: str | None) -> None:
    """Stop and remove the systemd service. The settings and the data stay."""
    box = System(root, dry_run=dry_run)
    was_installed = box.path(layout.UNIT).exists()
    state_dir = steps.uninstall(box, purge=purge)
    if not was_installed:
        say("The service is not installed.")
    kept = [str(box.path(path)) for path in (layout.SETTINGS_DIR, state_dir) if box.path(path).exists()]
    if kept and not purge:
        say(f"Kept {' and '.join(kept)}: `install` takes them up again, and --purge deletes them.")
