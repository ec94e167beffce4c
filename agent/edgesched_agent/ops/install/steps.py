"""Installing and uninstalling, step by step. Each step does only what is still to do."""

import os
import subprocess
import sys
from pathlib import Path

from edgesched._text import quoted
from edgesched_agent.config.escaping import remark
from edgesched_agent.config.exits import BadInput, Failed
from edgesched_agent.config.sources import read_config
from edgesched_agent.ops.install import access, layout, unit
from edgesched_agent.ops.install.config import Configured, installed_state_dir
from edgesched_agent.ops.install.groups import device_groups
from edgesched_agent.ops.install.system import System
from edgesched_agent.storage.formats import foreign_name, refuse_newer


def install(system: System, configured: Configured) -> None:
    settings = configured.settings
    unit_text = unit.unit_text(settings, device_groups(system), configured.text)
    if settings.state_dir == layout.STATE_LINK:
        raise BadInput(f"--state-dir: {layout.STATE_LINK} is only a link; name the folder itself")
    folder = system.follow(settings.state_dir)
    if other := foreign_name(system.path(folder)):  # it would be given to the service's user
        raise BadInput(f"--state-dir: {settings.state_dir} holds {quoted(other)}; name a new or empty folder")
    refuse_newer(system.path(folder))
    _fail_or_warn(system, access.python_problem(system))

    os.umask(0o022)  # the service must be able to enter the folders that are made here
    system.write(layout.SYSUSERS, unit.SYSUSERS)
    if system.service_user() is None and (os.geteuid() == 0 or system.dry_run):
        system.run("systemd-sysusers", f"--root={system.root}", layout.SYSUSERS.name)
    if system.root == Path("/"):  # only now is there a group to give the files to
        _fail_or_warn(system, "\n".join(access.file_problems(system, settings)))

    is_new = system.read(layout.UNIT) != unit_text
    system.give_folder(folder)
    system.write(layout.TOKEN, configured.token.text() + "\n", secret=True)
    system.write(layout.CONFIG, configured.text)
    system.link(layout.STATE_LINK, settings.state_dir)
    _link_command(system)
    system.write(layout.UNIT, unit_text)
    system.link(layout.ENABLING_LINK, layout.UNIT)
    if system.runs_systemd:
        _start(system, again=is_new)


def uninstall(system: System, *, purge: bool) -> Path:
    """Returns the state folder."""
    state_dir = installed_state_dir(system)
    if not system.path(layout.STATE_LINK).is_symlink() and system.path(layout.CONFIG).exists():
        table = read_config(str(system.path(layout.CONFIG)), beside=layout.SETTINGS_DIR)
        state_dir = Path(table.get("state_dir", state_dir))
    folder = system.follow(state_dir)
    if purge and (other := foreign_name(system.path(folder))):
        raise Failed(f"{state_dir} holds {quoted(other)}, which is not an agent's, so nothing was removed")
    is_loaded = system.runs_systemd and system.path(layout.UNIT).exists()
    if is_loaded:
        system.run("systemctl", "stop", layout.UNIT_NAME)
    for path in (layout.ENABLING_LINK, layout.UNIT, layout.STATE_LINK):
        system.remove(path)
    if is_loaded:
        system.run("systemctl", "daemon-reload")
    if purge:
        own = (layout.HOME, layout.SETTINGS_DIR, layout.SYSUSERS, layout.DROP_INS)
        for path in dict.fromkeys((folder, state_dir, *own)):
            system.remove(path)
        if system.path(layout.COMMAND_LINK).is_symlink():
            system.remove(layout.COMMAND_LINK)
    return state_dir


def _fail_or_warn(system: System, problem: str | None) -> None:
    if problem and system.is_live:
        raise Failed(problem)
    for line in (problem or "").splitlines():
        remark(f"warning: {line}")


def _link_command(system: System) -> None:
    """sudo has a PATH of its own, with no virtual environment on it."""
    command, link = Path(sys.executable).with_name("edgesched"), system.path(layout.COMMAND_LINK)
    if command.exists() and command != layout.COMMAND_LINK and (link.is_symlink() or not link.exists()):
        system.link(layout.COMMAND_LINK, command)


def _start(system: System, *, again: bool) -> None:
    system.run("systemctl", "daemon-reload")
    try:
        system.run("systemctl", "restart" if again else "start", layout.UNIT_NAME)
    except Failed as error:
        journal = ["journalctl", f"--identifier={layout.USER}", "--lines=5", "--output=cat", "--quiet"]
        said = subprocess.run(journal, capture_output=True, text=True).stdout.strip()
        raise Failed(f"the service is installed, but did not start:\n{said or error}") from None
