"""Completes paths in a shell, and the names of nodes and ids of tasks if the mesh answers at once."""

import asyncio
import re
from functools import partial
from typing import TypeVar

import click
from click.shell_completion import CompletionItem

from edgesched._errors import TaskError
from edgesched._protocol.views import StatusView, TaskView
from edgesched._protocol.wire import GetStatus, ListTasks, Request
from edgesched._text import is_name, is_task_id
from edgesched_agent.cli.client import Client
from edgesched_agent.config.exits import Failed

_TIMEOUT_S = 0.5
_TASKS = 200
T = TypeVar("T")


def offer_paths(command: click.Command) -> None:
    """Click turns the shell's own completion off for all but its Path type, and most paths here are text."""
    for param in command.params:
        words = set(re.findall("[A-Za-z]+", param.metavar or param.human_readable_name))
        if kind := "dir" if "DIR" in words else "file" if words & {"FILE", "json", "csv"} else None:
            param.shell_complete = partial(_path, kind)  # type: ignore[method-assign]
    if isinstance(command, click.Group):
        for inner in command.commands.values():
            offer_paths(inner)


def _path(kind: str, context: click.Context, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, kind)]


def nodes(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    status = _ask(context, GetStatus(), StatusView)
    names = [node.name for node in status.nodes] if status else []
    return [name for name in names if name.startswith(typed) and is_name(name)]


def task_ids(context: click.Context, _: click.Parameter, typed: str, *, live: bool = False) -> list[str]:
    ids = dict.fromkeys(task.id for task in _ask(context, ListTasks(_TASKS, live), list[TaskView]) or [])
    return [one for one in ids if one.startswith(typed) and is_task_id(one)]


def _ask(context: click.Context, request: Request, kind: type[T]) -> T | None:
    """None on any trouble: a message would land in the middle of the user's line."""
    client = Client(context.params.get("state_dir"), context.params.get("peer") or (), as_json=False)

    async def ask() -> T:
        async with asyncio.timeout(_TIMEOUT_S), client.connect() as connection:
            return await connection.call(request, kind)

    try:
        return asyncio.run(ask())
    except (OSError, ValueError, Failed, TaskError):
        return None
