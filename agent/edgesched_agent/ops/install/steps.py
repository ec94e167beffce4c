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


def install(box: System, configured: Configured) -> None:
    settings = configured.settings
    unit_text = unit.unit_text(settings, device_groups(box), configured.text)
    if settings.state_dir == layout.STATE_LINK:
        raise BadInput(
            f"--state-dir: {layout.STATE_LINK} is only a link to the state folder; name the folder"
        )
    folder = box.follow(settings.state_dir)
    if other := foreign_name(box.path(folder)):  # it would be given to the service's user
        raise BadInput(f"--state-dir: {settings.state_dir} holds {quoted(other)}; name a new or empty folder")
    refuse_newer(box.path(folder))
    _heed(box, access.python_problem(box))

    os.umask(0o022)  # the service must be able to enter the folders that are made here
    box.write(layout.SYSUSERS, unit.SYSUSERS)
    if box.service_ids() is None and (os.geteuid() == 0 or box.dry_run):
        box.run("systemd-sysusers", f"--root={box.root}", layout.SYSUSERS.name)
    if box.root == Path("/"):  # only now is there a group to give the files to
        _heed(box, "\n".join(access.file_problems(box, settings)))

    is_new = box.read(layout.UNIT) != unit_text
    box.give_folder(folder)
    box.write(layout.TOKEN, configured.token.text() + "\n", secret=True)
    box.write(layout.CONFIG, configured.text)
    box.link(layout.STATE_LINK, settings.state_dir)
    _link_command(box)
    box.write(layout.UNIT, unit_text)
    box.link(layout.ENABLING_LINK, layout.UNIT)
    if box.runs_systemd:
        _start(box, again=is_new)


def uninstall(box: System, *, purge: bool) -> Path:
    """Returns the state folder."""
    state_dir = installed_state_dir(box)
    if not box.path(layout.STATE_LINK).is_symlink() and box.path(layout.CONFIG).exists():
        table = read_config(str(box.path(layout.CONFIG)), beside=layout.SETTINGS_DIR)
        state_dir = Path(table.get("state_dir", state_dir))
    folder = box.follow(state_dir)
    if purge and (other := foreign_name(box.path(folder))):
        raise Failed(f"{state_dir} holds {quoted(other)}, which is not an agent's, so nothing was removed")
    is_loaded = box.runs_systemd and box.path(layout.UNIT).exists()
    if is_loaded:
        box.run("systemctl", "stop", layout.UNIT_NAME)
    for path in (layout.ENABLING_LINK, layout.UNIT, layout.STATE_LINK):
        box.remove(path)
    if is_loaded:
        box.run("systemctl", "daemon-reload")
    if purge:
        drop_ins = Path(f"{layout.UNIT}.d")
        for path in dict.fromkeys(
            (folder, state_dir, layout.HOME, layout.SETTINGS_DIR, layout.SYSUSERS, drop_ins)
        ):
            box.remove(path)
        if box.path(layout.COMMAND_LINK).is_symlink():
            box.remove(layout.COMMAND_LINK)
    return state_dir


def _heed(box: System, problem: str | None) -> None:
    if problem and box.is_live:
        raise Failed(problem)
    for line in (problem or "").splitlines():
        remark(f"warning: {line}")


def _link_command(box: System) -> None:
    """sudo has a PATH of its own, with no virtual environment on it."""
    command, link = Path(sys.executable).with_name("edgesched"), box.path(layout.COMMAND_LINK)
    if command.exists() and command != layout.COMMAND_LINK and (link.is_symlink() or not link.exists()):
        box.link(layout.COMMAND_LINK, command)


def _start(box: System, *, again: bool) -> None:
    box.run("systemctl", "daemon-reload")
    try:
        box.run("systemctl", "restart" if again else "start", layout.UNIT_NAME)
    except Failed as error:
        journal = ["journalctl", f"--identifier={layout.USER}", "--lines=5", "--output=cat", "--quiet"]
        said = subprocess.run(journal, capture_output=True, text=True).stdout.strip()
        raise Failed(f"the service is installed, but did not start:\n{said or error}") from None
