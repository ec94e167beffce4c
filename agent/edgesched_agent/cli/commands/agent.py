"""`edgesched agent`. Whatever this imports stays in every agent's memory."""

import os

import click

from edgesched_agent.cli.agent_log import start_logging
from edgesched_agent.cli.agent_settings import SETTINGS, Setting, resolve
from edgesched_agent.cli.exits import Failed
from edgesched_agent.settings import AgentError


def _option(setting: Setting) -> click.Option:
    if setting.metavar is None:
        return click.Option([setting.flag], is_flag=True, help=setting.help)
    text = setting.help + " May be repeated." * setting.repeats
    return click.Option([setting.flag], metavar=setting.metavar, multiple=setting.repeats, help=text)


@click.command("agent", params=[_option(setting) for setting in SETTINGS])
@click.option("--config", metavar="FILE", envvar="EDGESCHED_CONFIG", help="A TOML file of these settings.")
@click.pass_context
def command(context: click.Context, /, config: str | None, **flags: object) -> None:
    """Run a node. With no token it founds a mesh, and says how to join it.

    Each flag is also a variable (EDGESCHED_MQTT_PORT) and a key of the config file (mqtt_port).
    A flag beats a variable, and a variable beats the file.
    """
    given = {key: value for key, value in flags.items() if value not in (None, (), False)}
    given.setdefault("state_dir", context.find_root().params["state_dir"])
    settings, log_level = resolve(given, os.environ, config)
    start_logging(log_level)

    from edgesched_agent.daemon import run_agent

    try:
        run_agent(settings)
    except AgentError as error:
        raise Failed(str(error), error.exit_code) from None
