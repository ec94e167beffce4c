"""`edgesched drain`, `undrain` and `forget`."""

import asyncio
import math
import time

import click

from edgesched._errors import TaskError, Unreachable
from edgesched._protocol.views import DataView, LossView, NodeView, StatusView
from edgesched._protocol.wire import ForgetNode, GetStatus, ListData, ListLosses, SetDrain
from edgesched._sdk.connection import Connection
from edgesched._text import size_text
from edgesched_agent.cli import completion
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.commands.token import replace_token
from edgesched_agent.cli.options import word
from edgesched_agent.cli.views.drains import drain_lines, drain_report, waiting_text
from edgesched_agent.config.escaping import remark
from edgesched_agent.config.exits import BadInput, Failed

_POLL_S = 0.5
_REMIND_S = 60.0
_OUTAGE_S = 120.0  # a wait of hours should outlast a restart of the coordinator
_DOWN_S = 10.0  # longer than a node takes to find the next coordinator
_REFS_SHOWN = 10


@click.command("drain")
@click.argument("node", type=word, shell_complete=completion.nodes)
@click.option("--wait", is_flag=True, help="Return only once the node is drained.")
@client_options
def drain(client: Client, node: str, wait: bool) -> None:
    """Empty a node for maintenance, and give it no work until `undrain`.

    Tasks run to the end of their minimum runtime, and are then requeued. Replicas, deployed files,
    checkpoints and stored data move to other nodes.
    """
    view, refs = client.run(lambda connection: _drain(connection, node, wait))
    lines = [*drain_lines(view), *(f"    {ref}" for ref in refs[:_REFS_SHOWN])]
    if len(refs) > _REFS_SHOWN:
        lines.append(f"    and {len(refs) - _REFS_SHOWN:,} more, which --json lists")
    client.confirm(drain_report(node, view) | {"only_copies": refs}, *lines)


async def _drain(connection: Connection, name: str, wait: bool) -> tuple[NodeView, list[str]]:
    """The node, and the refs of the stored data that it has and no ready node does."""
    await connection.call(SetDrain(name, True), str)
    status = await (_drained(connection, name) if wait else connection.call(GetStatus(), StatusView))
    stored = await connection.call(ListData(), list[DataView])
    ready = {node.name for node in status.nodes if node.state == "ready"}
    refs = sorted(data.ref for data in stored if name in data.nodes and ready.isdisjoint(data.nodes))
    return _node(status, name), refs


async def _drained(connection: Connection, name: str) -> StatusView:
    told: list[str] = []
    told_at, down_since = -math.inf, math.inf
    while True:
        status = await connection.call(GetStatus(), StatusView, _OUTAGE_S)
        node, now = _node(status, name), time.monotonic()
        if node.drain is None or not node.drain.by_operator:
            raise Failed(f"{name} was undrained meanwhile")
        if node.state == "drained":
            return status
        down_since = min(down_since, now) if node.state == "down" else math.inf
        if now - down_since > _DOWN_S:
            raise Failed(f"{name} is down, so what it holds cannot move; it will drain when it returns")
        if node.state == "draining" and (node.drain.waiting_for != told or now - told_at >= _REMIND_S):
            told, told_at = node.drain.waiting_for, now
            remark(waiting_text(node.drain))
        await asyncio.sleep(_POLL_S)


def _node(status: StatusView, name: str) -> NodeView:
    for node in status.nodes:
        if node.name == name:
            return node
    raise Failed(f"{name} was forgotten meanwhile")


@click.command("undrain")
@click.argument("node", type=word, shell_complete=completion.nodes)
@client_options
def undrain(client: Client, node: str) -> None:
    """Let a drained node take work again, once it passes its health checks."""
    client.ask(SetDrain(node, False), str)
    view = next((one for one in client.ask(GetStatus(), StatusView).nodes if one.name == node), None)
    if view is None or view.state == "down":
        outlook = "will take work when it returns"
    elif view.drain and view.drain.faults:
        outlook = f"will take work once it passes its health checks: {'; '.join(view.drain.faults)}"
    else:
        outlook = "takes work again"
    client.confirm(drain_report(node, view), f"{node} {outlook}")


@click.command("forget")
@click.argument("node", type=word, shell_complete=completion.nodes)
@click.option(
    "--revoke", is_flag=True, help="Shut it out, up or down, by giving all other nodes a new token."
)
@click.option("--force", is_flag=True, help="With --revoke: go on though most nodes would be left out.")
@click.option(
    "--dry-run", is_flag=True, help="Only name the data that would be lost, and who would get a token."
)
@client_options
def forget(client: Client, node: str, revoke: bool, force: bool, dry_run: bool) -> None:
    """Drop a node that is down for good, so that no task waits for it.

    It names the data that no other node holds, which is lost unless the node returns.
    """
    if revoke:
        return _revoke(client, node, force, dry_run)
    if force:
        raise BadInput("--force goes with --revoke")
    lost = client.ask(ListLosses(node), LossView)
    if not dry_run:
        client.ask(ForgetNode(node), str)
    lines = _loss_lines(node, lost) if dry_run else [f"Forgot {node}", *_loss_lines(node, lost)]
    report = {"node": node, "forgotten": not dry_run, "lost": lost}
    return client.confirm(report, *(lines or [f"{node} holds no data that other nodes lack"]))


def _revoke(client: Client, node: str, force: bool, dry_run: bool) -> None:
    try:
        lost = client.ask(ListLosses(node), LossView)
        losses = _loss_lines(node, lost)
    except (TaskError, Unreachable) as error:  # the coordinator may be that node, so it has no say in this
        was_forgotten = isinstance(error, TaskError) and error.code == "not_found"
        lost = LossView(is_known=was_forgotten, count=0, size_bytes=0, data=[])
        losses = [] if was_forgotten else [f"Data that only {node} holds cannot be named: {error}"]
    _, report, lines = replace_token(client, node, force=force, dry_run=dry_run)
    report, lines = {"node": node, "revoked": not dry_run, "lost": lost} | report, [*lines, *losses]
    if dry_run:
        return client.confirm(report | {"forgotten": False}, *lines)
    is_forgotten = False
    try:
        client.ask(ForgetNode(node), str)
        is_forgotten = True
    except TaskError as error:
        if error.code != "not_found":
            raise
        is_forgotten = True  # earlier
    finally:  # it is shut out in any case, and the operator must learn who has the token
        done = f"Revoked and forgot {node}." if is_forgotten else f"Revoked {node}; now `forget` it."
        client.confirm(report | {"forgotten": is_forgotten}, done, *lines)
    return None


def _loss_lines(node: str, lost: LossView) -> list[str]:
    caveat = [] if lost.is_known else [f"This is as recorded a few seconds before {node} went down."]
    if not lost.count:
        return caveat and [f"{node} holds no data that other nodes lack", *caveat]
    lines = [f"Only {node} holds this data ({size_text(lost.size_bytes)}), which is lost without it:"]
    lines += (f"    {one['ref']}  {one['kind']}, of {one['account']}" for one in lost.data[:_REFS_SHOWN])
    more = [f"    and {lost.count - _REFS_SHOWN:,} more; see --json"] * (lost.count > _REFS_SHOWN)
    return lines + more + caveat
