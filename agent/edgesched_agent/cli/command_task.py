"""The options of `run -- CMD`, turned into the body that the coordinator reads."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from edgesched._errors import TaskError
from edgesched._spec import limits
from edgesched._text import quoted
from edgesched_agent.cli import completion
from edgesched_agent.cli.options import gpu_model_option, label_option
from edgesched_agent.config.quantities import parse_duration, parse_size
from edgesched_agent.config.values import parse_labels

_NEEDS = ("count", "device_model", "cpus", "memory_bytes", "node", "labels")


def _duration_or_zero(text: str) -> float:
    return parse_duration(text, may_be_zero=True)


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise ValueError(f"{quoted(name)} is not set here; write NAME=VALUE")
    return name, value if equals else os.environ[name]


_OPTIONS = (
    click.option(
        "--gpus",
        "count",
        metavar="N",
        type=click.FloatRange(0),
        help="GPUs on each node. Below 1, a share of one.",
    ),
    gpu_model_option,
    click.option(
        "--gang",
        "gang_size",
        metavar="N",
        type=click.IntRange(1, limits.GANG_SIZE),
        help="Start on this many nodes at once.",
    ),
    click.option("--cpus", metavar="N", type=click.FloatRange(0), help="CPU cores on each node."),
    click.option("--memory", "memory_bytes", metavar="SIZE", type=parse_size, help="Memory limit, as 8GiB."),
    click.option("--node", metavar="NAME", shell_complete=completion.nodes, help="Run only on this node."),
    label_option,
    click.option(
        "--cwd", metavar="DIR", help="The working directory, on the node. Default: a scratch folder."
    ),
    click.option(
        "--env",
        metavar="K[=V]",
        type=_variable,
        multiple=True,
        help="Set a variable; with no value, pass on your own. May be repeated.",
    ),
    click.option("--id", metavar="ID", help="The task's id. Repeating a run with it attaches to that task."),
    click.option("--account", metavar="NAME", help="The account whose budget it uses."),
    click.option("--priority", metavar="N", type=int, help="The order within the account, higher first."),
    click.option("--debug", is_flag=True, help="Jump the queue, and stop at the policy's debug_runtime."),
    click.option(
        "--min-runtime",
        "min_runtime_s",
        metavar="DURATION",
        type=_duration_or_zero,
        help="How long it is safe from preemption. Default: 1h. With 0 it uses idle time, outside any "
        "budget.",
    ),
    click.option(
        "--defer",
        "defer_s",
        metavar="DURATION",
        type=_duration_or_zero,
        help="How long it may wait for cleaner or cheaper power.",
    ),
    click.option(
        "--retries",
        metavar="N",
        type=click.IntRange(0, limits.RETRIES),
        help="How often to run it again after a crash or the loss of a node. Default: 0.",
    ),
    click.option("--no-requeue", is_flag=True, help="If it is preempted, fail instead of running it again."),
)


def command_options(command: Callable[..., None]) -> Callable[..., None]:
    """Each is passed under the name of its field, in the task or in `needs`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, ()) and value is not False}


def command_body(argv: list[str], options: dict[str, Any]) -> bytes:
    """Raises TaskError, as the coordinator would."""
    task = {"kind": "command", "argv": argv} | given(options)
    if task.pop("no_requeue", False):
        task["requeue"] = False
    if "env" in task:
        task["env"] = dict(options["env"])  # the last stands, as with env(1)
    if options["cwd"]:
        task["cwd"] = str(Path(options["cwd"]).absolute())  # its links are for the node to resolve
    needs: dict[str, Any] = {name: task.pop(name) for name in _NEEDS if name in task}
    if count := needs.pop("count", int("device_model" in needs)):
        needs |= {"device_type": "gpu", "count": count}
    elif "device_model" in needs:
        raise TaskError("invalid", "--gpu-model needs a GPU, and --gpus is 0")
    try:
        needs["labels"] = parse_labels(options["labels"])
        return json.dumps(task | {"needs": needs}, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise TaskError("invalid", "the command and its options must be UTF-8 text") from None
    except ValueError as error:
        raise TaskError("invalid", f"--label: {error}") from None
