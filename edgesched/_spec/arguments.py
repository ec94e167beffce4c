"""An argument, or a model's input, as users write it: checked and turned into an `Arg`."""

import base64
import contextlib
import math
from itertools import chain
from typing import Annotated, Any, TypeVar, get_args

import msgspec
from msgspec import Meta, Raw, Struct, field
from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._spec import dtypes, json_text, limits, values
from edgesched._spec.dtypes import DTYPES
from edgesched._spec.structs import is_struct
from edgesched._spec.task import Arg, Input, Mode
from edgesched._text import is_data_ref, quoted, size_text, split_output_ref, suggestion

_Fields = TypeVar("_Fields", bound=Struct)
_Extent = Annotated[int, Meta(ge=0, le=2**62)]
_MODES: dict[str, Mode] = {mode: mode for mode in get_args(Mode)}
_MSGPACK_BIN = (0xC4, 0xC5, 0xC6)
_NUMERIC = frozenset(dtypes.NUMERIC)
_FLAT = list[float | int | bool | str]
_FLAT_FROM_JSON = msgspec.json.Decoder(_FLAT)
_FLAT_FROM_MSGPACK = msgspec.msgpack.Decoder(_FLAT)
_BYTES_FROM_MSGPACK = msgspec.msgpack.Decoder(bytes)
_RAW_ARGS = Annotated[list[Raw], Meta(max_length=limits.ARGS)]
_RAW_FIELDS = Annotated[dict[str, Raw], Meta(max_length=64)]  # more than a task can have
_MAP_STARTS = frozenset({*range(0x80, 0x90), 0xDE, 0xDF})


class WrittenArg(Struct, forbid_unknown_fields=True):
    mode: str = "in"
    dtype: str | None = None
    shape: Annotated[tuple[_Extent, ...], Meta(max_length=limits.NESTING)] | _Extent | None = None
    data: Raw = field(default_factory=Raw)  # decoded only once its type is known and its cost is bounded
    base64: str | None = None
    ref: str | None = None
    keep: bool = False

    @property
    def dimensions(self) -> tuple[int, ...] | None:
        return (self.shape,) if isinstance(self.shape, int) else self.shape


def read_fields(text: bytes | Raw, kind: type[_Fields], binary: bool) -> _Fields:
    """A task or an argument, in which 4.0 may stand for 4. Raises msgspec's errors."""
    codec: Any = msgspec.msgpack if binary else msgspec.json
    fields: _Fields
    try:
        fields = codec.decode(text, type=kind)
    except msgspec.ValidationError as error:
        if "got `float`" not in str(error):
            raise
        fields = codec.decode(codec.encode(_with_integers(text, codec)), type=kind)
    return fields


def _with_integers(text: bytes | Raw, codec: Any, *, is_inner: bool = False) -> dict[str, Any]:
    """The fields, with users' own data unread. One of the wrong form is left for the parser to name."""
    fields: dict[str, Any] = codec.decode(text, type=_RAW_FIELDS)
    for name, part in fields.items():
        with contextlib.suppress(msgspec.ValidationError):
            if name == "args" and not is_inner:
                args = codec.decode(part, type=_RAW_ARGS)
                fields[name] = [_with_integers(arg, codec, is_inner=True) for arg in args]
            elif name == "needs" and not is_inner:
                fields[name] = _with_integers(part, codec, is_inner=True)
            elif name != "data":
                fields[name] = json_text.whole_numbers(
                    codec.decode(part, type=list[int | float] | float | int)
                )
    return fields


