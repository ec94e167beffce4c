"""Calls a registered Python function, inside a worker."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from msgspec import DecodeError

from edgesched._errors import TaskError
from edgesched._sdk.values import element_type, to_content
from edgesched._spec import limits
from edgesched._spec import values as _values
from edgesched._spec.task import Arg, Task
from edgesched._text import quoted, suggestion
from edgesched_agent.child import inputs
from edgesched_agent.child.executor import Executor, Program, Warmup
from edgesched_agent.child.job import Job, Outcome
from edgesched_agent.child.messages import Setup
from edgesched_agent.child.outputs import RawOutput, produce
from edgesched_agent.child.user_code import UserCode


class FunctionExecutor(Executor):
    def __init__(self, setup: Setup, warmup: Warmup) -> None:
        super().__init__(setup, warmup)
        self._code = UserCode()
        self._last: object = None  # the function that was called last

    def load(self, job: Job) -> Program:
        task = job.task
        if (target := self.setup.functions.get(task.entry)) is None:
            hint = suggestion(task.entry, self.setup.functions)
            raise TaskError("invalid", f"this node has no function {quoted(task.entry)}{hint}")
        return partial(self._call, self._code.load(target))

    def _call(self, function: Callable[..., Any], job: Job, spool_prefix: str) -> Outcome:
        values = [_argument(job, index, arg) for index, arg in enumerate(job.task.args) if arg.mode != "out"]
        started = perf_counter()
        if function is not self._last:
            self._code.unpatch()
            self._last = function
        returned = self._code.call(job.task.entry, function, *values)
        run_ms = (perf_counter() - started) * 1e3
        return Outcome(produce(_outputs(job.task, returned), spool_prefix), run_ms=run_ms)

    def restore(self) -> None:
        self._code.restore()

    def is_current(self) -> bool:
        return self._code.is_current()


def _argument(job: Job, index: int, arg: Arg) -> Any:
    if arg.dtype == "bytes":
        return inputs.read(job, arg)
    if arg.dtype == "json":
        try:
            return _values.decode(inputs.read(job, arg))
        except (DecodeError, ValueError, RecursionError) as error:
            raise TaskError("invalid", f"args[{index}] is not JSON: {error}") from error
    assert arg.dtype is not None and arg.shape is not None
    content = inputs.view(job, arg)
    writable = bytearray(content) if isinstance(content, bytes) else content
    try:
        array = np.frombuffer(writable, element_type(arg.dtype)).reshape(arg.shape)
    except ValueError as error:
        raise TaskError("invalid", f"args[{index}] cannot be an array: {error}") from error
    if arg.mode == "value" and not arg.shape:
        return array[()] if array.dtype.kind == "V" else array.item()
    return array


def _outputs(task: Task, returned: Any) -> list[RawOutput]:
    values = () if returned is None else returned if isinstance(returned, tuple) else (returned,)
    if len(values) > limits.ARGS:
        raise TaskError(
            "too_large",
            f"{task.entry} returned a tuple of {len(values)} outputs, and the limit is {limits.ARGS}; "
            "return a list or an array",
        )
    keeps = [arg.keep for arg in task.args if arg.mode == "out"]
    outputs: list[RawOutput] = []
    for index, value in enumerate(values):
        content = to_content(value, f"{task.entry}'s output {index}")
        outputs.append((*content, index < len(keeps) and keeps[index]))
    return outputs
