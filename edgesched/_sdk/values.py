"""What the SDK's callers pass and get back, and its conversion to and from raw bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from edgesched._errors import TaskError
from edgesched._sdk.struct_dtypes import is_void, struct_dtype, struct_name
from edgesched._spec import limits, values
from edgesched._spec.arrays import from_tensor, numpy_dtype, plain_name
from edgesched._spec.models import Tensor
from edgesched._spec.structs import is_struct
from edgesched._spec.task import Output


class Ref(str):
    """Names stored data. It is a string, so it may be saved, printed or sent over MQTT."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"Ref({str(self)!r})"


@dataclass(frozen=True, slots=True)
class Result:
    """A task that succeeded. A kept output is a `Ref`. A model task also has `named` and `version`."""

    id: str
    outputs: list[Any]
    node: str
    device: str
    attempts: int
    timings_ms: dict[str, float]
    state: str = "succeeded"
    named: dict[str, Any] = field(default_factory=dict)  # the outputs again, by name
    version: int | None = None  # of the model that answered
    exit_code: int | None = None  # of a command
    repeated: bool = field(default=False, compare=False)  # its id was sent before, so nothing was run now


@dataclass(frozen=True, slots=True)
class Logs:
    """What one member of a command has printed so far, over all its attempts."""

    stdout: bytes
    stderr: bytes
    missing: list[str]  # a sentence for each part that was dropped, or cannot be read


def out(shape: int | Sequence[int], dtype: DTypeLike, *, keep: bool = False) -> dict[str, Any]:
    """An array that the kernel writes. With `keep` it stays on its node, and the result holds its Ref."""
    return {"mode": "out", "dtype": dtype, "shape": shape, "keep": keep}


def inout(value: Any, *, keep: bool = False) -> dict[str, Any]:
    """An array, or a Ref, that the kernel reads and writes. The original is left as it was."""
    return {"mode": "inout", "ref" if isinstance(value, str) else "data": value, "keep": keep}


def local(shape: int | Sequence[int], dtype: DTypeLike = "bytes") -> dict[str, Any]:
    """Local memory for each work group: a size in bytes, or a shape and a dtype."""
    return {"mode": "local", "dtype": dtype, "shape": shape}


# Made once, as `|` costs more than the check that it is for.
ARRAY = np.ndarray | np.generic
TEXT = str | bytes


class Content(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: memoryview  # flat bytes

    def read(self, size: int, offset: int) -> bytes:
        return bytes(self.data[offset : offset + size])


def dtype_name(dtype: np.dtype[Any]) -> str:
    """A struct's is its layout. Raises TaskError."""
    if name := plain_name(dtype):
        return name
    if is_void(dtype):
        return struct_name(dtype)
    raise TaskError("invalid", f"an array of {dtype} cannot be sent; use numbers, booleans or structs")


def element_type(name: str) -> np.dtype[Any]:
    """Of any dtype but `bytes` and `json`."""
    return struct_dtype(name) if is_struct(name) else numpy_dtype(name)


def to_content(value: Any, where: str = "the value", levels: int = limits.VALUE_NESTING) -> Content:
    """Arrays and bytes are not copied where they can be sent as they are. Raises TaskError."""
    if isinstance(value, ARRAY) and not isinstance(value, TEXT):
        try:
            name = dtype_name((array := values.unwrapped(value)).dtype)
        except values.Unfit as unfit:
            raise unfit.error(where) from None
        except TaskError as error:
            raise TaskError(error.code, f"{where}: {error.message}") from None
        array = np.asarray(array, dtype=element_type(name), order="C")
        data = array.reshape(-1).view(np.uint8).data
        return Content(name, array.shape, data)
    if isinstance(value, bytes | bytearray) or (isinstance(value, memoryview) and _is_of_bytes(value)):
        data = memoryview(bytes(value))
        return Content("bytes", (len(data),), data)
    text = values.encode(value, where, levels)
    return Content("json", (len(text),), memoryview(text))


def _is_of_bytes(view: memoryview) -> bool:
    return view.format == "B" and view.ndim == 1


def from_content(dtype: str, shape: tuple[int, ...], data: bytes | bytearray) -> Any:
    if dtype == "json":
        return values.decode(data)
    if dtype == "bytes":
        return bytes(data)
    return np.ndarray(shape, element_type(dtype), data if isinstance(data, bytearray) else bytearray(data))


def from_output(output: Output, data: bytes | bytearray) -> Any:
    if output.tensor is None:
        return from_content(output.dtype, output.shape, data)
    dtype, shape = output.tensor
    if dtype == "string":
        return np.array(msgspec.json.decode(data), object).reshape(shape)
    return from_tensor(Tensor(output.name or "", dtype, shape, bytes(data)))


def plain(value: Any) -> Any:
    """For encoders: numpy's numbers and arrays, and Refs, as plain Python."""
    if isinstance(value, ARRAY) and value.dtype.kind not in "mM":
        return value.tolist()
    if isinstance(value, str):
        return str.__str__(value)
    raise TypeError(f"cannot send a {values.type_name(value)}")
