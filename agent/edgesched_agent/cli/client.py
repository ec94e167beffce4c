"""The options that every client command takes, and the connection that they lead to."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import click

from edgesched._protocol.wire import Request
from edgesched._sdk.connection import Connection
from edgesched._sdk.target import Target, find_target
from edgesched_agent.cli.interrupts import run_interruptibly
from edgesched_agent.cli.options import json_option, state_dir_option
from edgesched_agent.config.exits import BadInput

_PATIENCE_S = 4.5  # longer than a failover
T = TypeVar("T")


@dataclass(frozen=True)
class Client:
    state_dir: str | None
    peers: tuple[str, ...]
    as_json: bool

    def target(self) -> Target:
        try:
            return find_target(self.state_dir, peer=",".join(self.peers))
        except ValueError as error:
            raise BadInput(str(error)) from None

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        connection = Connection(self.target(), _PATIENCE_S)
        await connection.open()
        try:
            yield connection
        finally:
            await connection.close()

    def ask(self, request: Request, kind: type[T], *, is_long: bool = False) -> T:
        async def ask() -> T:
            async with self.connect() as connection:
                return await (connection.call_long if is_long else connection.call)(request, kind)

        return run_interruptibly(ask())


def client_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --state-dir, --peer and --json, and passes them on as a first argument, a `Client`."""

    @state_dir_option
    @click.option("--peer", metavar="HOST:PORT", multiple=True, help="Any agent, where mDNS finds none.")
    @json_option
    @functools.wraps(command)
    def with_client(state_dir: str | None, peer: tuple[str, ...], as_json: bool, **others: Any) -> None:
        command(Client(state_dir, peer, as_json), **others)

    return with_client
