"""`edgesched tasks`, `explain`, `logs`, `cancel` and `retry`."""

from functools import partial

import click
from rich.text import Text

from edgesched._errors import TaskError, error_of
from edgesched._protocol.records import OPERATOR
from edgesched._protocol.views import Explanation, TaskView
from edgesched._protocol.wire import Cancel, Explain, ListTasks, Retry
from edgesched._sdk.connection import Connection
from edgesched._sdk.logs import LogReader
from edgesched._spec.kinds import KINDS
from edgesched._spec.results import present
from edgesched._spec.task import Report
from edgesched._text import duration_text
from edgesched_agent.cli import completion, terminal
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.command_output import CommandOutput
from edgesched_agent.cli.options import word
from edgesched_agent.cli.table import Cell, Column, table
from edgesched_agent.cli.views.explanation import explanation_lines
from edgesched_agent.config.escaping import remark
from edgesched_agent.config.exits import Failed
from edgesched_agent.config.quantities import ms_text

_DEVICES_SHOWN = 16
_COLUMNS = (
    Column("ID"),
    Column("SERVICE", spare=1),
    Column("NAME", shrinks_to=10),
    Column("STATE"),
    Column("EXIT", right=True),
    Column("DEVICE"),
    Column("AGE", right=True, spare=2),
    Column("RUN", right=True, spare=3),
    Column("NOTE", shrinks_to=14),
)


@click.command("tasks")
@click.option(
    "--limit", metavar="N", type=click.IntRange(1, 100_000), default=50, help="How many to list. Default: 50."
)
@click.option("--live", is_flag=True, help="Only tasks that wait or run.")
@client_options
def tasks(client: Client, limit: int, live: bool) -> None:
    """List tasks, newest first."""
    found = client.ask(ListTasks(limit, live), list[TaskView])
    client.show(found, _task_lines, "No task waits or runs." if live else "No tasks.")
    if len(found) == limit and not client.as_json:
        remark(f"These are the newest {limit:,}; --limit shows more.")


def _task_lines(found: list[TaskView]) -> list[Text]:
    services = any(task.service != OPERATOR for task in found)
    return table(_COLUMNS, [_row(task, services) for task in found])


def _devices(task: TaskView) -> str:
    """A terminal is spared a long list, which `explain` and --json give."""
    is_forwarded = task.kind in KINDS and KINDS[task.kind].forwarded
    devices = task.devices or ([task.device] if task.device and not is_forwarded else [])
    if terminal.width() and (more := len(devices) - _DEVICES_SHOWN) > 0:
        devices = [*devices[:_DEVICES_SHOWN], f"+{more:,}"]
    return ",".join(devices)


def _row(task: TaskView, with_service: bool) -> list[Cell]:
    notes = ["unallocated"] if task.allocated is False else []
    if task.state == "running" and task.share < 1:
        notes.append(f"{task.share:.0%} of the device")
    if task.preemptions:
        notes.append("preempted " + ("once" if task.preemptions == 1 else f"{task.preemptions:,} times"))
    if task.error and task.state != "cancelled":
        notes.append(f"{task.error['code']}: {task.error['message']}".splitlines()[0])
    elif task.reason:
        notes.append(task.reason)
    return [
        task.id,
        task.service if with_service else None,
        task.name,
        terminal.state_text(task.state),
        None if task.exit_code is None else str(task.exit_code),
        _devices(task) or task.node,
        duration_text(task.age_s),
        None if task.run_ms is None else ms_text(task.run_ms),
        "; ".join(notes) or None,
    ]


@click.command("explain")
@click.argument("task_id", metavar="ID", type=word, shell_complete=completion.task_ids)
@client_options
def explain(client: Client, task_id: str) -> None:
    """Say why a task went where it did, or why it waits.

    Where several services have that id, write SERVICE/ID.
    """
    client.show(client.ask(Explain(task_id), Explanation), explanation_lines)


@click.command("logs")
@click.argument("task_id", metavar="ID", type=word, shell_complete=completion.task_ids)
@click.option("--follow", "-f", is_flag=True, help="Go on until the task ends. Ctrl-C leaves it running.")
@click.option(
    "--rank", metavar="N", type=click.IntRange(0), help="Of a multi-node job, only this node, counted from 0."
)
@client_options
def logs(client: Client, task_id: str, follow: bool, rank: int | None) -> None:
    """Print what a command has printed.

    All its attempts come in order. Its stdout goes to stdout, and its stderr to stderr.
    """
    output = CommandOutput(task_id, all_ranks=rank is None, narrate=False, as_json=client.as_json)

    async def show(connection: Connection) -> None:
        reader = LogReader(connection, task_id, output.tell)
        await (reader.follow(rank) if follow else reader.read(rank))
        await output.finish()

    try:
        client.run(show)
    finally:
        output.abandon()
    if output.unreachable:
        raise Failed("part of the log is on a node that cannot be reached; try again once it is back")


@click.command("cancel")
@click.argument("task_id", metavar="ID", type=word, shell_complete=partial(completion.task_ids, live=True))
@client_options
def cancel(client: Client, task_id: str) -> None:
    """Stop a task that waits or runs.

    Where several services have that id, write SERVICE/ID.
    """
    report = client.ask(Cancel(task_id), Report)
    if report.state != "cancelled":
        client.confirm(present(report))
        raise Failed(f"task {report.id} has already {report.state}")
    client.confirm(present(report), f"Task {report.id} cancelled")


@click.command("retry")
@click.argument("task_id", metavar="ID", type=word, shell_complete=completion.task_ids)
@click.option(
    "--id", "new_id", metavar="NEW", type=word, help="The new task's id. Default: ID-retry1, and so on."
)
@click.option(
    "--node", type=word, shell_complete=completion.nodes, help="Run it here, whichever node it had asked for."
)
@client_options
def retry(client: Client, task_id: str, new_id: str | None, node: str | None) -> None:
    """Run a failed command again, from its checkpoint if it has one.

    It becomes a new task. Asking twice runs it once. Where several services have that id, write SERVICE/ID.
    """
    try:
        report = client.ask(Retry(task_id, new_id, node), Report)
    except TaskError as error:
        if error.code != "unplaceable" or node:
            raise
        raise TaskError(error.code, f"{error.message}. If it had asked for a node, give --node") from None
    if report.state == "rejected" and report.error:
        raise error_of(report.error)
    if report.final:
        line = f"Task {task_id} has run again as {report.id}, whose state is {report.state}"
    else:
        line = f"Task {task_id} runs again as {report.id}; `edgesched logs -f {report.id}` follows it"
    client.confirm(present(report), line)
