"""`edgesched model`."""

from functools import partial

import click

from edgesched._protocol.views import ModelView
from edgesched._protocol.wire import ListModels, RemoveModel, RollBackModel
from edgesched._sdk.deploy import deploy as deploy_model
from edgesched._spec import limits
from edgesched._spec.schema import new_id
from edgesched._text import NAME_RULE, is_name
from edgesched_agent.cli import terminal
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.interrupts import run_interruptibly
from edgesched_agent.cli.options import checked, word
from edgesched_agent.cli.views.models import deployed_lines, list_lines
from edgesched_agent.config.escaping import remark, say
from edgesched_agent.config.exits import BadInput
from edgesched_agent.config.values import parse_labels


@click.group("model")
def command() -> None:
    """Deploy ONNX models; list them, roll them back and remove them."""


@command.command("deploy")
@click.argument("name", type=checked(is_name, NAME_RULE))
@click.argument("file")
@click.option(
    "--replicas",
    metavar="N",
    type=click.IntRange(1, limits.REPLICAS),
    help="Default: 2, or 1 where only one node can run it.",
)
@click.option("--pre", metavar="FUNCTION", type=word, help="Turns raw bytes into the model's inputs.")
@click.option("--post", metavar="FUNCTION", type=word, help="Turns its outputs into the reply to raw bytes.")
@click.option("--label", "labels", metavar="K=V", multiple=True, help="Only on nodes with this label.")
@click.option("--device-type", metavar="TYPE", type=word, help="Only on a cpu, or only on a gpu.")
@click.option("--gpu-model", metavar="MODEL", help="Only on such GPUs: A100, or 'A100|L4'.")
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

    async def run() -> ModelView:
        async with client.connect() as connection:
            bar = partial(terminal.progress_bar, name)
            return await deploy_model(connection, name, file, replicas, pre, post, needs, batch, bar)

    _show(client, run_interruptibly(run()))


@command.command("list")
@client_options
def list_models(client: Client) -> None:
    """List models and their replicas, with rates, latencies and missed deadlines."""
    models = client.ask(ListModels(), list[ModelView])
    if client.as_json:
        terminal.show_json(models)
    elif not models:
        remark("No models. `edgesched model deploy NAME FILE` deploys one.")
    else:
        terminal.show(list_lines(models))


@command.command("rollback")
@click.argument("name", type=word)
@client_options
def rollback(client: Client, name: str) -> None:
    """Go back to the version before, and drop the present one."""
    _show(client, client.ask(RollBackModel(name, new_id()), ModelView, is_long=True))


@command.command("remove")
@click.argument("name", type=word)
@client_options
def remove(client: Client, name: str) -> None:
    """Stop serving a model, and drop all its versions."""
    client.ask(RemoveModel(name, new_id()), str)
    if client.as_json:
        terminal.show_json({"name": name, "removed": True})
    else:
        say(f"Removed {name}")


def _show(client: Client, model: ModelView) -> None:
    if client.as_json:
        terminal.show_json(model)
    else:
        terminal.show(deployed_lines(model))
    if model.problem:
        remark(f"warning: it has {len(model.replicas)} of {model.replicas_wanted} replicas: {model.problem}")
    for warning in model.warnings:
        remark(f"warning: {warning}")
