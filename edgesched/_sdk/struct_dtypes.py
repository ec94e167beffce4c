"""numpy's structured dtypes to and from the layouts that travel."""

import functools
from typing import Any

import numpy as np

from edgesched._errors import TaskError
from edgesched._spec.structs import Field, Layout, layout_of


def is_void(dtype: np.dtype[Any]) -> bool:
    """Not the kind "V" alone, which bfloat16 and its like have too."""
    return issubclass(dtype.type, np.void)


@functools.lru_cache(maxsize=64)
def struct_name(dtype: np.dtype[Any]) -> str:
    """Raises TaskError."""
    text = _layout(dtype).text()
    layout_of(text)
    return text


@functools.lru_cache(maxsize=64)
def struct_dtype(name: str) -> np.dtype[Any]:
    """In little endian. Raises TaskError."""
    try:
        return _dtype(layout_of(name))
    except (TypeError, ValueError) as error:
        raise TaskError("invalid", f"numpy cannot make this struct: {error}") from None


def _layout(dtype: np.dtype[Any]) -> Layout:
    fields = []
    for name in dtype.names or ():
        assert dtype.fields is not None
        member, offset, *titles = dtype.fields[name]
        base = member.base
        plain = base.str[1:] if base.kind in "SU" else base.name
        title = next((title for title in titles if isinstance(title, str)), None)
        fields.append(Field(name, offset, _layout(base) if is_void(base) else plain, member.shape, title))
    return Layout(dtype.itemsize, tuple(fields), dtype.isalignedstruct)


def _dtype(kind: str | Layout) -> np.dtype[Any]:
    if isinstance(kind, str):
        return np.dtype(kind).newbyteorder("<")
    if not kind.fields:
        return np.dtype((np.void, kind.size_bytes))
    spec: Any = {
        "names": [field.name for field in kind.fields],
        "formats": [(_dtype(field.type), field.shape) for field in kind.fields],
        "offsets": [field.offset for field in kind.fields],
        "titles": [field.title for field in kind.fields],
        "itemsize": kind.size_bytes,
    }
    dtype: np.dtype[Any] = np.dtype(spec, align=kind.aligned)
    return dtype
