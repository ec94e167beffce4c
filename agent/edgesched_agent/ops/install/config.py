"""What the service is to run with: the installed settings, under whatever this install was given."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from getpass import getpass
from pathlib import Path
from typing import Any, NamedTuple

from edgesched._security.rotation import compare
from edgesched._security.token import Token, new_token
from edgesched._state_dir import IDENTITY_FILE
from edgesched_agent.config import values
from edgesched_agent.config.exits import BadInput
from edgesched_agent.config.settings import DEFAULT_MESH, SETTINGS, Settings
from edgesched_agent.config.sources import read_config, resolve
from edgesched_agent.config.stored_token import read_identity, read_token
from edgesched_agent.config.toml_text import toml_pairs
from edgesched_agent.ops.install import layout
from edgesched_agent.ops.install.system import System
from edgesched_agent.storage.identity import is_committed, token_to_use

_HEADING = "# The agent's settings. After a change, run `sudo edgesched install` again.\n"
_PATHS = {setting.key for setting in SETTINGS if setting.check is values.as_path}


class Configured(NamedTuple):
    settings: Settings
    token: Token
    text: str  # of agent.toml
    founds: bool


def configure(
    system: System, flags: Mapping[str, Any], variables: Mapping[str, str], config: str | None
) -> Configured:
    """A `config` takes the place of the installed file."""
    installed_text = system.read(layout.CONFIG)
    installed = {}
    if installed_text is not None and config is None:
        installed = read_config(str(system.path(layout.CONFIG)), beside=layout.SETTINGS_DIR)
    given = {
        setting.key: value
        for setting in SETTINGS
        if (value := flags.get(setting.key) or variables.get(setting.variable))
    }
    table = {"state_dir": str(installed_state_dir(system))} | (read_config(config) if config else installed)
    if "token_file" in given:
        table.pop("token", None)
    if "-" in (given.get("token"), given.get("token_file")):
        given["token_file"] = "-"
        given.pop("token", None)
        table.pop("token", None)
        if sys.stdin.isatty():
            given["token"] = getpass("Join token: ")
    table |= given
    if table.get("token_file", str(layout.TOKEN)) == str(layout.TOKEN):
        table["token_file"] = str(system.path(layout.TOKEN)) if system.path(layout.TOKEN).exists() else None
    settings = resolve(table, {}, None)
    settings = replace(settings, state_dir=_absolute(settings.state_dir))

    token, founds = _settle_token(system, settings)
    for key in ("token", "mesh"):  # the token's file has both
        table.pop(key, None)
    table["token_file"] = str(layout.TOKEN)
    table |= {key: str(_absolute(values.as_path(table[key]))) for key in _PATHS & table.keys()}
    table = {key: list(value) if isinstance(value, tuple) else value for key, value in table.items()}
    # Left alone where nothing changes, since it may have the operator's comments.
    text = installed_text if installed_text and table == installed else _toml(table)
    return Configured(replace(settings, token=token), token, text, founds)


def installed_state_dir(system: System) -> Path:
    link = system.path(layout.STATE_LINK)
    return link.readlink() if link.is_symlink() else layout.STATE_DIR


def _absolute(path: Path) -> Path:
    """A unit may not have `..` in a path. Links stay: a renewed certificate is often behind one."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _settle_token(system: System, settings: Settings) -> tuple[Token, bool]:
    folder = system.path(system.follow(settings.state_dir))
    identity = read_identity(folder) if (folder / IDENTITY_FILE).exists() else None
    stored, token = read_token(folder) if identity else None, token_to_use(settings.token, identity)
    if token is None:
        return new_token(settings.mesh or DEFAULT_MESH), True
    is_foreign = identity and compare(token, identity) == "foreign"
    if settings.mesh not in (None, token.mesh) or (is_foreign and is_committed(folder)):
        raise BadInput(
            f"{folder} belongs to a mesh ({(stored or token).mesh!r}) with another token or name. "
            "To move this box to another mesh, first run `sudo edgesched uninstall --purge`"
        )
    return token, False


def _toml(table: Mapping[str, object]) -> str:
    for value in table.values():
        for text in value if isinstance(value, list) else [value]:
            if re.search("[\ud800-\udfff]", str(text)):
                raise BadInput(f"{text!r} is not UTF-8 text, so a config file cannot hold it")
    in_order = {setting.key: table[setting.key] for setting in SETTINGS if setting.key in table}
    return _HEADING + "\n".join(toml_pairs(in_order)) + "\n"
