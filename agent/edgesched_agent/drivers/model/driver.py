"""Runs a model task's attempt: its arguments become a request to the router, and the answer its outputs."""

import asyncio
import math
import secrets
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgesched._errors import TaskError, failure_of
from edgesched._protocol.wire import Assign, Served
from edgesched._routing.request import Answer, Request
from edgesched._spec import limits
from edgesched._spec.arguments import input_place
from edgesched._spec.dtypes import ITEM_BITS, ITEM_BYTES, unpack_strings
from edgesched._spec.models import Model, Tensor
from edgesched._spec.structs import is_struct
from edgesched._spec.task import NO_NEEDS, Arg, Input
from edgesched._spec.values import nest
from edgesched._text import size_text
from edgesched_agent.child.job import Outcome
from edgesched_agent.child.outputs import RawOutput, produce
from edgesched_agent.drivers.base import DriverContext
from edgesched_agent.drivers.call_driver import Call, CallDriver
from edgesched_coordinator.placement.feasibility import unwanted

_OVERLOAD_PAUSE_S = 0.05


class ModelDriver(CallDriver):
    def run(self, call: Call) -> None:
        self.start_step(call, self._forward(call))

    async def _forward(self, call: Call) -> None:
        assign, context, began = call.assign, self.context, time.monotonic()
        due = None if assign.budget_ms is None else began + assign.budget_ms / 1000
        paths = {ref: await context.fetcher.gather(ref, one) for ref, one in assign.sources.items()}
        call.gathered_ms = (time.monotonic() - began) * 1000
        try:
            answer = await _ask(assign, paths, context, due)
        except TaskError as error:
            return self.finish(call, Outcome(failure=failure_of(error)))
        call.cancel, call.queue_ms = None, answer.queue_ms
        call.served = Served(answer.node, answer.device, answer.version)
        outcome = await _outcome_of(answer, context.store.spool)
        outputs = tuple(
            replace(out, name=made.name, tensor=None if out.dtype == made.dtype else (made.dtype, made.shape))
            for out, made in zip(await self.store_outputs(assign, outcome), answer.outputs, strict=True)
        )
        return self.finish(call, outcome, outputs)


DRIVER = ModelDriver


async def _ask(
    assign: Assign, paths: Mapping[str, Path], context: DriverContext, due: float | None
) -> Answer:
    """`due` is the task's deadline, by the monotonic clock. Raises TaskError."""
    task, profile = assign.task, context.node.profile
    size = sum(assign.sources[arg.ref].size_bytes if arg.ref else len(arg.data or b"") for arg in task.args)
    if size > limits.INFERENCE_BYTES:
        limit = size_text(limits.INFERENCE_BYTES)
        raise TaskError("too_large", f"the inputs are {size_text(size)}, and a model takes at most {limit}")
    blobs = {ref: await asyncio.to_thread(path.read_bytes) for ref, path in paths.items()}
    model = _record(context, task.entry)
    inputs = tuple(
        _tensor(named, arg, blobs[arg.ref] if arg.ref else arg.data or b"", model)
        for named, arg in zip(task.inputs, task.args, strict=True)
    )
    # The coordinator chose this node by what the task asks for, which the router knows nothing of.
    here = profile.name if task.needs != NO_NEEDS or task.prefer or task.avoid else None
    suited = frozenset(one.id for one in profile.devices if not unwanted(task.needs, one, profile))
    try:
        async with asyncio.timeout(task.timeout_s):
            while True:
                left_ms = None if due is None else max((due - time.monotonic()) * 1000, 0.001)
                request = Request(
                    task.entry,
                    inputs,
                    deadline_ms=left_ms,
                    service=assign.service,
                    node=here,
                    devices=suited if here else None,
                    account=assign.account,
                )
                if answer := await _try(request, context):
                    return answer
                await asyncio.sleep(_OVERLOAD_PAUSE_S)
    except TimeoutError:
        raise TaskError("timeout", f"no replica answered within timeout_s, {task.timeout_s:g} s") from None


async def _try(request: Request, context: DriverContext) -> Answer | None:
    """None if the replicas are full: a task has been accepted, so it waits."""
    try:
        return await context.router().infer(request)
    except TaskError as error:
        if error.code == "overloaded":
            return None
        if error.code in ("not_found", "unplaceable") and _record(context, request.model):
            raise TaskError("lost", error.message) from None  # the coordinator decides again
        raise


def _record(context: DriverContext, name: str) -> Model | None:
    return next(
        (one for one in context.records.registry.values(Model) if one.name == name and one.versions), None
    )


def _tensor(named: Input, arg: Arg, data: bytes, model: Model | None) -> Tensor:
    assert arg.dtype is not None and arg.shape is not None
    if arg.dtype == "json":
        return Tensor(named.name, "json", arg.shape, data)
    if is_struct(arg.dtype):
        raise TaskError("invalid", f"{input_place(named.name)}: a model cannot take an array of structs")
    if arg.dtype != "bytes":
        if named.dtype is not None:
            problem = f"dtype is {named.dtype}, but its ref holds {arg.dtype}"
            raise TaskError("invalid", f"{input_place(named.name)}: {problem}")
        return Tensor(named.name, arg.dtype, arg.shape if named.shape is None else named.shape, data)
    ports = model.versions[0].signature.inputs if model else ()
    dtype = named.dtype or next((port.dtype for port in ports if port.name == named.name), "uint8")
    if (shape := named.shape) is None:
        if dtype == "string":
            shape = (len(unpack_strings(data, input_place(named.name))),)
        else:
            shape = (8 * len(data) // ITEM_BITS.get(dtype, 8),)
    return Tensor(named.name, dtype, shape, data)


async def _outcome_of(answer: Answer, spool: Path) -> Outcome:
    """Large outputs become files in the spool."""

    def make() -> Outcome:
        prefix = f"{secrets.token_hex(8)}-"
        try:
            outputs = produce(map(_as_output, answer.outputs), str(spool / prefix))
        except TaskError:
            for path in spool.glob(f"{prefix}*"):
                path.unlink()
            raise
        return Outcome(outputs, run_ms=answer.run_ms)

    is_small = sum(len(tensor.data) for tensor in answer.outputs) <= limits.INLINE_BYTES
    return make() if is_small else await asyncio.to_thread(make)


def _as_output(tensor: Tensor) -> RawOutput:
    """Strings become JSON, which any other task can read."""
    if tensor.dtype == "string":
        strings = [string.decode(errors="replace") for string in unpack_strings(tensor.data, tensor.name)]
        text = msgspec.json.encode(nest(strings, tensor.shape) if math.prod(tensor.shape) else [])
        return "json", (len(text),), text, False
    if tensor.dtype in ITEM_BITS and tensor.dtype in ITEM_BYTES:
        return tensor.dtype, tensor.shape, tensor.data, False
    return "json" if tensor.dtype == "json" else "bytes", (len(tensor.data),), tensor.data, False
