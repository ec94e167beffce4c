"""The content of dtype `json`: a function's arguments and results, other than lone arrays and bytes.

A value is stored as JSON text if that gives it back. Otherwise it is *extended*: a byte that no text starts
with, and then msgpack, with tuples, long integers and arrays as extension types. What neither form gives back
is refused. numpy is imported only for a value that has arrays, and never to show one.
"""

import math
from collections.abc import Callable
from itertools import chain
from typing import Any

from msgspec import DecodeError, EncodeError, json, msgpack

from edgesched._errors import TaskError
from edgesched._spec import dtypes, limits
from edgesched._text import quoted

_EXTENDED = b"\xc1"  # also the version of the format
_TUPLE, _INTEGER, _ARRAY = 1, 2, 3
_ARRAY_FIELDS = msgpack.Decoder(tuple[str, tuple[int, ...], bytes])
_JSON_TYPES = frozenset({type(None), bool, int, float, str, list, dict})
_BASES: tuple[tuple[type, Callable[[Any], Any]], ...] = (
    (str, str.__str__),
    (int, int.__int__),
    (float, float.__float__),
    (bytes, bytes.__bytes__),
    (bytearray, bytes),
)
_MSGPACK_INTEGERS = range(-(2**63), 2**64)
_JSON_DIGITS = 4300  # Python's limit, and msgspec's
_TOO_LONG = 10 ** (_JSON_DIGITS - 1)
_NOT_FINITE = frozenset(map(dtypes.json_number, (math.nan, math.inf, -math.inf)))


class Unfit(Exception):
    """A part of a value that cannot be sent. Its text is a noun, such as "a value of type set"."""

    path = ""

    def error(self, where: str, cannot: str = "cannot be sent") -> TaskError:
        return TaskError("invalid", f"{where}{self.path[:300]} {cannot}: it is {self}")


def rebuild(
    value: Any,
    leaf: Callable[[Any], Any],
    key: Callable[[Any], Any],
    from_tuple: Callable[[list[Any]], Any] = list,
    levels: int = limits.VALUE_NESTING,
) -> Any:
    """A copy in plain dicts and lists, with `leaf` and `key` applied. They raise Unfit, which gets a path."""

    def copy(part: Any, left: int) -> Any:
        if not isinstance(part, dict | list | tuple):
            return leaf(part)
        if not left:
            raise Unfit(f"nested more than {levels} levels deep")
        items = []
        keys = list(map(key, part)) if isinstance(part, dict) else None
        try:
            for item in part.values() if isinstance(part, dict) else part:
                items.append(copy(item, left - 1))
        except Unfit as unfit:
            unfit.path = f"[{quoted(len(items) if keys is None else keys[len(items)])}]{unfit.path}"
            raise
        if keys is None:
            return from_tuple(items) if isinstance(part, tuple) else items
        if len(table := dict(zip(keys, items, strict=True))) < len(keys):
            raise Unfit("a dict with two keys that would become one")
        return table

    return copy(value, levels)


def scalar(value: Any) -> Any:
    """None, a bool, an int, a float, a str or bytes, that equals the value. Raises Unfit."""
    plain = value
    if hasattr(value, "__array__") and value.__class__.__module__ == "numpy":
        if value.dtype.kind in "biuf" and value.itemsize <= 8 and not value.ndim:
            return value.item()
        if not isinstance(value, str | bytes):
            raise Unfit(f"a value of type {type_name(value)}")
    if not (value is None or type(value) in (bool, int, float, str, bytes)):
        plain = next((convert(value) for base, convert in _BASES if isinstance(value, base)), None)
        if plain is None or (value != plain and plain == plain):
            raise Unfit(f"a value of type {type_name(value)}")
    if isinstance(plain, str) and not plain.isascii():
        try:
            plain.encode()
        except UnicodeEncodeError:
            raise Unfit("a str with a lone surrogate") from None
    return plain


def unwrapped(value: Any) -> Any:
    """The value as a numpy array. Raises Unfit for a subclass, whose mask or unit would be lost."""
    import numpy as np

    if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap, np.recarray):
        raise Unfit(f"a {type_name(value)}, of which only the elements would arrive")
    return np.asarray(value)


def type_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def plain_json(value: Any, levels: int = limits.VALUE_NESTING) -> bytes | None:
    """The usual case, quickly: the text of a value that is made of JSON's own types."""
    if type(value) not in _JSON_TYPES:
        return None
    try:
        text = json.encode(value)  # first, since it stops at a value that contains itself
    except (TypeError, ValueError, RecursionError, EncodeError):
        return None
    level, has_null = [value], b"null" in text
    for _ in range(levels + 1):
        types = set(map(type, level))
        if not types <= _JSON_TYPES:
            return None
        if has_null and float in types and not all(math.isfinite(v) for v in level if type(v) is float):
            return None
        if (
            int in types
            and len(text) >= _JSON_DIGITS
            and min(v for v in level if type(v) is int) <= -_TOO_LONG
        ):
            return None  # msgspec counts the sign when it reads
        if types.isdisjoint((list, dict)):
            return text
        tables = [v for v in level if type(v) is dict]
        if not set(map(type, chain.from_iterable(tables))) <= {str}:
            return None
        level = list(chain(*[v for v in level if type(v) is list], *map(dict.values, tables)))
    return None


def encode(value: Any, where: str, levels: int = limits.VALUE_NESTING) -> bytes:
    """Raises TaskError, which names the part that would not arrive equal."""
    if (text := plain_json(value, levels)) is not None:
        return text
    try:
        packable = rebuild(value, _packable, _packable_key, _packed_tuple, levels)
    except Unfit as unfit:
        raise unfit.error(where) from None
    return plain_json(packable, levels) or _EXTENDED + msgpack.encode(packable)


