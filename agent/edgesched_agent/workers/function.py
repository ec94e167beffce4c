"""The `function` kind: calls a registered Python function."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
from msgspec import DecodeError, EncodeError, json

from edgesched import _dtypes, _limits
from edgesched._errors import TaskError
from edgesched._task import Arg, Task
from edgesched._text import quoted, suggestion
from edgesched_agent.workers import inputs
from edgesched_agent.workers.executors import Warmup
from edgesched_agent.workers.job import Job, Outcome
from edgesched_agent.workers.messages import Setup
from edgesched_agent.workers.outputs import Content, RawOutput, produce
from edgesched_agent.workers.user_code import UserCode

_DTYPES = {name: np.dtype(name).newbyteorder("<") for name in _dtypes.ITEM_BYTES.keys() - {"bytes", "json"}}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}  # numpy's own `.name` takes microseconds


class FunctionExecutor:
    def __init__(self, setup: Setup, warmup: Warmup) -> None:
        self._targets = setup.functions
        self._code = UserCode(setup.working_directory)

    def load(self, job: Job) -> "_Function":
        task = job.task
        if (target := self._targets.get(task.entry)) is None:
            hint = suggestion(task.entry, self._targets)
            raise TaskError("invalid", f"this node has no function {quoted(task.entry)}{hint}")
        return _Function(self._code.load(target), self._code)


class _Function:
    def __init__(self, function: Callable[..., Any], code: UserCode) -> None:
        self._function = function
        self._code = code

    def run(self, job: Job, spool_prefix: str) -> Outcome:
        args = job.task.args
        values = [_argument(job, index, arg) for index, arg in enumerate(args) if arg.mode != "out"]
        started = perf_counter()
        returned = self._code.call(job.task.entry, self._function, *values)
        run_ms = (perf_counter() - started) * 1e3
        outputs = _outputs(job.task, returned)
        return Outcome(produce(outputs, spool_prefix), run_ms=run_ms)


def _argument(job: Job, index: int, arg: Arg) -> Any:
    if arg.mode == "local":
        raise TaskError("invalid", f"args[{index}] has mode local, which only a kernel takes")
    if arg.dtype == "bytes":
        return inputs.read(job, arg)
    if arg.dtype == "json":
        try:
            return json.decode(inputs.read(job, arg))
        except (DecodeError, UnicodeError, RecursionError) as error:
            raise TaskError("invalid", f"args[{index}] is not JSON: {error}") from error
    assert arg.dtype is not None and arg.shape is not None
    content = inputs.view(job, arg)
    writable = bytearray(content) if isinstance(content, bytes) else content
    try:
        array = np.frombuffer(writable, _DTYPES[arg.dtype]).reshape(arg.shape)
    except ValueError as error:
        raise TaskError("invalid", f"args[{index}] cannot be an array: {error}") from error
    return array.item() if arg.mode == "value" and not arg.shape else array


def _outputs(task: Task, returned: Any) -> list[RawOutput]:
    values = () if returned is None else returned if isinstance(returned, tuple) else (returned,)
    if len(values) > _limits.ARGS:
        raise TaskError(
            "too_large",
            f"{task.entry} returned a tuple of {len(values)} outputs, and the limit is {_limits.ARGS}; "
            "return a list or an array",
        )
    keeps = [arg.keep for arg in task.args if arg.mode == "out"]
    outputs = []
    for index, value in enumerate(values):
        try:
            outputs.append((*_serialize(value), index < len(keeps) and keeps[index]))
        except (TypeError, ValueError, OverflowError, RecursionError, EncodeError) as error:
            raise TaskError(
                "invalid",
                f"output {index} of {task.entry} cannot be sent: {error}; "
                "return arrays of numbers, bytes or JSON values",
            ) from error
    return outputs


def _serialize(value: Any) -> tuple[str, tuple[int, ...], Content]:
    if isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value)
        return "bytes", (len(data),), data
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str):
        array = np.asarray(value)
        if array.dtype.kind == "V" and not array.dtype.hasobject:
            return _serialize(array.tobytes())
        name = _NAMES.get(array.dtype) or _NAMES.get(array.dtype.newbyteorder("<"))
        if name is None:
            raise TypeError(f"it is an array of dtype {array.dtype}")
        flat = np.ascontiguousarray(array, _DTYPES[name]).reshape(-1)
        return name, array.shape, flat.view(np.uint8).data
    text = json.encode(value, enc_hook=_plain)
    return "json", (len(text),), text


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"JSON cannot hold a value of type {type(value).__name__}")
