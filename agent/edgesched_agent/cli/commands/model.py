"""`edgesched model`."""

import asyncio
import contextlib
from collections.abc import Awaitable
from functools import partial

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
from edgesched_agent.cli.options import plain_name, word
from edgesched_agent.cli.views.models import deployed_lines, list_lines
from edgesched_agent.config.escaping import remark
from edgesched_agent.config.exits import BadInput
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
@click.option(
    "--label",
    "labels",
    metavar="K=V",
    multiple=True,
    help="Run only on nodes with this label. May be repeated.",
)
@click.option("--device-type", metavar="TYPE", type=word, help="Run only on this type of device: cpu or gpu.")
@click.option("--gpu-model", metavar="MODEL", help="Use only GPUs of this model: A100, or 'A100|L4'.")
@click.option(
    "--batch",
    is_flag=True,
    help="Run waiting requests as one. Only if each output row depends on its own input row alone.",
)
@client_options
def deploy(
    client: Client,
    name: str,
    file: str,
    replicas: int | None,
    pre: str | None,
    post: str | None,
    labels: tuple[str, ...],
    device_type: str | None,
    gpu_model: str | None,
    batch: bool,
) -> None:
    """Deploy an ONNX file, with any external weights, and return once it serves.

    FILE may also be a folder that has model.onnx, onnx/model.onnx, or just one ONNX file.
    A version that is already deployed serves until the new one does, and goes on serving if this one fails.
    """
    try:
        needs = {"labels": parse_labels(list(labels)), "device_type": device_type}
        if gpu_model is not None:
            needs |= {"device_type": device_type or "gpu", "device_model": gpu_model}
    except ValueError as error:
        raise BadInput(f"--label: {error}") from None

    async def run(connection: Connection) -> ModelView:
        options = {"replicas": replicas, "pre": pre, "post": post, "needs": needs, "batch": batch}
        work = deploy_model(connection, name, file, options, partial(terminal.progress_bar, name))
        return await _telling_of_waits(connection, name, work)

    _show(client, client.run(run))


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

    async def run(connection: Connection) -> ModelView:
        work = connection.call_long(RollBackModel(name, new_id()), ModelView)
        return await _telling_of_waits(connection, name, work)

    _show(client, client.run(run))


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


def _show(client: Client, model: ModelView) -> None:
    client.show(model, deployed_lines)
    if model.problem:
        remark(f"warning: it has {len(model.replicas)} of {model.replicas_wanted} replicas: {model.problem}")
    for warning in model.warnings:
        remark(f"warning: {warning}")
