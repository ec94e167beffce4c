"""The `function` kind: calls a registered Python function."""

import importlib
import pkgutil
import site
import sys
import traceback
from collections.abc import Callable
from time import perf_counter
from types import CoroutineType
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from asyncio import Runner

_FRAMES = 6
_SUMMARY_CHARACTERS = 2000
_DTYPES = {name: np.dtype(name).newbyteorder("<") for name in _dtypes.ITEM_BYTES.keys() - {"bytes", "json"}}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}  # numpy's own `.name` takes microseconds


class FunctionExecutor:
    def __init__(self, setup: Setup, warmup: Warmup) -> None:
        self._targets = setup.functions
        self._runner: Runner | None = None
        if setup.working_directory:
            _add_to_path(setup.working_directory)

    def load(self, job: Job) -> "_Function":
        task = job.task
        if (target := self._targets.get(task.entry)) is None:
            hint = suggestion(task.entry, self._targets)
            raise TaskError("invalid", f"this node has no function {quoted(task.entry)}{hint}")
        importlib.invalidate_caches()  # the file may have appeared since an import that failed
        try:
            function = pkgutil.resolve_name(target)
        except BaseException as error:
            raise TaskError("build_failed", f"cannot import {target}: {_describe(error)}") from error
        if not callable(function):
            raise TaskError(
                "build_failed", f"{target} is not callable: its type is {type(function).__name__}"
            )
        return _Function(function, self._await)

    def _await(self, coroutine: Any) -> Any:
        # One loop for the worker's life, so that a function may keep connections between calls.
        if self._runner is None:
            import asyncio

            self._runner = asyncio.Runner()
        return self._runner.run(coroutine)


def _add_to_path(folder: str) -> None:
    """After the standard library, which the worker may still import from, and before installed packages."""
    installed = {*site.getsitepackages(), site.getusersitepackages()}
    sys.path.insert(
        next((i for i, entry in enumerate(sys.path) if entry in installed), len(sys.path)), folder
    )


class _Function:
    def __init__(self, function: Callable[..., Any], wait: Callable[[Any], Any]) -> None:
        self._function = function
        self._await = wait

    def run(self, job: Job, spool_prefix: str) -> Outcome:
        args = job.task.args
        values = [_argument(job, index, arg) for index, arg in enumerate(args) if arg.mode != "out"]
        started = perf_counter()
        try:
            returned = self._function(*values)
            if isinstance(returned, CoroutineType):
                returned = self._await(returned)
        except BaseException as error:
            raise TaskError("raised", f"{job.task.entry} raised {_describe(error)}") from error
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


def _describe(error: BaseException) -> str:
    """The exception's type and message, then its last frames, without the worker's own."""
    summary = "".join(traceback.format_exception_only(error)).strip()[:_SUMMARY_CHARACTERS]
    ours = (__name__, "importlib", "pkgutil", "asyncio")
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not any(f"{frame.f_globals.get('__name__')}.".startswith(f"{name}.") for name in ours)
    ]
    return "\n".join([summary, "".join(traceback.StackSummary.extract(frames[-_FRAMES:]).format())]).rstrip()
