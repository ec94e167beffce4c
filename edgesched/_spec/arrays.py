"""Python values to and from a model's tensors."""

import math
from typing import Any

import numpy as np
from msgspec import DecodeError, EncodeError, json, msgpack
from numpy.typing import NDArray

from edgesched._errors import TaskError
from edgesched._spec import dtypes, values
from edgesched._spec.dtypes import DTYPES, ITEM_BITS, pack_strings, tensor_bytes, unpack_strings
from edgesched._spec.models import Tensor
from edgesched._text import quoted, suggestion

Array = NDArray[Any]

NARROW = frozenset(ITEM_BITS.keys() - dtypes.ITEM_BYTES.keys())  # numpy has these only with ml_dtypes
_PLAIN = {name: np.dtype(name).newbyteorder("<") for name in ITEM_BITS.keys() - NARROW}
_NAMES = {dtype: name for name, dtype in _PLAIN.items()}  # numpy's own `.name` takes microseconds
_TEXT_KINDS = "OSTU"


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in NARROW:
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype(object) if name == "string" else _PLAIN[name]


def from_numbers(dtype: str, numbers: list[Any], where: str) -> Array:
    """A flat array. Raises TaskError for a number that the dtype would change, other than by rounding."""
    if dtype not in NARROW:
        return np.frombuffer(dtypes.pack(dtype, numbers, where), dtype)
    import ml_dtypes

    exact, kind = from_numbers("float64", numbers, where), numpy_dtype(dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        rounded = exact.astype(kind)
        result = rounded.astype(float)
    fits = (result == exact) | (np.isnan(result) & np.isnan(exact))
    if dtype == "bfloat16":
        fits |= np.isfinite(result)
    elif "float" in dtype:  # some of these clamp what is out of range
        limits = ml_dtypes.finfo(kind)  # type: ignore[no-untyped-call]
        fits |= (float(limits.min) <= exact) & (exact <= float(limits.max))
    if not fits.all():
        raise TaskError("invalid", f"{where}: {exact[fits.argmin()]:g} does not fit {dtype}")
    return rounded


def plain_name(dtype: np.dtype[Any]) -> str | None:
    """The name of a dtype that any task can take, in either byte order. None for every other."""
    return _NAMES.get(dtype) or (_NAMES.get(dtype.newbyteorder("<")) if dtype.kind in "iufc" else None)


def dtype_name(array: Array) -> str:
    """As a tensor would have it."""
    return _NAMES.get(array.dtype) or ("string" if array.dtype.kind in _TEXT_KINDS else array.dtype.name)


def to_tensor(name: str, value: Any) -> Tensor:
    """A list of arrays is a sequence. Plain numbers and lists have no dtype, so they go as JSON.

    Raises TaskError.
    """
    if type(value) is np.ndarray and (dtype := _NAMES.get(value.dtype)):
        return Tensor(name, dtype, value.shape, value.tobytes())
    try:
        if hasattr(value, "__array__"):
            return _from_array(name, values.unwrapped(value))
        if isinstance(value, list | tuple) and value and all(map(_is_array, value)):
            items = [_from_array("", values.unwrapped(item)) for item in value]
            return Tensor(name, "sequence", (len(items),), msgpack.encode(items))
        if _holds_bytes(value):
            return _from_array(name, np.array(value, object))
        text = to_json(value, map_keys=True)
        return Tensor(name, "json", (len(text),), text)
    except values.Unfit as unfit:
        raise unfit.error(quoted(name), "cannot be sent as a tensor") from None
    except (TypeError, ValueError, OverflowError, RuntimeError, EncodeError) as error:
        raise TaskError("invalid", f"{quoted(name)} cannot be sent as a tensor: {error}") from error


def from_tensor(tensor: Tensor, *, writable: bool = True) -> Any:
    """An array, a list of them, or a JSON value. A string that is not UTF-8 stays bytes. Raises TaskError."""
    if (array := _as_plain(tensor)) is not None:
        return array.copy() if writable else array
    where = f"tensor {quoted(tensor.name)}"
    try:
        if tensor.dtype == "json":
            return values.decode(tensor.data, listed=True)
        if tensor.dtype == "sequence":
            items = msgpack.decode(tensor.data, type=list[Tensor])
            return [_to_array(item, f"an item of {where}", writable) for item in items]
        return _to_array(tensor, where, writable)
    except (DecodeError, ValueError, OverflowError, RecursionError) as error:
        raise TaskError("invalid", f"{where} cannot be read as {tensor.dtype}: {error}") from error


def to_json(value: Any, *, map_keys: bool = False) -> bytes:
    """Arrays become lists, and numbers that JSON lacks are spelled as in a task's arguments. Raises Unfit.

    With `map_keys`, integer keys become strings, as those of a model's maps do.
    """

    def key(given: Any) -> Any:
        is_number = map_keys and isinstance(given, int | np.integer)
        return str(int(given)) if is_number else values.json_key(given)

    return values.plain_json(value) or json.encode(values.rebuild(value, _listed, key))


def _listed(value: Any) -> Any:
    if not hasattr(value, "__array__"):
        return dtypes.json_number(values.json_scalar(values.scalar(value)))
    array = values.unwrapped(value)
    if array.dtype.kind in "biu":
        return array.tolist()
    if array.dtype.kind in "mMc" or array.dtype.names or array.dtype.type is np.longdouble:
        raise values.Unfit(f"an array of dtype {array.dtype}")
    if array.dtype in _NAMES and array.itemsize < 8:
        array = array.astype(str).astype(float)  # the fewest digits that give the same number back
    if array.dtype.kind == "f" and np.isfinite(array).all():
        return array.tolist()
    return values.rebuild(array.tolist(), _listed, values.json_key)


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


def _holds_bytes(value: Any) -> bool:
    if isinstance(value, list | tuple):
        is_numbers = bool(value) and isinstance(value[0], int | float)
        return not is_numbers and any(map(_holds_bytes, value))
    return isinstance(value, bytes)


def _from_array(name: str, array: Array) -> Tensor:
    dtype = dtype_name(array)
    if dtype == "string":
        data = pack_strings(map(_encoded, array.reshape(-1).tolist()))
    elif dtype not in ITEM_BITS:
        raise TypeError(f"it is an array of dtype {array.dtype}")
    elif (bits := ITEM_BITS[dtype]) < 8:
        data = pack_bits(array.tobytes(), bits)
    else:
        data = np.asarray(array, _PLAIN.get(dtype), order="C").tobytes()
    return Tensor(name, dtype, array.shape, data)


def pack_bits(items: bytes, bits: int) -> bytes:
    """Items of under a byte, given one in each byte, as ONNX packs them: the first in the lowest bits."""
    spread = np.unpackbits(np.frombuffer(items, np.uint8)[:, None], axis=1, count=bits, bitorder="little")
    return np.packbits(spread, bitorder="little").tobytes()


def _encoded(item: Any) -> bytes:
    if not isinstance(item, str | bytes):
        raise TypeError(f"an array of objects may hold only str and bytes, not {type(item).__name__}")
    return item.encode() if isinstance(item, str) else item


def _decoded(item: bytes) -> str | bytes:
    try:
        return item.decode()
    except UnicodeDecodeError:
        return item


def _as_plain(tensor: Tensor) -> Array | None:
    """The usual case, quickly. None for every other, and for one that needs an error."""
    dtype, shape = _PLAIN.get(tensor.dtype), tensor.shape
    if dtype is None or not tensor.data or math.prod(shape) * dtype.itemsize != len(tensor.data):
        return None
    try:
        return np.ndarray(shape, dtype, tensor.data)
    except ValueError:
        return None


def _to_array(tensor: Tensor, where: str, writable: bool) -> Array:
    dtype, shape, data = tensor.dtype, tensor.shape, tensor.data
    if shape and min(shape) < 0:
        raise ValueError(f"its shape {quoted(list(shape))} has a negative size")
    if dtype == "string":
        strings = unpack_strings(data, where)
        if len(strings) != math.prod(shape):
            raise ValueError(f"it has {len(strings):,} strings, and the shape {quoted(list(shape))}")
        return np.array([_decoded(string) for string in strings], object).reshape(shape)
    if dtype not in ITEM_BITS:
        raise TaskError("invalid", f"{where} cannot have dtype {quoted(dtype)}{suggestion(dtype, DTYPES)}")
    if len(data) != (size_bytes := tensor_bytes(dtype, shape)):
        raise ValueError(f"it has {len(data):,} bytes, and shape {quoted(list(shape))} takes {size_bytes:,}")
    if (bits := ITEM_BITS[dtype]) < 8:
        spread = np.unpackbits(
            np.frombuffer(data, np.uint8), count=math.prod(shape) * bits, bitorder="little"
        )
        items = np.packbits(spread.reshape(-1, bits), axis=1, bitorder="little")
        return items.view(numpy_dtype(dtype)).reshape(shape)
    array = np.frombuffer(data, numpy_dtype(dtype)).reshape(shape)
    return array.copy() if writable else array
