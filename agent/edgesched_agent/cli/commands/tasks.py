"""`edgesched tasks`."""

import click

from edgesched._protocol.records import OPERATOR
from edgesched._protocol.views import TaskView
from edgesched._protocol.wire import ListTasks
from edgesched._text import duration_text
from edgesched_agent.cli import terminal
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.table import Cell, Column, table
from edgesched_agent.config.escaping import remark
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
@click.option("--limit", metavar="N", type=click.IntRange(1, 100_000), default=50, help="Default: 50.")
@click.option("--live", is_flag=True, help="Only tasks that wait or run.")
@client_options
def command(client: Client, limit: int, live: bool) -> None:
    """List tasks, newest first."""
    tasks = client.ask(ListTasks(limit, live), list[TaskView])
    if client.as_json:
        terminal.show_json(tasks)
    elif not tasks:
        remark("No task waits or runs." if live else "No tasks.")
    else:
        services = any(task.service != OPERATOR for task in tasks)
        terminal.show(table(_COLUMNS, [_row(task, services) for task in tasks]))
        if len(tasks) == limit:
            remark(f"These are the newest {limit:,}; --limit shows more.")


def _devices(task: TaskView) -> str:
    """A terminal is spared a long list, which `explain` and --json give."""
    devices = task.devices or ([task.device] if task.device and task.kind != "model" else [])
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
