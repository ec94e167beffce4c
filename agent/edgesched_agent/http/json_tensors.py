"""A tensor's `data`, to and from JSON text.

A thread spares the loop only if no single call holds the interpreter for long, so both ways go in slices.
That also keeps millions of numbers from being objects all at once. numpy is imported only for a tensor
of a narrow dtype, such as bfloat16.
"""

import math
from collections.abc import Iterator
from typing import Any

import msgspec

from edgesched._errors import TaskError
from edgesched._spec import dtypes
from edgesched._spec.dtypes import ITEM_BITS, pack_strings, unpack_strings
from edgesched._spec.json_text import by_strings, slice_end
from edgesched._spec.limits import KIB
from edgesched._spec.models import Tensor
from edgesched._text import quoted

_SLICE_ITEMS = 16 * KIB
_NOT_LAYOUT = bytes(set(range(256)) - set(b"[],"))
_SPACE = b" \t\r\n"
_decode_numbers = msgspec.json.Decoder(list[int | float | bool | str]).decode
_decode_string = msgspec.json.Decoder(str).decode


def read_data(text: bytes, dtype: str, shape: tuple[int, ...], where: str) -> bytes:
    """`text` is well-formed JSON: a flat list, or lists nested as the shape says."""
    count = math.prod(shape)
    if dtype == "string":
        return _read_strings(text, shape, where)
    _check_layout(text, shape, where)
    parts, start, done = [], 0, 0
    while count and start < len(text):
        end = slice_end(text, start)
        try:
            numbers = _decode_numbers(b"[%b]" % text[start:end].translate(None, b"[]"))
        except msgspec.DecodeError:
            raise TaskError("invalid", f"{where}: data must hold only numbers that fit {dtype}") from None
        parts.append(_pack(dtype, numbers, f"{where}, counting from element {done}" if done else where))
        start, done = end + 1, done + len(numbers)
    if done != count:
        raise _miscounted(done, shape, where)
    if ITEM_BITS[dtype] < 8:
        from edgesched._spec.arrays import pack_bits

        return pack_bits(b"".join(parts), ITEM_BITS[dtype])
    return b"".join(parts)


def _pack(dtype: str, numbers: list[Any], where: str) -> bytes:
    if dtype in dtypes.ITEM_BYTES:
        return dtypes.pack(dtype, numbers, where)
    from edgesched._spec.arrays import from_numbers

    return from_numbers(dtype, numbers, where).tobytes()


def _unpack(dtype: str, data: bytes, count: int) -> list[Any]:
    if dtype in dtypes.ITEM_BYTES:
        return dtypes.unpack(dtype, data)
    from edgesched._spec.arrays import from_tensor

    wide = "float32" if "float" in dtype else "int8"
    return dtypes.unpack(wide, from_tensor(Tensor("", dtype, (count,), data)).astype(wide).tobytes())


def write_data(tensor: Tensor) -> Iterator[bytes]:
    """The pieces of a flat list."""
    yield b"["
    for index, items in enumerate(_string_slices(tensor) if tensor.dtype == "string" else _slices(tensor)):
        yield b"," + items if index else items
    yield b"]"


def _slices(tensor: Tensor) -> Iterator[bytes]:
    count, bits = math.prod(tensor.shape), ITEM_BITS[tensor.dtype]
    for start in range(0, count, _SLICE_ITEMS):
        data = tensor.data[start * bits // 8 : (start + _SLICE_ITEMS) * bits // 8]
        numbers = _unpack(tensor.dtype, data, min(_SLICE_ITEMS, count - start))
        yield msgspec.json.encode(numbers).translate(None, b'["]')  # NaN goes bare


def _string_slices(tensor: Tensor) -> Iterator[bytes]:
    where = f"output {quoted(tensor.name)}"
    strings = unpack_strings(tensor.data, where)
    for start in range(0, len(strings), _SLICE_ITEMS):
        try:
            yield msgspec.json.encode([one.decode() for one in strings[start : start + _SLICE_ITEMS]])[1:-1]
        except UnicodeDecodeError:
            raise TaskError("invalid", f"{where} is not UTF-8 text; ask for it with binary_data") from None


def _read_strings(text: bytes, shape: tuple[int, ...], where: str) -> bytes:
    layout, count = bytearray(), math.prod(shape)
    strings: list[bytes] = []
    for outside, string in by_strings(text):
        if outside.translate(None, b"[]," + _SPACE):
            raise TaskError("invalid", f"{where}: data of BYTES must hold only strings")
        layout += outside
        if string:
            if len(strings) == count:
                raise _miscounted("more", shape, where)
            layout += b"0"
            strings.append(_decode_string(string).encode())
    if len(strings) != count:
        raise _miscounted(len(strings), shape, where)
    _check_layout(bytes(layout), shape, where)
    return pack_strings(strings)


def _check_layout(text: bytes, shape: tuple[int, ...], where: str) -> None:
    """Judges by the brackets and commas alone."""
    count = math.prod(shape)
    if text.find(b"[", 1) < 0:
        found = text.count(b",") + 1 if text.strip(b"[]" + _SPACE) else 0
        if found != count:
            raise _miscounted(found, shape, where)
        return
    layout = text.translate(None, _NOT_LAYOUT if count else _SPACE)
    expected = b""
    for extent in reversed(shape[: shape.index(0) + 1] if not count else shape):
        if extent * (len(expected) + 1) > len(layout):
            expected = b""
            break
        expected = b"[%b]" % ((expected + b",") * extent)[:-1]
    if layout != expected:
        raise TaskError("invalid", f"{where}: data must be flat, or nested as its shape {list(shape)} says")


def _miscounted(found: int | str, shape: tuple[int, ...], where: str) -> TaskError:
    return TaskError(
        "invalid", f"{where}: the shape {list(shape)} takes {math.prod(shape)} elements, and data has {found}"
    )
