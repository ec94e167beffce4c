"""A task as the SDK's caller gives it, with arrays in it, made ready to send."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from edgesched._errors import TaskError
from edgesched._sdk.values import ARRAY, TEXT, Content, Ref, dtype_name, plain, to_content
from edgesched._spec import limits
from edgesched._spec.arguments import input_place
from edgesched._spec.arrays import plain_name, to_tensor
from edgesched._spec.dtypes import DTYPES, ITEM_BYTES, can_be_read_as, describe
from edgesched._spec.kinds import KINDS
from edgesched._spec.schema import new_id
from edgesched._text import quoted, size_text, suggestion

_encode = msgspec.msgpack.Encoder(enc_hook=plain).encode
_MAPPING = (dict, Mapping)  # a dict is much quicker to recognise
_LIST = (list, tuple)
_TAKE_VALUES = [traits.program_field for traits in KINDS.values() if traits.arguments == "values"]


class TaskBuilder:
    """Holds its own copy of every array, so the caller may reuse them as soon as `submit` returns."""

    def __init__(self, task: Mapping[str, Any], *, outline: bool = False) -> None:
        """An `outline` has the shapes of its arrays and not their content, to ask how long it would take."""
        if not isinstance(task, _MAPPING):
            raise TypeError(f"a task is a dict, not a {type(task).__name__}")
        self.fields = dict(task)
        given = task.get("id")
        self.id = given if isinstance(given, str) else new_id()
        self.is_named = self.id is given
        self.large: list[tuple[dict[str, Any], Content]] = []  # arguments that still need a ref
        self.moved: list[str] = []  # the refs that they were given
        self.durable = task.get("durable") is not False
        after = task.get("after")
        self.needed = [str(name) for name in after] if isinstance(after, _LIST) else []  # task ids
        self.keeps = False  # any output
        self.body = b""
        self.error: TaskError | None = None  # reported by the handle, as the mesh's own refusals are
        self._takes_values = any(task.get(field) is not None for field in _TAKE_VALUES)
        self._inline_bytes = 0
        self._outline = outline
        try:
            if isinstance(args := task.get("args"), _LIST):
                self.fields["args"] = [
                    self._small_array(arg) or self._argument(arg, f"args[{i}]") for i, arg in enumerate(args)
                ]
            if (inputs := task.get("inputs")) is not None and isinstance(inputs, Mapping):
                self.fields["inputs"] = {name: self._input(name, given) for name, given in inputs.items()}
            if not self.large:
                self.encode()
        except TaskError as error:
            self.error = error

    def encode(self) -> None:
        try:
            self.body = _encode(self.fields)
        except RecursionError:
            raise TaskError("invalid", f"the task is nested more than {limits.NESTING} levels deep") from None
        except (TypeError, OverflowError, UnicodeError) as error:
            raise TaskError("invalid", f"the task cannot be encoded: {error}") from None
        if len(self.body) > limits.MESSAGE_BYTES:
            raise TaskError(
                "too_large",
                f"the task is {size_text(len(self.body))} and the limit is "
                f"{size_text(limits.MESSAGE_BYTES)}; pass large inputs as arrays, not lists",
            )
        self.fields = {}

    def _input(self, name: str, given: Any) -> Any:
        arg = {"data": given} if isinstance(given, ARRAY) else _as_fields(given)
        data, dtype = arg.get("data"), arg.get("dtype")
        is_sequence = isinstance(data, list) and bool(data) and isinstance(data[0], np.ndarray)
        if is_sequence or (isinstance(data, ARRAY) and not plain_name(data.dtype)):
            tensor = to_tensor(name, data)
            dtype = tensor.dtype
            arg |= {"data": tensor.data, "shape": arg.get("shape", tensor.shape)}
        is_odd = isinstance(dtype, str) and dtype.lower() in DTYPES and dtype.lower() not in ITEM_BYTES
        if not (is_odd or (dtype is None and isinstance(data, bytes | bytearray | memoryview))):
            return self._argument(arg, input_place(name))
        # Only the model knows the dtype. Large content is moved as plain bytes, and its shape stays here.
        shape = arg.pop("shape", None)
        arg = self._argument(arg | {"dtype": None}, input_place(name))
        if arg["dtype"] not in (None, "bytes"):
            raise TaskError(
                "invalid", f"{input_place(name)}: dtype is {dtype}, but the array holds {arg['dtype']}"
            )
        arg["dtype"], arg["shape"] = dtype, shape
        return arg

    def _small_array(self, given: Any) -> dict[str, Any] | None:
        """A bare array or scalar that goes inline is by far the most common, so it takes a short way."""
        if not (type(given) is np.ndarray or isinstance(given, np.number)) or self._outline:
            return None
        if not (given.dtype.isnative and (name := plain_name(given.dtype)) and self._has_room(given.nbytes)):
            return None
        self._inline_bytes += given.nbytes
        arg = {"data": given.tobytes(), "dtype": name, "shape": given.shape}
        return arg if given.ndim else {"mode": "value", **arg}

    def _has_room(self, size_bytes: int) -> bool:
        return (
            size_bytes <= limits.INLINE_BYTES and self._inline_bytes + size_bytes <= limits.INLINE_TOTAL_BYTES
        )

    def _argument(self, given: Any, where: str) -> Any:
        arg = _as_fields(given)
        data, dtype, shape = arg.get("data"), arg.get("dtype"), arg.get("shape")
        if isinstance(ref := arg.get("ref"), str) and "/" in ref:
            self.needed.append(ref.partition("/")[0])
        if dtype is not None and not (isinstance(dtype, str) and dtype.lower() in ITEM_BYTES):
            try:
                element = np.dtype(dtype)
            except (TypeError, ValueError, SyntaxError):
                hint = suggestion(str(dtype), ITEM_BYTES)
                raise TaskError("invalid", f"{where}: unknown dtype {quoted(dtype)}{hint}") from None
            dtype = arg["dtype"] = dtype_name(element.base)
            if element.shape and shape is not None:
                arg["shape"] = (*np.atleast_1d(shape).tolist(), *element.shape)
        if dtype == "json" and "data" in arg and not isinstance(data, bytes):
            self._place(arg, to_content(plain(data) if _is_numbers(data) else data, where))
        elif self._takes_values and dtype is None and "data" in arg and not isinstance(data, ARRAY):
            self._place(arg, to_content(data, where, limits.NESTING))
        elif isinstance(data, ARRAY):
            content = to_content(data, where)
            if dtype is not None and not can_be_read_as(content.dtype, dtype):
                problem = f"dtype is {describe(dtype)}, but the array holds {describe(content.dtype)}"
                raise TaskError("invalid", f"{where}: {problem}")
            self._place(arg, content)
        elif data is not None and isinstance(data, bytes | bytearray | memoryview):
            self._place(arg, to_content(bytes(data)))
        self.keeps |= arg.get("keep") is True
        return arg

    def _place(self, arg: dict[str, Any], content: Content) -> None:
        if arg.get("dtype") is None:
            arg["dtype"] = content.dtype
        if arg["dtype"] == content.dtype and arg.get("shape") is None:
            arg["shape"] = content.shape
        size = len(content.data)
        if self._outline and arg.get("mode") != "value":
            del arg["data"]
            arg["ref"] = f"data-{secrets.token_hex(16)}"
        elif not self._has_room(size):
            del arg["data"]
            self.large.append((arg, content._replace(data=memoryview(bytes(content.data)))))
        else:
            self._inline_bytes += size
            arg["data"] = bytes(content.data)


def _is_numbers(data: Any) -> bool:
    return (type(data) is np.ndarray or isinstance(data, np.generic)) and data.dtype.kind in "biufUO"


def _as_fields(given: Any) -> dict[str, Any]:
    if isinstance(given, _MAPPING):
        return dict(given)
    if isinstance(given, Ref):
        return {"ref": given}
    # pyopencl's vectors and structs are numpy arrays of no dimensions.
    if isinstance(given, ARRAY) and given.ndim == 0 and not isinstance(given, TEXT):
        return {"mode": "value", "data": given}
    return {"data": given}


def kernel_task(
    fields: Mapping[str, Any],
    global_size: int | Sequence[int] | None,
    local_size: int | Sequence[int] | None,
    args: Sequence[Any],
) -> dict[str, Any]:
    """The task for a call in pyopencl's order."""
    written = []
    for index, arg in enumerate(args):
        if isinstance(arg, int | float) and not isinstance(arg, np.generic):
            raise TypeError(
                f"argument {index} is a Python {type(arg).__name__}, which has no size; "
                "pass a numpy scalar such as np.int32(1) or np.float32(2.5)"
            )
        written.append({"ref": arg} if isinstance(arg, str) else arg)
    return {**fields, "kind": "opencl", "global_size": global_size, "local_size": local_size, "args": written}
