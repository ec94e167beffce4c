"""Element types, and lists of numbers or strings to and from raw bytes. No numpy: the agent does this too.

Any task takes the dtypes of ITEM_BYTES. A model's tensors also have ONNX's narrow ones, packed as ONNX packs
them; `string`, where each element is behind its length as four bytes; `json`, for maps; and `sequence`, a
msgpack list of tensors.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any

from edgesched._errors import TaskError
from edgesched._spec.structs import is_struct, layout_of
from edgesched._text import quoted

_CODES = {
    "bool": "?",
    "int8": "b",
    "uint8": "B",
    "int16": "h",
    "uint16": "H",
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
    "float16": "e",
    "float32": "f",
    "float64": "d",
    "complex64": "f",  # listed as real, imaginary, real, ...
    "complex128": "d",
}
NUMERIC = tuple(_CODES)
ITEM_BYTES = {
    name: struct.calcsize("<" + code) * (2 if name.startswith("complex") else 1)
    for name, code in _CODES.items()
} | {"bytes": 1, "json": 1}
# The narrow ones are named as in ml_dtypes.
ITEM_BITS = {name: 8 * size for name, size in ITEM_BYTES.items() if name not in ("bytes", "json")} | {
    "bfloat16": 16,
    "float8_e4m3fn": 8,
    "float8_e4m3fnuz": 8,
    "float8_e5m2": 8,
    "float8_e5m2fnuz": 8,
    "float8_e8m0fnu": 8,
    "float4_e2m1fn": 4,
    "int4": 4,
    "uint4": 4,
    "int2": 2,
    "uint2": 2,
}
DTYPES = (*ITEM_BITS, "string", "json", "sequence")

# JSON has no literal for these, so they are strings, both ways.
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_BATCH = 1 << 16
_DEVICE_PAGE_BYTES = 4096


def item_bytes(dtype: str) -> int:
    """Of a key of ITEM_BYTES, or a struct. Raises TaskError for a malformed struct."""
    return ITEM_BYTES.get(dtype) or layout_of(dtype).size_bytes


def size_bytes(dtype: str, shape: Sequence[int]) -> int:
    return (ITEM_BYTES.get(dtype) or item_bytes(dtype)) * math.prod(shape)


def without_struct(dtype: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """Outside Python, an array of structs is shown as its bytes."""
    return ("bytes", (size_bytes(dtype, shape),)) if is_struct(dtype) else (dtype, shape)


def can_be_read_as(held: str, wanted: str) -> bool:
    """Whether data of one dtype may be given another. Raw bytes are the caller's own affair."""
    return (
        held == wanted
        or "bytes" in (held, wanted)
        or (is_struct(held) and layout_of(held).is_made_of(wanted))
    )


def describe(dtype: str) -> str:
    return layout_of(dtype).describe() if is_struct(dtype) else dtype


def buffer_bytes(content_bytes: int) -> int:
    """What a kernel's array takes of a device: whole pages, and at least one. The same on every node."""
    return -(-content_bytes // _DEVICE_PAGE_BYTES) * _DEVICE_PAGE_BYTES or _DEVICE_PAGE_BYTES


def pack(dtype: str, numbers: Sequence[Any], where: str) -> bytes:
    """Raw little-endian bytes. Refuses a number that the type would change, other than by rounding."""
    code = _CODES[dtype]
    parts = []
    for start in range(0, len(numbers), _BATCH):
        batch = numbers[start : start + _BATCH]
        if (packed := _pack_all(code, batch)) is None:
            index = next(i for i, number in enumerate(batch) if _pack_all(code, [number]) is None)
            culprit = f"element {start + index} is {quoted(batch[index])}"
            raise TaskError("invalid", f"{where}: {culprit}, which does not fit {dtype}")
        parts.append(packed)
    return b"".join(parts)


def _pack_all(code: str, numbers: Sequence[Any]) -> bytes | None:
    layout = f"<{len(numbers)}{code}"
    try:
        if code == "?":
            return struct.pack(layout, *numbers) if set(numbers) <= {0, 1} else None
        try:
            return struct.pack(layout, *numbers)
        except struct.error:
            if code in "efd":
                return struct.pack(layout, *map(_NOT_FINITE.get, numbers, numbers))
            if any(abs(number) >= 2**53 for number in numbers if isinstance(number, float)):
                return None  # its digits may have been rounded as they were read
            whole = list(map(int, numbers))
            return struct.pack(layout, *whole) if whole == list(numbers) else None
    except (struct.error, OverflowError, TypeError, ValueError):
        return None


def unpack(dtype: str, data: bytes, *, for_json: bool = True) -> list[Any]:
    """A flat list. `for_json` makes strings of NaN and the infinities."""
    code = _CODES[dtype]
    numbers = list(struct.unpack(f"<{len(data) // struct.calcsize('<' + code)}{code}", data))
    if for_json and code in "efd" and not math.isfinite(sum(numbers)):
        return [number if math.isfinite(number) else json_number(number) for number in numbers]
    return numbers


def json_number(value: Any) -> Any:
    """NaN and the infinities as the strings that JSON has them in. Any other value is left as it is."""
    if not isinstance(value, float) or math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def tensor_bytes(dtype: str, shape: Iterable[int]) -> int | None:
    """None for a dtype whose elements vary in size."""
    return -(-math.prod(shape) * ITEM_BITS[dtype] // 8) if dtype in ITEM_BITS else None


def pack_strings(strings: Iterable[bytes]) -> bytes:
    return b"".join(part for string in strings for part in (len(string).to_bytes(4, "little"), string))


def unpack_strings(data: bytes, where: str) -> list[bytes]:
    strings: list[bytes] = []
    at = 0
    while at < len(data):
        start = at + 4
        at = start + int.from_bytes(data[at:start], "little")
        if at > len(data):
            raise TaskError("invalid", f"{where}: string {len(strings)} is cut short")
        strings.append(data[start:at])
    return strings