def check_argument(written: WrittenArg, where: str, form: str, binary: bool) -> Arg:
    """`form` is the kind's trait `arguments`."""
    if binary and (plain := _plain_input(written)):
        return plain
    mode = _MODES.get(written.mode.lower())
    if mode is None:
        raise _invalid(where, f"unknown mode {quoted(written.mode)}{suggestion(written.mode, _MODES)}")
    dtype = written.dtype
    if dtype is not None and dtype not in dtypes.ITEM_BYTES and not is_struct(dtype):
        dtype = dtype.lower()
        if dtype not in dtypes.ITEM_BYTES:
            raise _invalid(where, f"unknown dtype {quoted(dtype)}{suggestion(dtype, dtypes.ITEM_BYTES)}")
    if form == "buffers" and dtype == "json":
        raise _invalid(where, "a kernel cannot take dtype json")
    if form == "values" and mode in ("local", "inout"):
        raise _invalid(where, f"mode {mode} is for kernels; a function's outputs are what it returns")
    if written.keep and mode not in ("out", "inout"):
        raise _invalid(where, f"only an output can be kept, and this has mode {mode}")
    shape = written.dimensions
    item_bytes = dtypes.item_bytes(dtype or "bytes")
    if shape is not None and max(16, item_bytes) * math.prod(shape) >= 2**63:
        raise TaskError("too_large", f"{where}: shape {list(shape)} is larger than any memory")

    contents = bool(written.data) + (written.base64 is not None) + (written.ref is not None)
    if mode in ("out", "local"):
        if contents:
            raise _invalid(where, f"mode {mode} takes no data, base64 or ref; inout is read and written")
        if form == "buffers" and (dtype is None or shape is None):
            raise _invalid(where, f"mode {mode} needs a dtype and a shape")
        return Arg(mode, dtype, shape, keep=written.keep)
    if contents != 1:
        raise _invalid(where, f"mode {mode} needs exactly one of data, base64 and ref")
    if written.ref is not None:
        if not (is_data_ref(written.ref) or split_output_ref(written.ref)):
            raise _invalid(where, f"ref {quoted(written.ref)} is neither data-... nor TASK_ID/INDEX")
        return Arg(mode, dtype, shape, ref=written.ref, keep=written.keep)

    raw = _raw_bytes(written, where, binary)
    if dtype is None:
        if form == "buffers":
            raise _invalid(where, 'needs a dtype, such as "float32"')
        dtype = "json" if raw is None else "bytes"
    if raw is None and is_struct(dtype):
        raise _invalid(where, "structs cannot be listed; pass a structured array, or its bytes")
    if raw is None:
        raw, listed = _from_values(written.data, dtype, where, binary)
        shape = listed if shape is None else shape
        if len(listed) > 1 and listed != shape:
            raise _invalid(where, f"data is nested as {list(listed)}, but shape is {list(shape)}")
    return Arg(mode, dtype, fit_shape(dtype, shape, len(raw), where), raw, keep=written.keep)


def _plain_input(written: WrittenArg) -> Arg | None:
    """An array or scalar as the SDK sends it, if nothing is wrong with it. It is by far the most common."""
    dtype, shape, data = written.dtype, written.shape, written.data
    if written.mode not in ("in", "value") or dtype not in _NUMERIC or type(shape) is not tuple or not data:
        return None
    if written.keep or written.base64 is not None or written.ref is not None:
        return None
    if memoryview(data)[0] not in _MSGPACK_BIN:
        return None
    raw = _BYTES_FROM_MSGPACK.decode(data)
    return (
        Arg(_MODES[written.mode], dtype, shape, raw) if len(raw) == dtypes.size_bytes(dtype, shape) else None
    )


def fit_shape(dtype: str, shape: tuple[int, ...] | None, size_bytes: int, where: str) -> tuple[int, ...]:
    """The shape of content of this size: the given one if it fits, or else flat."""
    count, spare = divmod(size_bytes, dtypes.item_bytes(dtype))
    if shape is None or dtype == "json":
        shape = (count,)
    if not spare and math.prod(shape) == count:
        return shape
    name = "struct" if is_struct(dtype) else dtype
    if spare:
        raise _invalid(where, f"{size_bytes} bytes are not a whole number of {name} elements")
    raise _invalid(
        where, f"shape {list(shape)} needs {math.prod(shape)} {name} elements, but the data has {count}"
    )


def _invalid(where: str, problem: str) -> TaskError:
    return TaskError("invalid", f"{where}: {problem}")


def _is_raw(written: WrittenArg, binary: bool) -> bool:
    """Of one that has data or base64."""
    return written.base64 is not None or (binary and memoryview(written.data)[0] in _MSGPACK_BIN)


def _raw_bytes(written: WrittenArg, where: str, binary: bool) -> bytes | None:
    if written.base64 is not None:
        try:
            return base64.b64decode("".join(written.base64.split()), validate=True)
        except ValueError as error:
            raise _invalid(where, f"base64 is malformed: {error}") from None
    return _BYTES_FROM_MSGPACK.decode(written.data) if _is_raw(written, binary) else None


