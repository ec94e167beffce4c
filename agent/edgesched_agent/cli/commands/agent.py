"""`edgesched agent` and `leave-etcd`. Whatever this imports stays in every agent's memory."""

import asyncio
import logging
import os
import sys
from collections.abc import Mapping

import click

from edgesched_agent.config.escaping import without_secrets
from edgesched_agent.config.exits import FAILED, BadInput
from edgesched_agent.config.log_format import name_node, start_logging
from edgesched_agent.config.settings import SETTINGS, AgentError, Setting
from edgesched_agent.config.sources import resolve

log = logging.getLogger(__name__)


def _option(setting: Setting) -> click.Option:
    if setting.metavar is None:
        return click.Option([setting.flag], is_flag=True, help=setting.help)
    text = setting.help + " May be repeated." * setting.repeats
    return click.Option([setting.flag], metavar=setting.metavar, multiple=setting.repeats, help=text)


def setting_options(prefixes: tuple[str, ...] = ("",)) -> list[click.Parameter]:
    """--config, and an option for each setting whose key starts with one of the prefixes."""
    text = "A TOML file of the agent's settings."
    config = click.Option(["--config"], metavar="FILE", envvar="EDGESCHED_CONFIG", help=text)
    return [*(_option(setting) for setting in SETTINGS if setting.key.startswith(prefixes)), config]


def given_flags(flags: Mapping[str, object]) -> dict[str, object]:
    given = {key: value for key, value in flags.items() if value not in (None, (), False)}
    given.setdefault("state_dir", click.get_current_context().find_root().params["state_dir"])
    return given


@click.command("agent", params=setting_options())
def agent(config: str | None, **flags: object) -> None:
    """Run a node. With no token it founds a mesh, and says how to join it.

    Each flag is also a variable (EDGESCHED_MQTT_PORT) and a key of the config file (mqtt_port).
    A flag beats a variable, and a variable beats the file.
    """
    settings = resolve(given_flags(flags), os.environ, config)
    start_logging(settings.log_level, settings.log_format)
    name_node(settings.name)

    from edgesched_agent.daemon.main import run_agent

    try:
        run_agent(settings)
    except AgentError as error:
        if settings.log_format == "text":
            raise
        log.error("%s", without_secrets(str(error)))
        sys.exit(error.exit_code)
    except Exception:
        log.exception("the agent failed")
        sys.exit(FAILED)


@click.command("leave-etcd", params=setting_options(("state_dir", "etcd")))
@click.option("--abandon", is_flag=True, help="etcd is gone for good: go on without the tasks in it.")
def leave_etcd(config: str | None, abandon: bool, **flags: object) -> None:
    """Move a stopped mesh's ledger from etcd to this node.

    Then start every agent without --etcd.
    """
    from edgesched_agent.cluster.etcd import export
    from edgesched_agent.storage.identity import claim_folder

    settings = resolve(given_flags(flags), os.environ, config)
    if not (settings.etcd or abandon):
        raise BadInput("say where etcd is, with --etcd or --config")
    folder = settings.state_dir
    if not folder.is_dir():
        raise BadInput(f"there is no state folder {folder}; name the agent's with --state-dir")
    if folder.stat().st_uid != os.geteuid():
        raise BadInput(f"run this as the user who owns {folder}, or the agent could not read what it writes")
    with claim_folder(folder):
        tasks = asyncio.run(export.leave_etcd(settings, abandon=abandon))
    moved = (
        "The tasks in etcd are given up" if abandon else f"Moved {tasks:,} task{'s' * (tasks != 1)} from etcd"
    )
    click.echo(f"{moved}. Start every agent without --etcd, this one first.")
