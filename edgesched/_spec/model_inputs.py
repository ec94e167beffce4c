"""A model task's inputs as users write them, checked and turned into arguments."""

import math
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._spec import dtypes, limits, values
from edgesched._spec.arguments import WrittenArg, check_argument, decode_any, flatten, is_raw, read_fields
from edgesched._spec.dtypes import DTYPES
from edgesched._spec.task import Arg, Input
from edgesched._text import quoted, suggestion

_MAP_STARTS = frozenset({*range(0x80, 0x90), 0xDE, 0xDF})


def read_input(given: Raw, binary: bool) -> WrittenArg:
    """An object has the fields of an argument. Anything else is its `data`."""
    first = memoryview(given)[0]
    is_object = first in _MAP_STARTS if binary else first == ord("{")
    return read_fields(given, WrittenArg, binary) if is_object else WrittenArg(data=given)


def check_input(name: str, written: WrittenArg, binary: bool) -> tuple[Input, Arg]:
    """What has no plain dtype travels as `json` if it is listed, and as `bytes` if it is raw."""
    where = input_place(name)
    if written.mode.lower() != "in":
        raise TaskError("invalid", f"{where}: a model's input has no mode but in")
    dtype = written.dtype and written.dtype.lower()
    if dtype in dtypes.ITEM_BYTES and dtype != "bytes":
        return Input(name), check_argument(written, where, "inputs", binary)
    if dtype not in (None, "bytes", *DTYPES):
        raise TaskError("invalid", f"{where}: unknown dtype {quoted(dtype)}{suggestion(dtype or '', DTYPES)}")
    shape = (written.shape,) if isinstance(written.shape, int) else written.shape
    arg = check_argument(replace(written, dtype=None, shape=None), where, "inputs", binary)
    if arg.ref is not None or is_raw(written, binary):
        return Input(name, None if dtype == "bytes" else dtype, shape), arg
    if binary or shape is not None or values.is_extended(arg.data or b""):
        value = _as_listed(decode_any(written.data, where, binary), where)
        text = values.encode(value if shape is None else _nested(value, shape, where), where)
        arg = Arg("in", "json", (len(text),), text)
    return Input(name), arg


def input_place(name: str) -> str:
    return f"inputs[{quoted(name)}]"


def _as_listed(value: Any, where: str) -> Any:
    """As the elements of a tensor are listed in JSON."""
    if isinstance(value, list):
        return [_as_listed(item, where) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise TaskError("invalid", f"{where}: a listed string must be UTF-8") from None
    return dtypes.json_number(value)


def _nested(value: Any, shape: tuple[int, ...], where: str) -> Any:
    level, listed = flatten(value, where)
    if len(level) != math.prod(shape) or (len(listed) > 1 and listed != shape):
        raise TaskError("invalid", f"{where}: data is listed as {list(listed)}, but shape is {list(shape)}")
    if values.count_rows(shape) > limits.JSON_CONTAINERS:
        raise TaskError("too_large", f"{where}: shape {list(shape)} has too many rows; give a dtype")
    return values.nest(level, shape)
