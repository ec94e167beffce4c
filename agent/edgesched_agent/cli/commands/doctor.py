"""`edgesched doctor`."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

import click
from rich.text import Text

from edgesched_agent.cli import terminal
from edgesched_agent.cli.commands.agent import given_flags, setting_options
from edgesched_agent.cli.interrupts import run_interruptibly
from edgesched_agent.cli.options import json_option
from edgesched_agent.config import exits
from edgesched_agent.config.escaping import without_secrets
from edgesched_agent.config.settings import Settings
from edgesched_agent.config.sources import resolve
from edgesched_agent.ops.doctor.finding import Finding
from edgesched_agent.ops.install import layout

_STYLES = {"ok": "green", "warning": "yellow", "failure": "bold red"}
_INDENT = 21


@click.command("doctor", params=setting_options())
@json_option
def doctor(config: str | None, as_json: bool, **flags: object) -> None:
    """Say what is wrong on this box, and how to fix it.

    Give it the agent's flags, variables or --config; by default it reads the installed service's. It works
    with or without a running agent, and changes nothing. The exit code is 1 if a check fails.
    """
    given = given_flags(flags)
    own_folder = given["state_dir"] or os.environ.get("EDGESCHED_STATE_DIR")
    if not config and not own_folder and os.path.exists(layout.CONFIG):  # noqa: PTH110 - pathlib's raises
        config = str(layout.CONFIG)
    try:
        settings = resolve(given, os.environ, config)
    except exits.BadInput as error:
        fix = "Correct it, since the other checks need it. Use sudo if a file is the service's"
        findings = [Finding("failure", without_secrets(str(error)), fix, "settings")]
    else:
        findings = [Finding("ok", f"read from {config}", None, "settings")] if config else []
        findings += _examine(settings)
    failed = any(finding.level == "failure" for finding in findings)
    if as_json:
        terminal.show_json({"ok": not failed, "findings": findings})
    else:
        terminal.show(_lines(findings))
    if failed:
        sys.exit(exits.FAILED)


def _examine(settings: Settings) -> list[Finding]:
    from edgesched_agent.ops.doctor.checks import examine

    logging.disable()  # what the parts would log is among the findings
    environment = dict(os.environ)
    with ExitStack() as stack:
        with suppress(OSError):  # a full disk is for a check to report
            # Drivers make a cache as they load.
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            os.environ.update(XDG_CACHE_HOME=cache, POCL_CACHE_DIR=cache)
        return run_interruptibly(examine(settings, environment))


def _lines(findings: Sequence[Finding]) -> Iterator[Text]:
    for finding in findings:
        head = Text.assemble((f"{finding.level:<9}", _STYLES[finding.level]), f"{finding.check:<12}")
        fix = [terminal.plain(f"Fix: {finding.fix}", "bold")] if finding.fix else []
        for paragraph in (terminal.plain(finding.message), *fix):
            for line in terminal.prose(paragraph, _INDENT):
                yield head + line
                head = Text(" " * _INDENT)
    counts = {level: sum(one.level == level for one in findings) for level in ("failure", "warning")}
    summary = ", ".join(f"{count} {level}{'s' * (count > 1)}" for level, count in counts.items() if count)
    yield Text(f"\n{summary or 'Nothing is wrong'}.")
