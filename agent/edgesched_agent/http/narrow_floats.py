"""Numbers to and from the dtypes that `struct` lacks: bfloat16, and those of a byte or less."""

import math
import struct
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from edgesched._errors import TaskError
from edgesched._spec import dtypes
from edgesched._spec.tensors import ITEM_BITS

# Bits of mantissa, the exponent's bias, and the codes that are not finite.
_FLOATS: dict[str, tuple[int, int, dict[int, float]]] = {
    "float8_e4m3fn": (3, 7, {0x7F: math.nan, 0xFF: math.nan}),
    "float8_e4m3fnuz": (3, 8, {0x80: math.nan}),
    "float8_e5m2": (
        2,
        15,
        {0x7C: math.inf, 0xFC: -math.inf} | dict.fromkeys((0x7E, 0x7D, 0x7F, 0xFD, 0xFE, 0xFF), math.nan),
    ),
    "float8_e5m2fnuz": (2, 16, {0x80: math.nan}),
    "float4_e2m1fn": (1, 1, {}),
}


def to_codes(dtype: str, numbers: Sequence[Any], where: str) -> bytes:
    """Rounds to the nearest, ties to even. A dtype of under a byte takes a whole one, until `squeeze`."""
    if dtype == "bfloat16":
        wide = struct.unpack(f"<{len(numbers)}I", dtypes.pack("float32", numbers, where))
        return struct.pack(f"<{len(wide)}H", *((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 for bits in wide))
    exact = struct.unpack(f"<{len(numbers)}d", dtypes.pack("float64", numbers, where))
    codes = list(map(_coder(dtype), exact))
    if None in codes:
        raise TaskError("invalid", f"{where}: {exact[codes.index(None)]:g} does not fit {dtype}")
    return bytes(code or 0 for code in codes)


def squeeze(dtype: str, codes: bytes) -> bytes:
    """As ONNX packs them: the first in the lowest bits."""
    if (bits := ITEM_BITS[dtype]) >= 8:
        return codes
    each = 8 // bits
    whole = sum(int.from_bytes(codes[place::each], "little") << place * bits for place in range(each))
    return whole.to_bytes(-(-len(codes) // each), "little")


def to_numbers(dtype: str, data: bytes) -> list[Any]:
    """As `_dtypes.unpack` gives them, with the padding of the last byte."""
    if dtype == "bfloat16":
        wide = bytearray(2 * len(data))
        wide[2::4], wide[3::4] = data[::2], data[1::2]
        return dtypes.unpack("float32", bytes(wide))
    bits, values = ITEM_BITS[dtype], _values(dtype)
    if "float" in dtype:
        values = dtypes.unpack("float64", struct.pack(f"<{len(values)}d", *values))
    return [values[(byte >> shift) % len(values)] for byte in data for shift in range(0, 8, bits)]


@cache
def _values(dtype: str) -> list[float]:
    """By code."""
    size = 1 << ITEM_BITS[dtype]
    if "int" in dtype:
        return [code - size if dtype[0] == "i" and code >= size // 2 else code for code in range(size)]
    if dtype == "float8_e8m0fnu":
        return [*(math.ldexp(1, code - 127) for code in range(255)), math.nan]
    mantissa_bits, bias, special = _FLOATS[dtype]
    one = 1 << mantissa_bits
    sizes = [
        math.ldexp(mantissa + (one if exponent else 0), max(exponent, 1) - bias - mantissa_bits)
        for exponent, mantissa in (divmod(code, one) for code in range(size // 2))
    ]
    return [special.get(code, value) for code, value in enumerate([*sizes, *(-value for value in sizes)])]


@cache
def _coder(dtype: str) -> Callable[[float], int | None]:
    values = _values(dtype)
    if "int" in dtype:
        return {value: code for code, value in enumerate(values)}.get
    spelled = {repr(value): code for code, value in reversed(list(enumerate(values)))}  # -0.0 and nan too
    ladder = sorted({value for value in values if math.isfinite(value)})

    def code(number: float) -> int | None:
        if not math.isfinite(number):
            return spelled.get(repr(number))
        if not ladder[0] <= number <= ladder[-1]:
            return None
        above = bisect_left(ladder, number)
        pair = ladder[max(above - 1, 0) : above + 1]
        nearest = min(pair, key=lambda value: (abs(value - number), spelled[repr(value)] & 1))
        return spelled.get(repr(math.copysign(nearest, number)), 0)

    return code
