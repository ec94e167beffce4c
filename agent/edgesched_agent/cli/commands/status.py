"""`edgesched status`."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncGenerator

import click
from rich.text import Text

from edgesched._errors import Unreachable
from edgesched._protocol.views import StatusView
from edgesched._protocol.wire import GetStatus
from edgesched_agent.cli import terminal
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.interrupts import run_interruptibly
from edgesched_agent.cli.views.status import status_lines
from edgesched_agent.config.escaping import remark, say

_REFRESH_S = 1.0


@click.command("status")
@click.option("--watch", is_flag=True, help="Refresh every second, through failovers and outages.")
@client_options
def status(client: Client, watch: bool) -> None:
    """Show nodes, devices, load, links, the queue and warnings."""
    if not watch:
        client.show(client.ask(GetStatus(), StatusView), status_lines)
    elif sys.stdout.isatty() and not client.as_json and not terminal.stdout.is_dumb_terminal:
        run_interruptibly(_redraw(client))
    else:
        run_interruptibly(_append(client))


async def _refreshes(client: Client) -> AsyncGenerator[StatusView | Unreachable, None]:
    while True:
        try:
            async with client.connect() as connection:
                while True:
                    yield await connection.call(GetStatus(), StatusView)
                    await asyncio.sleep(_REFRESH_S)
        except Unreachable as error:
            yield error
            await asyncio.sleep(_REFRESH_S)


async def _append(client: Client) -> None:
    async with contextlib.aclosing(_refreshes(client)) as refreshes:
        async for status in refreshes:
            if isinstance(status, Unreachable):
                remark(f"{status}; still trying")
            else:
                client.show(status, status_lines)
                if not client.as_json:
                    say("")


async def _redraw(client: Client) -> None:
    from rich.live import Live

    last: list[Text] = []
    with Live(Text("Connecting...", "dim"), console=terminal.stdout, screen=True, auto_refresh=False) as live:
        live.refresh()
        async with contextlib.aclosing(_refreshes(client)) as refreshes:
            async for status in refreshes:
                if isinstance(status, Unreachable):
                    top = terminal.prose(terminal.plain(f"{status}; still trying", "bold red"))
                    lines = [*top, Text(), *(Text(line.plain, "dim") for line in last)]
                else:
                    lines = last = status_lines(status)
                live.update(_screenful(lines), refresh=True)


def _screenful(lines: list[Text]) -> Text:
    room = max(1, terminal.stdout.height - 2)
    hidden = f"{len(lines) - room:,} more lines do not fit. " if len(lines) > room else ""
    footer = Text(f"{time.strftime('%H:%M:%S')}  {hidden}Ctrl-C quits.", "dim")
    return Text("\n", no_wrap=True, overflow="ellipsis").join([*lines[:room], Text(), footer])
