"""`edgesched model`."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import click
import msgspec

from edgesched._errors import TaskError, Unreachable
from edgesched._protocol.views import ModelView, StatusView
from edgesched._protocol.wire import GetStatus, ListModels, RemoveModel, RollBackModel
from edgesched._sdk.connection import Connection
from edgesched._sdk.deploy import deploy as deploy_model
from edgesched._spec import limits
from edgesched._spec.schema import new_id
from edgesched_agent.cli import terminal
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.options import gpu_model_option, label_option, plain_name, word
from edgesched_agent.cli.views.models import deployed_lines, list_lines
from edgesched_agent.config.escaping import remark
from edgesched_agent.config.exits import errors_in
from edgesched_agent.config.values import parse_labels

_LOOK_S = 2.0


@click.group("model")
def model() -> None:
    """Deploy ONNX models; list them, roll them back and remove them."""


@model.command("deploy")
@click.argument("name", type=plain_name)
@click.argument("file")
@click.option(
    "--replicas",
    metavar="N",
    type=click.IntRange(1, limits.REPLICAS),
    help="How many copies serve it. Default: 2, or 1 where only one node can run it.",
)
@click.option(
    "--pre",
    metavar="FUNCTION",
    type=word,
    help="A function of the agents that turns raw bytes into the model's inputs.",
)
@click.option(
    "--post",
    metavar="FUNCTION",
    type=word,
    help="A function that turns the outputs into the reply to such a request.",
)
@label_option
@click.option("--device-type", metavar="TYPE", type=word, help="Run only on this type of device: cpu or gpu.")
@gpu_model_option
@click.option(
    "--batch",
    is_flag=True,
    help="Run waiting requests as one. Only if each output row depends on its own input row alone.",
)
@client_options
def deploy(client: Client, name: str, file: str, labels: tuple[str, ...], **options: Any) -> None:
    """Deploy an ONNX file, with any external weights, and return once it serves.

    FILE may also be a folder that has model.onnx, onnx/model.onnx, or just one ONNX file.
    A version that is already deployed serves until the new one does, and goes on serving if this one fails.
    """
    needs = {key: options.pop(key) for key in ("device_type", "device_model")}
    if needs["device_model"] is not None:
        needs["device_type"] = needs["device_type"] or "gpu"
    with errors_in("--label"):
        needs["labels"] = parse_labels(labels)
    options["needs"], bar = needs, partial(terminal.progress_bar, name)
    _change(client, name, lambda connection: deploy_model(connection, name, file, options, bar))


@model.command("list")
@client_options
def list_models(client: Client) -> None:
    """List models and their replicas, with rates, latencies and missed deadlines."""
    if_empty = "No models. `edgesched model deploy NAME FILE` deploys one."
    client.show(client.ask(ListModels(), list[ModelView]), list_lines, if_empty)


@model.command("rollback")
@click.argument("name", type=word)
@client_options
def rollback(client: Client, name: str) -> None:
    """Go back to the version before, and drop the present one."""
    _change(client, name, lambda connection: connection.call_long(RollBackModel(name, new_id()), ModelView))


@model.command("remove")
@click.argument("name", type=word)
@client_options
def remove(client: Client, name: str) -> None:
    """Stop serving a model, and drop all its versions."""
    client.ask(RemoveModel(name, new_id()), str)
    client.confirm({"name": name, "removed": True}, f"Removed {name}")


async def _telling_of_waits(connection: Connection, name: str, work: Awaitable[object]) -> ModelView:
    """Prints why a version is not loading yet, which `status` knows."""
    change, told = asyncio.ensure_future(work), set()
    try:
        while not (await asyncio.wait([change], timeout=_LOOK_S))[0]:
            with contextlib.suppress(TaskError, Unreachable):  # the change itself reports a lost mesh
                for text in (await connection.call(GetStatus(), StatusView)).warnings:
                    if text.startswith(f"model {name}: its new version") and text not in told:
                        told.add(text)
                        remark(text)
        return msgspec.convert(change.result(), ModelView)
    finally:
        change.cancel()
        await asyncio.wait([change])


def _change(client: Client, name: str, change: Callable[[Connection], Awaitable[object]]) -> None:
    """Deploys a version or rolls one back, and prints the model that results."""
    model = client.run(lambda connection: _telling_of_waits(connection, name, change(connection)))
    client.show(model, deployed_lines)
    if model.problem:
        remark(f"warning: it has {len(model.replicas)} of {model.replicas_wanted} replicas: {model.problem}")
    for warning in model.warnings:
        remark(f"warning: {warning}")