def _from_values(data: Raw, dtype: str, where: str, binary: bool) -> tuple[bytes, tuple[int, ...]]:
    """Raw bytes from a list, a nested list or a lone value, with the shape that it was written in."""
    if dtype == "json":
        text = values.encode(_decode_any(data, where, binary), where, limits.NESTING)
        if not (binary or values.is_extended(text)):
            text = bytes(data)
        return text, (len(text),)
    try:
        numbers: list[Any] = (_FLAT_FROM_MSGPACK if binary else _FLAT_FROM_JSON).decode(data)
        shape: tuple[int, ...] = (len(numbers),)
    except msgspec.ValidationError:
        value = _decode_any(data, where, binary)
        if dtype == "bytes" and isinstance(value, str):
            text = value.encode()
            return text, (len(text),)
        numbers, shape = flatten(value, where)
    raw = dtypes.pack("uint8" if dtype == "bytes" else dtype, numbers, where)
    if dtype.startswith("complex") and shape:  # pairs, flat or as the last dimension
        shape = shape[:-1] if len(shape) > 1 else (len(numbers) // 2,)
    return raw, shape


def _decode_any(data: Raw, where: str, binary: bool) -> Any:
    if binary:
        if len(data) > limits.NESTED_MSGPACK_BYTES:
            limit = size_text(limits.NESTED_MSGPACK_BYTES)
            raise TaskError("too_large", f"{where}: nested data is over {limit}; send it flat or as bytes")
        try:
            return msgspec.msgpack.decode(data)
        except (msgspec.ValidationError, TypeError, OverflowError) as error:  # such as a map as a key
            raise _invalid(where, f"data cannot be read: {error}") from None
    text = bytes(data)
    if text.count(b"[") + text.count(b"{") > limits.JSON_CONTAINERS:
        raise TaskError(
            "too_large", f"{where}: data has over {limits.JSON_CONTAINERS:,} lists and objects; send it flat"
        )
    try:
        return msgspec.json.decode(text)
    except msgspec.ValidationError:  # a number is out of range
        try:
            return json_text.decode_masked(text)
        except (msgspec.ValidationError, ValueError) as error:
            raise _invalid(where, str(error)) from None


def flatten(value: Any, where: str) -> tuple[list[Any], tuple[int, ...]]:
    level, shape = [value], []
    while level and isinstance(level[0], list):
        shape.append(len(level[0]))
        if len(shape) > limits.NESTING:
            raise _invalid(where, f"data is nested more than {limits.NESTING} levels deep")
        if any(not isinstance(row, list) or len(row) != shape[-1] for row in level):
            raise _invalid(where, f"data is ragged: its lists at depth {len(shape)} differ in length")
        level = list(chain.from_iterable(level))
    return level, tuple(shape)


def read_input(given: Raw, binary: bool) -> WrittenArg:
    """An object has the fields of an argument. Anything else is its `data`."""
    first = memoryview(given)[0]
    is_object = first in _MAP_STARTS if binary else first == ord("{")
    return read_fields(given, WrittenArg, binary) if is_object else WrittenArg(data=given)


def check_input(name: str, written: WrittenArg, binary: bool) -> tuple[Input, Arg]:
    """What has no plain dtype travels as `json` if it is listed, and as `bytes` if it is raw."""
    where = input_place(name)
    if written.mode.lower() != "in":
        raise _invalid(where, "a model's input has no mode but in")
    dtype = written.dtype and written.dtype.lower()
    if dtype in dtypes.ITEM_BYTES and dtype != "bytes":
        return Input(name), check_argument(written, where, "inputs", binary)
    if dtype not in (None, "bytes", *DTYPES):
        raise _invalid(where, f"unknown dtype {quoted(dtype)}{suggestion(dtype or '', DTYPES)}")
    shape = written.dimensions
    arg = check_argument(replace(written, dtype=None, shape=None), where, "inputs", binary)
    if arg.ref is not None or _is_raw(written, binary):
        return Input(name, None if dtype == "bytes" else dtype, shape), arg
    if binary or shape is not None or values.is_extended(arg.data or b""):
        value = _as_listed(_decode_any(written.data, where, binary), where)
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
            raise _invalid(where, "a listed string must be UTF-8") from None
    return dtypes.json_number(value)


def _nested(value: Any, shape: tuple[int, ...], where: str) -> Any:
    level, listed = flatten(value, where)
    if len(level) != math.prod(shape) or (len(listed) > 1 and listed != shape):
        raise _invalid(where, f"data is listed as {list(listed)}, but shape is {list(shape)}")
    if values.count_rows(shape) > limits.JSON_CONTAINERS:
        raise TaskError("too_large", f"{where}: shape {list(shape)} has too many rows; give a dtype")
    return values.nest(level, shape)
