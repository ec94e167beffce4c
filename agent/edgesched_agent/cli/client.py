"""The options that every client command takes, and the connection that they lead to."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import click
from rich.text import Text

from edgesched._errors import TaskError, Unreachable
from edgesched._protocol.usage import PolicyView
from edgesched._protocol.wire import GetPolicy, Request
from edgesched._sdk.connection import Connection
from edgesched._sdk.target import Target, find_target
from edgesched._text import quoted, suggestion
from edgesched_agent.cli import terminal
from edgesched_agent.cli.interrupts import run_interruptibly
from edgesched_agent.cli.options import json_option, state_dir_option
from edgesched_agent.config.escaping import remark, say
from edgesched_agent.config.exits import errors_in

_TIMEOUT_S = 4.5  # longer than a failover
T = TypeVar("T")


@dataclass(frozen=True)
class Client:
    state_dir: str | None
    peers: tuple[str, ...]
    as_json: bool

    def target(self) -> Target:
        with errors_in(""):
            return find_target(self.state_dir, peer=",".join(self.peers))

    def connect(self) -> Connection:
        return Connection(self.target(), _TIMEOUT_S)

    def run(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Connects, and does the work until it ends or the user interrupts it."""

        async def connected() -> T:
            async with self.connect() as connection:
                return await work(connection)

        return run_interruptibly(connected())

    def ask(self, request: Request, kind: type[T]) -> T:
        return self.run(lambda connection: connection.call(request, kind))

    def show(self, value: T, lines: Callable[[T], Iterable[Text]], if_empty: str = "") -> None:
        """Prints the value as JSON for --json, and otherwise as its lines."""
        if self.as_json:
            terminal.show_json(value)
        elif if_empty and not value:
            remark(if_empty)
        else:
            terminal.show(lines(value))

    def confirm(self, value: object, *lines: str) -> None:
        """As `show`, for a result that is plain text."""
        if self.as_json:
            terminal.show_json(value)
        else:
            for line in lines:
                say(line)


def client_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --state-dir, --peer and --json, and passes them on as a first argument, a `Client`."""

    @state_dir_option
    @click.option(
        "--peer",
        metavar="HOST:PORT",
        multiple=True,
        help="Connect to this agent, where mDNS finds none. May be repeated.",
    )
    @json_option
    @functools.wraps(command)
    def with_client(state_dir: str | None, peer: tuple[str, ...], as_json: bool, **others: Any) -> None:
        command(Client(state_dir, peer, as_json), **others)

    return with_client


async def warn_if_unlisted(connection: Connection, account: str) -> None:
    """An account with no budget is often a typing mistake. Says nothing if the policy cannot be had."""
    with contextlib.suppress(TaskError, Unreachable):
        listed = (await connection.call(GetPolicy(), PolicyView, timeout_s=2)).policy.accounts
        if listed and account.partition("/")[0] not in listed:
            remark(
                f"warning: the policy lacks the account {quoted(account)}, so it has only what the budgets "
                f"leave{suggestion(account, listed)}"
            )
