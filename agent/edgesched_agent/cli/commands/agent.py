"""`edgesched agent`. Whatever this imports stays in every agent's memory."""

import logging
import os
from collections.abc import Mapping

import click

from edgesched_agent.config.escaping import without_secrets
from edgesched_agent.config.exits import FAILED
from edgesched_agent.config.log_format import name_node, start_logging
from edgesched_agent.config.settings import AgentError
from edgesched_agent.config.sources import SETTINGS, Setting, resolve

log = logging.getLogger(__name__)


def _option(setting: Setting) -> click.Option:
    if setting.metavar is None:
        return click.Option([setting.flag], is_flag=True, help=setting.help)
    text = setting.help + " May be repeated." * setting.repeats
    return click.Option([setting.flag], metavar=setting.metavar, multiple=setting.repeats, help=text)


def setting_options() -> list[click.Parameter]:
    text = "A TOML file of these settings."
    config = click.Option(["--config"], metavar="FILE", envvar="EDGESCHED_CONFIG", help=text)
    return [*map(_option, SETTINGS), config]


def given_flags(context: click.Context, flags: Mapping[str, object]) -> dict[str, object]:
    given = {key: value for key, value in flags.items() if value not in (None, (), False)}
    given.setdefault("state_dir", context.find_root().params["state_dir"])
    return given


@click.command("agent", params=setting_options())
@click.pass_context
def command(context: click.Context, /, config: str | None, **flags: object) -> None:
    """Run a node. With no token it founds a mesh, and says how to join it.

    Each flag is also a variable (EDGESCHED_MQTT_PORT) and a key of the config file (mqtt_port).
    A flag beats a variable, and a variable beats the file.
    """
    settings, log_level = resolve(given_flags(context, flags), os.environ, config)
    start_logging(log_level, settings.log_format)
    name_node(settings.name)

    from edgesched_agent.daemon.main import run_agent

    try:
        run_agent(settings)
    except AgentError as error:
        if settings.log_format == "text":
            raise
        log.error("%s", without_secrets(str(error)))
        context.exit(error.exit_code)
    except Exception:
        log.exception("the agent failed")
        context.exit(FAILED)
