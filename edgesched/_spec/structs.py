"""The dtype of an array of structs: its layout as JSON text, which goes wherever the array goes.

So a kernel's worker can check stored data and earlier outputs too. No numpy: the agent reads these.
"""

import functools
import math
import re
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from edgesched._errors import TaskError
from edgesched._spec import limits
from edgesched._text import quoted

_Bytes = Annotated[int, Meta(ge=0, lt=2**31)]
# numpy's own names: for numbers, and for bytes, text and times of fixed width.
_NUMBER = re.compile(
    r"u?int(8|16|32|64)|float(16|32|64)|complex(64|128)|(?:datetime|timedelta)(64)(?:\[\w{1,12}\])?"
)
_STRING = re.compile(r"([SU])(\d{1,9})", re.ASCII)
_FIELDS_SHOWN = 12


class Field(Struct, frozen=True, array_like=True):
    name: str
    offset: _Bytes
    type: "str | Layout"
    shape: Annotated[tuple[_Bytes, ...], Meta(max_length=limits.NESTING)] = ()
    title: str | None = None  # a second name, as pyopencl's vectors have

    @property
    def size_bytes(self) -> int:
        return _type_bytes(self.type) * math.prod(self.shape)


class Layout(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    size_bytes: _Bytes
    fields: tuple[Field, ...] = ()  # none: opaque bytes
    aligned: bool = False  # numpy's flag, without which it would pack a copy

    def text(self) -> str:
        return msgspec.json.encode(self).decode()

    def is_made_of(self, dtype: str) -> bool:
        """Whether an array of these is also an array of that dtype, with nothing between its elements."""
        end = 0
        for field in sorted(self.fields, key=lambda field: field.offset):
            inner = field.type
            if field.offset != end or not (
                inner == dtype if isinstance(inner, str) else inner.is_made_of(dtype)
            ):
                return False
            end += field.size_bytes
        return end == self.size_bytes or not self.fields

    def describe(self) -> str:
        parts = [
            f"{quoted(field.name)} {field.type if isinstance(field.type, str) else 'struct'}"
            f"{list(field.shape) if field.shape else ''} at {field.offset}"
            for field in self.fields[:_FIELDS_SHOWN]
        ] + ["..."] * (len(self.fields) > _FIELDS_SHOWN)
        return f"struct of {self.size_bytes} bytes ({', '.join(parts) or 'opaque'})"


def is_struct(dtype: str) -> bool:
    return dtype.startswith("{")


@functools.lru_cache(maxsize=64)
def layout_of(dtype: str) -> Layout:
    """Raises TaskError."""
    if len(dtype) > limits.STRUCT_CHARACTERS:
        raise TaskError("too_large", "a struct has too many fields to describe; send its bytes")
    try:
        layout = msgspec.json.decode(dtype, type=Layout)
        _check(layout, 1)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise TaskError("invalid", f"a struct cannot be sent: {error}") from None
    return layout


def _check(layout: Layout, depth: int) -> None:
    if depth > limits.NESTING:
        raise ValueError(f"it is nested more than {limits.NESTING} levels deep")
    if not layout.size_bytes:
        raise ValueError("it is empty")
    names = [name for field in layout.fields for name in (field.name, field.title) if name is not None]
    if len(set(names)) < len(names):
        raise ValueError("two of its fields have one name")
    for field in layout.fields:
        if isinstance(field.type, Layout):
            _check(field.type, depth + 1)
        if field.offset + field.size_bytes > layout.size_bytes:
            raise ValueError(f"its field {quoted(field.name)} ends after it does")


def _type_bytes(kind: str | Layout) -> int:
    if isinstance(kind, Layout):
        return kind.size_bytes
    if kind == "bool":
        return 1
    if number := _NUMBER.fullmatch(kind):
        return int(next(filter(None, number.groups()))) // 8
    if string := _STRING.fullmatch(kind):
        return int(string[2]) * (4 if string[1] == "U" else 1)
    raise ValueError(f"it has a field of dtype {quoted(kind)}")
