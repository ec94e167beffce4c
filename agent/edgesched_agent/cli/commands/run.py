"""`edgesched run`."""

import asyncio
import math
import time

import click
import msgspec

from edgesched._errors import TaskError, Unreachable, error_of, failure_of
from edgesched._present import present
from edgesched._schema import new_id, parse_task, readable_id
from edgesched._sdk import transfers
from edgesched._sdk.connection import Connection
from edgesched._task import Report
from edgesched._wire import Cancel, Describe, Ended, Reply, Submit
from edgesched_agent.cli import exits, terminal
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.interrupts import run_interruptibly
from edgesched_agent.cli.quantities import parse_duration
from edgesched_agent.cli.task_file import read_task
from edgesched_agent.cli.views.report import report_lines

_ASK_EVERY_S = 1.0
_OUTAGE_S = 60.0  # enough for every box to reboot
_Answer = asyncio.Future[Ended | Reply | Exception]


@click.command("run")
@click.argument("file", metavar="TASK.json")
@click.option("--detach", is_flag=True, help="Print the task's id once it is accepted, and leave.")
@click.option(
    "--timeout",
    "timeout_s",
    metavar="DURATION",
    type=parse_duration,
    help="Stop waiting after this long, such as 30s. The task goes on.",
)
@client_options
def command(client: Client, file: str, detach: bool, timeout_s: float | None) -> None:
    """Submit a task, wait, and print its result.

    The file is JSON or TOML; `-` reads stdin. Ctrl-C cancels the task.
    """
    body = b""
    try:
        body = read_task(file)
        task_id = parse_task(body, new_id()).id
    except TaskError as error:
        refusal = TaskError(error.code, f"{'stdin' if file == '-' else file}: {error.message}")
        report = Report(readable_id(body), "rejected", error=failure_of(refusal))
    else:
        report = run_interruptibly(_run(client, task_id, body, detach, timeout_s))

    if client.as_json:
        terminal.show_json(present(report))
    elif detach and not report.error:
        terminal.say(str(report.id))
    elif report.state != "rejected":
        terminal.show(report_lines(report))
    if report.error:
        exit_code = exits.for_refusal(report.error.code) if report.state == "rejected" else exits.FAILED
        raise exits.Failed(str(error_of(report.error)), exit_code)
    if not report.final and not detach:
        raise exits.Failed(
            f"no result in {timeout_s:g} s. The task goes on; `edgesched cancel {report.id}` stops it"
        )


async def _run(client: Client, task_id: str, body: bytes, detach: bool, timeout_s: float | None) -> Report:
    async with client.connect() as connection:
        answer: _Answer = asyncio.get_running_loop().create_future()
        connection.request(Submit(connection.next_number(), task_id, body), answer.set_result)
        try:
            report = await _wait(connection, task_id, answer, 0 if detach else timeout_s)
        except asyncio.CancelledError:
            if not answer.done():
                await _cancel(connection, task_id)
            raise
        return await _with_large_outputs(connection, report) if client.as_json else report


async def _wait(connection: Connection, task_id: str, answer: _Answer, timeout_s: float | None) -> Report:
    """The final report, or the latest when time is up. Says on stderr what holds the task up."""
    heard_at = time.monotonic()
    deadline = math.inf if timeout_s is None else heard_at + timeout_s
    told = ""
    while True:
        await asyncio.wait([answer], timeout=max(0, min(_ASK_EVERY_S, deadline - time.monotonic())))
        if answer.done():
            return _ended(answer)
        try:
            report = await connection.call(Describe(task_id), Report)
        except (TaskError, Unreachable) as error:
            if answer.done():  # a rejection is answered before the question is
                return _ended(answer)
            if isinstance(error, TaskError) or time.monotonic() >= min(deadline, heard_at + _OUTAGE_S):
                raise
            news = f"{error}; still trying"
        else:
            if answer.done():
                return _ended(answer)
            if (heard_at := time.monotonic()) >= deadline:
                return report
            news = f"Task {task_id} waits: {report.reason}" if report.reason else told
        if news != told:
            terminal.remark(told := news)


def _ended(answer: _Answer) -> Report:
    if isinstance(ended := answer.result(), Exception):
        raise ended
    assert isinstance(ended, Ended)
    return ended.report


async def _cancel(connection: Connection, task_id: str) -> None:
    try:
        report = await connection.call(Cancel(task_id), Report, timeout_s=2)
    except (TaskError, Unreachable) as error:
        terminal.remark(f"Task {task_id} may still run: {error}")
    else:
        terminal.remark(f"Task {task_id} {report.state}")


async def _with_large_outputs(connection: Connection, report: Report) -> Report:
    outputs = list(report.outputs)
    for index, output in enumerate(outputs):
        if output.ref is not None and not output.kept:
            _, data = await transfers.read_all(connection, output.ref)
            outputs[index] = msgspec.structs.replace(output, data=bytes(data), ref=None)
    return msgspec.structs.replace(report, outputs=tuple(outputs))
