"""Element types, and lists of numbers to and from raw bytes. No numpy: the agent does this too."""

import math
import struct
from collections.abc import Sequence
from typing import Any

from edgesched._errors import TaskError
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
ITEM_BYTES = {
    name: struct.calcsize("<" + code) * (2 if name.startswith("complex") else 1)
    for name, code in _CODES.items()
} | {"bytes": 1, "json": 1}

# JSON has no literal for these, so they are strings, both ways.
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_BATCH = 1 << 16


def size_bytes(dtype: str, shape: Sequence[int]) -> int:
    return ITEM_BYTES[dtype] * math.prod(shape)


def pack(dtype: str, numbers: Sequence[Any], where: str) -> bytes:
    """Raw little-endian bytes. Refuses a number that the type would change, other than by rounding."""
    code = _CODES[dtype]
    parts = []
    for start in range(0, len(numbers), _BATCH):
        batch = numbers[start : start + _BATCH]
        if code != "?":
            try:
                parts.append(struct.pack(f"<{len(batch)}{code}", *batch))
                continue
            except (struct.error, OverflowError):
                pass  # one by one, to convert the odd ones or name the culprit
        parts += [_pack_one(dtype, number, where, start + i) for i, number in enumerate(batch)]
    return b"".join(parts)


def _pack_one(dtype: str, number: Any, where: str, index: int) -> bytes:
    code = _CODES[dtype]
    value = number
    if code in "efd" and isinstance(number, str):
        value = _NOT_FINITE.get(number)
    elif code not in "efd" and isinstance(number, float) and number.is_integer():
        value = int(number)
    try:
        if code != "?" or value in (0, 1):
            return struct.pack("<" + code, value)
    except (struct.error, OverflowError):
        pass
    raise TaskError("invalid", f"{where}: element {index} is {quoted(number)}, which does not fit {dtype}")


def unpack(dtype: str, data: bytes) -> list[Any]:
    """A flat list that JSON can hold."""
    code = _CODES[dtype]
    numbers = list(struct.unpack(f"<{len(data) // struct.calcsize('<' + code)}{code}", data))
    if code in "efd" and not math.isfinite(sum(numbers)):
        return [number if math.isfinite(number) else _spell(number) for number in numbers]
    return numbers


def _spell(number: float) -> str:
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"