def _packable(value: Any) -> Any:
    if type(value) is float:
        return value
    if hasattr(value, "__array__"):
        import numpy as np

        if isinstance(value, np.ndarray):
            if (dtype := (array := unwrapped(value)).dtype).name not in dtypes.NUMERIC:
                raise Unfit(f"an array of dtype {dtype}")
            data = np.asarray(array, dtype.newbyteorder("<")).tobytes()
            return msgpack.Ext(_ARRAY, msgpack.encode((dtype.name, array.shape, data)))
    if isinstance(value := scalar(value), int) and value not in _MSGPACK_INTEGERS:
        return msgpack.Ext(_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
    return value


def _packable_key(key: Any) -> Any:
    try:
        plain = scalar(key)
    except Unfit as unfit:
        raise Unfit(f"a dict with a key that is {unfit}") from None
    if isinstance(plain, int) and plain not in _MSGPACK_INTEGERS:
        raise Unfit("a dict with a key that is an int of over 64 bits")
    return plain


def _packed_tuple(items: list[Any]) -> msgpack.Ext:
    return msgpack.Ext(_TUPLE, msgpack.encode(items))


def is_extended(data: bytes | bytearray) -> bool:
    return data.startswith(_EXTENDED)


def decode(data: bytes | bytearray, *, listed: bool = False) -> Any:
    """With `listed`, tuples and arrays are lists. Raises DecodeError, ValueError or RecursionError."""
    if not is_extended(data):
        return json.decode(data)

    rows_left = max(len(data), limits.JSON_CONTAINERS)  # an empty array may have any number

    def extension(code: int, content: memoryview) -> Any:
        nonlocal rows_left
        if code == _TUPLE:
            items = msgpack.decode(content, type=list, ext_hook=extension)
            return items if listed else tuple(items)
        if code == _INTEGER:
            return int.from_bytes(content, "little", signed=True)
        dtype, shape, raw = _ARRAY_FIELDS.decode(content)
        if code != _ARRAY or dtype not in dtypes.NUMERIC or dtypes.size_bytes(dtype, shape) != len(raw):
            raise DecodeError("it holds an unknown type")
        if listed:
            if (rows_left := rows_left - count_rows(shape)) < 0:
                raise ValueError("its arrays have too many rows to list")
            numbers = dtypes.unpack(dtype, raw, for_json=False)
            return nest(numbers, (*shape, 2) if dtype.startswith("complex") else shape)
        import numpy as np

        return np.ndarray(shape, np.dtype(dtype).newbyteorder("<"), bytearray(raw))

    return msgpack.decode(memoryview(data)[1:], ext_hook=extension)


def count_rows(shape: tuple[int, ...]) -> int:
    """How many lists `nest` makes."""
    return sum(math.prod(shape[:depth]) for depth in range(len(shape)))


def nest(level: list[Any], shape: tuple[int, ...]) -> Any:
    """A flat list as lists of this shape."""
    for depth in reversed(range(len(shape))):
        size = shape[depth]
        level = [level[row * size : (row + 1) * size] for row in range(math.prod(shape[:depth]))]
    return level[0]


def for_msgpack(data: bytes, where: str) -> Any:
    """What a msgpack client is shown. Raises TaskError."""

    def leaf(value: Any) -> Any:
        if type(value) is int and value not in _MSGPACK_INTEGERS:
            raise Unfit("an int of over 64 bits")
        return value

    value = _listed(data, where)
    try:
        msgpack.encode(value)
    except OverflowError:
        _shown(value, leaf, leaf, where, "msgpack")
    return value


def for_json(data: bytes, where: str) -> tuple[Any, bool]:
    """What a JSON client is shown, and whether NaN or an infinity is spelled in it. Raises TaskError."""
    value = _listed(data, where)
    if not is_extended(data) or plain_json(value, _LISTED_LEVELS):
        return value, False
    spelled: set[type] = set()

    def leaf(part: Any) -> Any:
        kind, part = type(part), dtypes.json_number(part)
        if part in _NOT_FINITE:
            spelled.add(kind)
            if len(spelled) > 1:
                raise Unfit(f"{part}, in a value that has such numbers and also strings that spell them")
        return json_scalar(part)

    return _shown(value, leaf, json_key, where, "JSON"), float in spelled


def json_scalar(value: Any) -> Any:
    if isinstance(value, bytes):
        raise Unfit("a value of type bytes")
    if isinstance(value, int) and abs(value) >= _TOO_LONG:
        raise Unfit(f"an int of {_JSON_DIGITS:,} digits or more")
    return value


def json_key(key: Any) -> Any:
    if not isinstance(key, str):
        raise Unfit(f"a dict with a key of type {type_name(key)}")
    return scalar(key)


_LISTED_LEVELS = limits.VALUE_NESTING + 65  # an array has up to 64 dimensions, and complex pairs one more


def _listed(data: bytes, where: str) -> Any:
    try:
        return decode(data, listed=True)
    except (DecodeError, ValueError, RecursionError) as error:
        raise TaskError("invalid", f"{where} cannot be read: {error}") from None


def _shown(value: Any, leaf: Callable[[Any], Any], key: Callable[[Any], Any], where: str, form: str) -> Any:
    try:
        return rebuild(value, leaf, key, levels=_LISTED_LEVELS)
    except Unfit as unfit:
        raise unfit.error(where, f"cannot be written in {form}") from None
