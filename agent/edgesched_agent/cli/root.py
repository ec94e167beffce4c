"""Picks the command, and turns whatever ends it into one message and an exit code."""

import io
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

import click

from edgesched import __version__
from edgesched._errors import TaskError, Unreachable
from edgesched._state_dir import StateError
from edgesched._text import quoted, suggestion
from edgesched_agent.cli.commands import COMMANDS
from edgesched_agent.config import exits
from edgesched_agent.config.escaping import printable_lines, without_secrets


class _LazyGroup(click.Group):
    """Imports only the command that runs: an agent would carry the others' libraries for life."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            module = import_module(f"{__package__}.commands.{COMMANDS[cmd_name]}")
            command: click.Command = getattr(module, cmd_name.replace("-", "_"))
            if ctx.resilient_parsing:  # a shell is completing
                from edgesched_agent.cli.completion import offer_paths

                offer_paths(command)
            return command
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        raise click.UsageError(f"unknown command {quoted(cmd_name)}{suggestion(cmd_name, COMMANDS)}", ctx)


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Exit codes: 0 done, 1 failed, 2 bad usage or input, 3 mesh unreachable.",
)
@click.version_option(__version__, message="edgesched %(version)s")
@click.option(
    "--state-dir", metavar="DIR", type=click.Path(readable=False), help="The local agent's state folder."
)
def _edgesched(state_dir: str | None) -> None:
    """Turns the boxes on a site into one pool of accelerators.

    Try `edgesched demo`, or run `edgesched agent` on each box.
    """


def main() -> NoReturn:
    _open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        if isinstance(sys.stdout.buffer, io.RawIOBase):
            # Under PYTHONUNBUFFERED, the rest of a write is dropped if a signal such as Ctrl-Z interrupts it.
            buffer = io.BufferedWriter(io.FileIO(sys.stdout.fileno(), "w", closefd=False))
            sys.stdout = io.TextIOWrapper(buffer, sys.stdout.encoding, line_buffering=True)
        sys.stdout.reconfigure(errors="backslashreplace")  # a label need not fit the locale
    try:
        code = _edgesched.main(prog_name="edgesched", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        code = exits.BAD_INPUT
    except click.UsageError as error:
        hint = f"\nTry `{error.ctx.command_path} --help`." if error.ctx else ""
        _fail(error.format_message() + hint, exits.BAD_INPUT)
    except exits.Failed as error:
        _fail(str(error), error.exit_code)
    except StateError as error:
        _fail(str(error), exits.BAD_INPUT)
    except TaskError as error:
        _fail(str(error), exits.for_refusal(error.code))
    except Unreachable as error:
        _fail(str(error), exits.UNREACHABLE)
    except (click.Abort, KeyboardInterrupt):
        code = 128 + signal.SIGINT
    except OSError as error:
        # Python would flush stdout once more as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            place = f"{error.filename}: " if error.filename else ""
            _fail(f"{place}{error.strerror or error}", exits.FAILED)
        code = exits.FAILED
    sys.exit(code or 0)


def _open_closed_streams() -> None:
    """Or a socket would get one of their descriptors, and libuv aborts when it closes such a one."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)  # the lowest free one, so this stream's own
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode))


def _fail(message: str, exit_code: int) -> NoReturn:
    print(f"error: {printable_lines(without_secrets(message))}", file=sys.stderr)
    sys.exit(exit_code)
