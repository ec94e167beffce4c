"""`edgesched usage`."""

import time

import click

from edgesched._protocol.usage import PolicyView, UsageView
from edgesched._protocol.wire import GetPolicy, GetUsage
from edgesched_agent.cli import terminal
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.options import account_name
from edgesched_agent.cli.periods import UNITS, edges, parse_time
from edgesched_agent.cli.views.usage import usage_csv, usage_lines
from edgesched_agent.config.escaping import remark
from edgesched_agent.config.exits import BadInput


def _time(text: str) -> float:
    return parse_time(text, time.time())


@click.command("usage")
@click.option(
    "--since", metavar="TIME", type=_time, help="The start: a date in UTC, or how long ago, as 30d."
)
@click.option("--until", metavar="TIME", type=_time, help="The end, written likewise. Default: now.")
@click.option("--by", type=click.Choice(UNITS, case_sensitive=False), help="A row for each such period.")
@click.option(
    "--account", metavar="ACCOUNT", type=account_name, help="Only this account, and those within it."
)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@client_options
def usage(
    client: Client,
    since: float | None,
    until: float | None,
    by: str | None,
    account: str | None,
    as_csv: bool,
) -> None:
    """Show what each account used, and was owed. By default, over the policy's window."""
    if as_csv and client.as_json:
        raise BadInput("give --json or --csv, not both")
    until_s = time.time() if until is None else until
    if since is None and (until is not None or by):
        since = until_s - client.ask(GetPolicy(), PolicyView).policy.window_s
    view = client.ask(GetUsage(() if since is None else edges(since, until_s, by), account), UsageView)
    if client.as_json:
        terminal.show_json(view)
    elif as_csv:
        print(usage_csv(view), end="", flush=True)
    elif any(period.accounts for period in view.periods):
        terminal.show(usage_lines(view))
    else:
        remark(f"Nothing was used in that time{f' by the account {account}' if account else ''}.")
