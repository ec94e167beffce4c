"""`edgesched run`."""

import asyncio
import contextlib
import math
import time
from typing import Any

import click
import msgspec

from edgesched._errors import TaskError, Unreachable, error_of, failure_of
from edgesched._protocol.wire import Cancel, Describe, Ended, Reply, Submit
from edgesched._sdk import transfers
from edgesched._sdk.connection import OUTAGE_S, Connection
from edgesched._sdk.logs import LogReader
from edgesched._spec.results import present
from edgesched._spec.schema import new_id, parse_task, readable_id
from edgesched._spec.task import REPEATED, Report, Task
from edgesched_agent.cli import terminal
from edgesched_agent.cli.client import Client, client_options, warn_if_unlisted
from edgesched_agent.cli.command_output import CommandOutput
from edgesched_agent.cli.command_task import command_body, command_options, given
from edgesched_agent.cli.interrupts import run_interruptibly
from edgesched_agent.cli.task_file import read_task
from edgesched_agent.cli.views.report import report_lines
from edgesched_agent.config import exits
from edgesched_agent.config.escaping import remark, say
from edgesched_agent.config.quantities import parse_duration

_ASK_EVERY_S = 1.0
_Answer = asyncio.Future[Ended | Reply | Exception]


class _Run(click.Command):
    """Click drops the `--`, and that is what tells a command from a file."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:at])
        ctx.params["argv"] = args[at + 1 :] if at < len(args) else None
        return rest


@click.command("run", cls=_Run)
@click.argument("files", metavar="TASK.json | -- CMD ...", nargs=-1)
@click.option("--detach", is_flag=True, help="Print the task's id once it is accepted, and leave.")
@click.option(
    "--timeout",
    "timeout_s",
    metavar="DURATION",
    type=parse_duration,
    help="Stop CMD once it has run this long, such as 30s. With a file, only stop waiting.",
)
@click.option("--schema", is_flag=True, help="Print the JSON Schema of a task, and leave.")
@command_options
@client_options
def run(
    client: Client,
    files: tuple[str, ...],
    argv: list[str] | None,
    detach: bool,
    schema: bool,
    timeout_s: float | None,
    **options: Any,
) -> None:
    """Run a task from a file, or a command.

    A file is JSON or TOML; `-` reads stdin. Its result is printed. A command's output is streamed, and its
    exit code becomes this one's. The options from --gpus to --no-requeue are for CMD, but --gpu-model is
    for a file too. Ctrl-C cancels the task.
    """
    if schema:
        from edgesched._spec.json_schema import task_schema

        print(msgspec.json.format(msgspec.json.encode(task_schema())).decode())
        return
    _check_usage(files, argv, options)
    body, streamed = b"", False
    try:
        body = (
            command_body(argv, options | {"timeout_s": timeout_s})
            if argv
            else read_task(files[0], options["device_model"])
        )
        task = parse_task(body, new_id())
    except TaskError as error:
        place = "" if argv else f"{'stdin' if files[0] == '-' else files[0]}: "
        refusal = TaskError(error.code, place + error.message)
        report = Report(readable_id(body), "rejected", error=failure_of(refusal))
    else:
        streamed = task.traits.batch and not (detach or client.as_json)
        wait_s = 0 if detach else None if argv else timeout_s
        report = run_interruptibly(_run(client, task, body, wait_s, streamed))

    if client.as_json:
        terminal.show_json(shown := present(report))
        if "error" in shown and not report.error:
            raise exits.Failed(shown["error"]["message"])
    elif detach and not report.error:
        say(str(report.id))
    elif report.state != "rejected" and not streamed:
        terminal.show(report_lines(report))
    if report.error:
        exit_code = exits.for_refusal(report.error.code) if report.state == "rejected" else exits.FAILED
        raise exits.Failed(str(error_of(report.error)), report.exit_code or exit_code)
    if not report.final and not detach:
        raise exits.Failed(
            f"no result in {timeout_s:g} s. The task goes on; `edgesched cancel {report.id}` stops it"
        )


def _check_usage(files: tuple[str, ...], argv: list[str] | None, options: dict[str, Any]) -> None:
    if argv is None and len(files) == 1:
        for param in run.params:
            if param.name in given(options) and param.name != "device_model":
                raise click.UsageError(f"{param.opts[0]} is for `run -- CMD`; a task file has its own fields")
    elif files or not argv:
        raise click.UsageError("give one task file, or a command after `--`, as in `run -- python train.py`")


async def _run(client: Client, task: Task, body: bytes, wait_s: float | None, streamed: bool) -> Report:
    task_id = task.id
    async with client.connect() as connection:
        if task.account:
            await warn_if_unlisted(connection, task.account)
        answer: _Answer = asyncio.get_running_loop().create_future()
        connection.on_repeated = lambda _: remark(f"Task {task_id}: {REPEATED}")
        sent = connection.request(
            Submit(connection.next_number(), task_id, body, is_first=True), answer.set_result
        )
        try:
            report = await _wait(connection, task_id, answer, 0 if streamed else wait_s)
            # After a conflict, the logs under that id are another task's.
            if streamed and report.state != "rejected":
                report = await _stream(connection, report, wait_s, narrate=not sent.is_repeated)
        except Unreachable as error:
            raise Unreachable(f"{error}. Task {task_id} may still run") from None
        except (asyncio.CancelledError, OSError):  # a closed pipe ends a local command too
            if not answer.done():
                await _cancel(connection, task_id)
            raise
        report = msgspec.structs.replace(report, repeated=sent.is_repeated)
        if client.as_json and report.outputs:  # only JSON shows them whole
            report = await _with_large_outputs(connection, report)
            connection.read.append(str(report.id))
        return report


async def _stream(
    connection: Connection, report: Report, timeout_s: float | None, *, narrate: bool
) -> Report:
    """As `_wait` for a task that was accepted, and shows the command's output meanwhile."""
    task_id = str(report.id)
    output = CommandOutput(task_id, all_ranks=True, narrate=narrate)
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                report = await LogReader(connection, task_id, output.tell).follow(None)
        await output.finish()
        if report.state != "succeeded":
            await output.end_line()
    finally:
        output.abandon()
    return report


