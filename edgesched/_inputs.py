"""A model task's inputs as users write them, checked and turned into arguments."""

import math
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from edgesched import _dtypes, _limits
from edgesched._arguments import WrittenArg, check_argument, decode_any, flatten, is_raw
from edgesched._errors import TaskError
from edgesched._task import Arg, Input
from edgesched._tensors import DTYPES
from edgesched._text import quoted, suggestion

_MAP_STARTS = frozenset({*range(0x80, 0x90), 0xDE, 0xDF})


def read_input(given: Raw, binary: bool) -> WrittenArg:
    """An object has the fields of an argument. Anything else is its `data`."""
    first = memoryview(given)[0]
    if binary:
        return (
            msgspec.msgpack.decode(given, type=WrittenArg) if first in _MAP_STARTS else WrittenArg(data=given)
        )
    return msgspec.json.decode(given, type=WrittenArg) if first == ord("{") else WrittenArg(data=given)


def check_input(name: str, written: WrittenArg, binary: bool) -> tuple[Input, Arg]:
    """What has no plain dtype travels as `json` if it is listed, and as `bytes` if it is raw."""
    where = input_place(name)
    if written.mode.lower() != "in":
        raise TaskError("invalid", f"{where}: a model's input has no mode but in")
    dtype = written.dtype and written.dtype.lower()
    if dtype in _dtypes.ITEM_BYTES and dtype != "bytes":
        return Input(name), check_argument(written, where, "model", binary)
    if dtype not in (None, "bytes", *DTYPES):
        raise TaskError("invalid", f"{where}: unknown dtype {quoted(dtype)}{suggestion(dtype or '', DTYPES)}")
    shape = (written.shape,) if isinstance(written.shape, int) else written.shape
    arg = check_argument(replace(written, dtype=None, shape=None), where, "model", binary)
    if arg.ref is not None or is_raw(written, binary):
        return Input(name, None if dtype == "bytes" else dtype, shape), arg
    if binary or shape is not None:
        value = decode_any(written.data, where, binary)
        value = _spelled(value, where) if binary else value
        text = msgspec.json.encode(value if shape is None else _nested(value, shape, where))
        arg = Arg("in", "json", (len(text),), text)
    return Input(name), arg


def input_place(name: str) -> str:
    return f"inputs[{quoted(name)}]"


def _spelled(value: Any, where: str) -> Any:
    """JSON would make null of msgpack's NaN, and base64 of its bytes."""
    if isinstance(value, list):
        return [_spelled(item, where) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise TaskError("invalid", f"{where}: a listed string must be UTF-8") from None
    return _dtypes.spell(value) if isinstance(value, float) and not math.isfinite(value) else value


def _nested(value: Any, shape: tuple[int, ...], where: str) -> Any:
    level, listed = flatten(value, where)
    if len(level) != math.prod(shape) or (len(listed) > 1 and listed != shape):
        raise TaskError("invalid", f"{where}: data is listed as {list(listed)}, but shape is {list(shape)}")
    if sum(math.prod(shape[:depth]) for depth in range(len(shape))) > _limits.JSON_CONTAINERS:
        raise TaskError("too_large", f"{where}: shape {list(shape)} has too many rows; give a dtype")
    return nest(level, shape)


def nest(level: list[Any], shape: tuple[int, ...]) -> Any:
    """A flat list as lists of this shape."""
    for depth in reversed(range(len(shape))):
        size = shape[depth]
        level = [level[row * size : (row + 1) * size] for row in range(math.prod(shape[:depth]))]
    return level[0]
