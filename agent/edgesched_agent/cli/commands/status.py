"""`edgesched status`."""

import asyncio
import sys
import time
from collections.abc import Callable
from functools import partial

import click
from rich.text import Text

from edgesched._errors import Unreachable
from edgesched._protocol.views import StatusView
from edgesched._protocol.wire import Addresses, GetStatus
from edgesched_agent.cli import terminal
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.interrupts import run_interruptibly
from edgesched_agent.cli.views.status import status_lines
from edgesched_agent.config.escaping import remark

_REFRESH_S = 1.0


@click.command("status")
@click.option("--watch", is_flag=True, help="Refresh every second, through failovers and outages.")
@client_options
def status(client: Client, watch: bool) -> None:
    """Show nodes, devices, load, links, the queue and warnings."""
    if not watch:
        client.show(client.ask(GetStatus(), StatusView), status_lines)
    elif sys.stdout.isatty() and not client.as_json and not terminal.stdout.is_dumb_terminal:
        _redraw(client)
    else:
        show = partial(client.show, lines=lambda status: [*status_lines(status), Text()])
        run_interruptibly(_watch(client, show, remark))


async def _watch(client: Client, show: Callable[[StatusView], None], tell: Callable[[str], None]) -> None:
    """Shows each status, and tells why while there is none."""
    learned: list[Addresses] = []
    while True:
        try:
            connection = client.connect()
            connection.target.learned[:] = learned
            learned = connection.target.learned
            async with connection:
                while True:
                    show(await connection.call(GetStatus(), StatusView))
                    await asyncio.sleep(_REFRESH_S)
        except Unreachable as error:
            tell(f"{error}; still trying")
            await asyncio.sleep(_REFRESH_S)


def _redraw(client: Client) -> None:
    from rich.live import Live

    last: list[Text] = []

    def show(status: StatusView) -> None:
        last[:] = status_lines(status)
        live.update(_screenful(last), refresh=True)

    def tell(trouble: str) -> None:
        top = terminal.prose(terminal.plain(trouble, "bold red"))
        live.update(_screenful([*top, Text(), *(Text(line.plain, "dim") for line in last)]), refresh=True)

    with Live(Text("Connecting...", "dim"), console=terminal.stdout, screen=True, auto_refresh=False) as live:
        live.refresh()
        run_interruptibly(_watch(client, show, tell))


def _screenful(lines: list[Text]) -> Text:
    room = max(1, terminal.stdout.height - 2)
    hidden = f"{len(lines) - room:,} more lines do not fit. " if len(lines) > room else ""
    footer = Text(f"{time.strftime('%H:%M:%S')}  {hidden}Ctrl-C quits.", "dim")
    return Text("\n", no_wrap=True, overflow="ellipsis").join([*lines[:room], Text(), footer])
