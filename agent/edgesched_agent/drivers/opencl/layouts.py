"""Whether an array's bytes lie as a kernel's parameter reads them.

A layout has a character for each byte of an element, as `Compiler.types` gives it. In an array's, "?" is
a byte that may stand for anything.
"""

import math
import operator
import re
from collections.abc import Iterator
from itertools import accumulate, islice

from edgesched._spec.dtypes import ITEM_BYTES, size_bytes
from edgesched._spec.structs import Field, Layout, is_struct, layout_of
from edgesched._spec.task import Arg
from edgesched._text import quoted
from edgesched_agent.drivers.opencl.compiler import INTEGER, REAL, UNION, Compiler
from edgesched_agent.drivers.opencl.signature import LAYOUTS, NUMBERS, Parameter

_ALIKE = {"bool": "int8", "complex64": "float32", "complex128": "float64"}
_MAX_NAMED = 256
_NUMBERS_SHOWN = 12
_ALIGN = " as align=True or pyopencl.tools.match_dtype_to_c_struct gives"


def mismatch(parameter: Parameter, arg: Arg, compiler: Compiler | None, work_items: int) -> str | None:
    """What the parameter takes, if the array is not that. Raw bytes suit any."""
    assert arg.dtype is not None and arg.shape is not None
    if arg.dtype == "bytes":
        return None
    if is_struct(arg.dtype):
        return _struct_mismatch(parameter, layout_of(arg.dtype), arg.mode == "value", compiler)
    if parameter.is_struct and (parameter.layout is None or _is_raw(parameter, arg.dtype, arg.shape)):
        is_whole = not size_bytes(arg.dtype, arg.shape) % (parameter.size_bytes or 1)
        return None if is_whole or arg.mode == "value" else f"whole structs of {parameter.size_bytes} bytes"
    if parameter.dtype is None:
        return parameter.layout and f"a structured array or bytes, of {_describe(parameter)}"
    if _bits(arg.dtype) != _bits(parameter.dtype):
        return f"dtype {parameter.dtype}"
    if arg.mode == "value" or parameter.size_bytes is None:
        return None
    shape = (*arg.shape[:-1], math.prod(arg.shape[-1:]) * (2 if "complex" in arg.dtype else 1))
    stride = parameter.size_bytes // ITEM_BYTES[parameter.dtype]
    if _rows_fit(shape, parameter, stride, work_items):
        return None
    if stride == parameter.lanes:
        return f"elements of {stride} {parameter.dtype}: shape [N, {stride}], or a multiple of {stride}"
    return f"{parameter.lanes} {parameter.dtype} padded to {stride} for each element: shape [N, {stride}]"


def _bits(dtype: str) -> str:
    """Signedness may differ."""
    return _ALIKE.get(dtype, dtype).removeprefix("u")


def _is_raw(parameter: Parameter, dtype: str, shape: tuple[int, ...]) -> bool:
    """Whether unsigned numbers can only be meant as the bytes of structs."""
    if dtype == "uint8" and parameter.dtype != "int8":
        return len(shape) <= 1 or shape[-1] == parameter.size_bytes
    return dtype.startswith("uint") and parameter.dtype is None and len(shape) <= 1


def _rows_fit(shape: tuple[int, ...], parameter: Parameter, stride: int, work_items: int) -> bool:
    """The array must hold whole elements, and must not look like elements of another width."""
    lanes, count = parameter.lanes, math.prod(shape)
    inner = shape if lanes == stride else shape[1:] or shape
    if not count or stride in accumulate(reversed(inner), operator.mul):
        return True
    row = next((extent for extent in reversed(shape) if extent > 1), 1)
    if lanes == stride:  # a matrix may be read as vectors that run on from row to row
        return not row % stride or (not count % stride and row > 2 * stride and not parameter.is_struct)
    if row % stride or count == work_items * lanes:
        return False
    # Where the length would suit elements without their padding too, the number of work items tells.
    return bool(row % lanes) or count == work_items * stride


def _struct_mismatch(
    parameter: Parameter, given: Layout, by_value: bool, compiler: Compiler | None
) -> str | None:
    size = parameter.size_bytes
    if size is None or not given.fields:
        return None
    if parameter.dtype and not parameter.is_struct and (parameter.lanes == 1 or by_value):
        kinds = {_bits(dtype) for dtype in ITEM_BYTES if given.is_made_of(dtype)}
        reads_records = size == 1 and not kinds  # C's way to take a record of mixed types apart
        return None if reads_records or _bits(parameter.dtype) in kinds else f"dtype {parameter.dtype}"
    if given.size_bytes != size:
        return _describe(parameter) + _ALIGN * (parameter.is_struct and not given.aligned)
    layout = _layout(given)
    named = dict(islice(_paths(given), _MAX_NAMED)) if parameter.is_struct else {}
    members = compiler.members(parameter.type_name, tuple(named)) if compiler and named else {}
    for path, info in members.items():
        start, end = info.offset, info.offset + info.size_bytes
        if path not in named:  # the struct spells out padding that the array leaves as a gap
            layout = layout[:start] + layout[start:end].replace(".", "?") + layout[end:]
            continue
        offset, field = named[path]
        if start != offset:
            return f"its member {quoted(path)} at byte {start}, not {offset}"
        is_number = _kind(field) is not None and info.kind in (INTEGER, REAL)
        if is_number and (_kind(field), field.size_bytes) != (info.kind, info.size_bytes):
            return f"another type for {quoted(path)}, in {_describe(parameter)}"
        if is_number or info.kind == UNION:  # a union's layout shows only its first member
            layout = layout[:start] + "?" * info.size_bytes + layout[end:]
    if all(
        wanted in (".", found) or found == "?"
        for wanted, found in zip(parameter.layout or "", layout, strict=False)
    ):
        return None
    return _describe(parameter)


def _kind(field: Field) -> int | None:
    """As the compiler would class it, if it is one number."""
    if not isinstance(field.type, str) or field.shape:
        return None
    return REAL if "float" in field.type else INTEGER if "int" in field.type else None


def _paths(given: Layout, prefix: str = "", start: int = 0) -> Iterator[tuple[str, tuple[int, Field]]]:
    """Each field as C would name it, with its offset in the whole."""
    for field in given.fields:
        if field.name.isidentifier():
            path, offset = prefix + field.name, start + field.offset
            yield path, (offset, field)
            if isinstance(field.type, Layout):
                yield from _paths(field.type, f"{path}{'[0]' * len(field.shape)}.", offset)


def _layout(kind: str | Layout) -> str:
    if isinstance(kind, str):
        return LAYOUTS.get(_bits(kind), "?" if kind.startswith("S") else "!")
    layout = ["." if kind.fields else "?"] * kind.size_bytes
    for field in kind.fields:
        one = _layout(field.type) if field.size_bytes else ""
        for at in range(field.offset, field.offset + field.size_bytes):
            layout[at] = one[(at - field.offset) % len(one)] if layout[at] == "." else "?"  # a union
    return "".join(layout)


def _describe(parameter: Parameter) -> str:
    found = list(islice(re.finditer(r"\w-*", parameter.layout or ""), _NUMBERS_SHOWN + 1))
    parts = [f"{NUMBERS[number[0]]} at {number.start()}" for number in found[:_NUMBERS_SHOWN]]
    listed = ", ".join(parts + ["..."] * (len(found) > _NUMBERS_SHOWN))
    return f"{parameter.size_bytes} bytes for each element" + (listed and f" ({listed})")