async def _wait(connection: Connection, task_id: str, answer: _Answer, timeout_s: float | None) -> Report:
    """The final report, or the latest when time is up. Says on stderr what holds the task up."""
    heard_at = time.monotonic()
    deadline = math.inf if timeout_s is None else heard_at + timeout_s
    told = ""
    while not (await asyncio.wait([answer], timeout=min(_ASK_EVERY_S, deadline - time.monotonic())))[0]:
        try:
            report = await connection.call(Describe(task_id), Report)
        except (TaskError, Unreachable) as error:
            if answer.done():  # a rejection is answered before the question is
                break
            if isinstance(error, TaskError) or time.monotonic() >= min(deadline, heard_at + OUTAGE_S):
                raise
            news = f"{error}; still trying"
        else:
            if answer.done():
                break
            if (heard_at := time.monotonic()) >= deadline:
                return report
            news = f"Task {task_id} waits: {report.reason}" if report.reason else told
        if news != told:
            remark(told := news)
    if isinstance(ended := answer.result(), Exception):
        raise ended
    assert isinstance(ended, Ended)
    return ended.report


async def _cancel(connection: Connection, task_id: str) -> None:
    try:
        report = await connection.call(Cancel(task_id), Report, timeout_s=2)
    except (TaskError, Unreachable) as error:
        remark(f"Task {task_id} may still run: {error}")
    else:
        remark(f"Task {task_id} {report.state}")


async def _with_large_outputs(connection: Connection, report: Report) -> Report:
    outputs = list(report.outputs)
    for index, output in enumerate(outputs):
        if output.ref is not None and not output.kept:
            _, data = await transfers.read_all(connection, output.ref)
            outputs[index] = msgspec.structs.replace(output, data=bytes(data), ref=None)
    return msgspec.structs.replace(report, outputs=tuple(outputs))
