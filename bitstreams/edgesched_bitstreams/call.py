"""Holds a call to its kernel's manifest. Services that may not send code rely on this for memory safety."""

import math
from collections.abc import Sequence

from msgspec import Struct

from edgesched._dtypes import ITEM_BYTES
from edgesched._errors import TaskError
from edgesched._task import Arg
from edgesched_bitstreams.manifest import Array, Manifest

# Half of what an int holds, so that a kernel can add two sizes or indexes without overflow.
MAX_ELEMENTS = 2**30


class Call(Struct, frozen=True):
    """What completes a safe call, after its arrays."""

    sizes: tuple[Arg, ...]
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]


def check_call(
    manifest: Manifest, args: Sequence[Arg], local_size: tuple[int, ...] | None, max_group_items: int
) -> Call:
    """Raises TaskError. A `value` argument must have its `data`."""
    count = len(manifest.arrays)
    if not count <= len(args) <= count + len(manifest.sizes):
        problem = (
            f"takes {count} arrays and up to {len(manifest.sizes)} sizes, but was given {len(args)} arguments"
        )
        raise _invalid(manifest, problem)
    shapes = [_shape(manifest, array, arg) for array, arg in zip(manifest.arrays, args, strict=False)]
    given = {
        name: _size(manifest, name, arg) for name, arg in zip(manifest.sizes, args[count:], strict=False)
    }
    sizes = dict(given)
    for array, shape in zip(manifest.arrays, shapes, strict=True):
        if len(shape) == len(array.shape):
            sizes = dict(zip(array.shape, shape, strict=True)) | sizes
    for name in manifest.sizes:
        if name not in sizes:
            raise _invalid(manifest, f"needs {name}, which the arrays' shapes do not give")
        if not 0 <= sizes[name] <= MAX_ELEMENTS:
            raise _invalid(manifest, f"needs {name} to be from 0 to {MAX_ELEMENTS}, but it is {sizes[name]}")
    for array, shape in zip(manifest.arrays, shapes, strict=True):
        _check_shape(manifest, array, shape, sizes, stated=given.keys() >= set(array.shape))
    local_size = _local_size(manifest, local_size, max_group_items)
    wanted = [sizes[name] for name in manifest.source.global_size]
    return Call(
        tuple(Arg("value", "int32", (), sizes[name].to_bytes(4, "little")) for name in manifest.sizes),
        tuple(-(-whole // part) * part for whole, part in zip(wanted, local_size, strict=True)),
        local_size,
    )


def _invalid(manifest: Manifest, problem: str) -> TaskError:
    names = (*(array.name for array in manifest.arrays), *manifest.sizes)
    return TaskError("invalid", f"{manifest.name}({', '.join(names)}) {problem}")


def _given(arg: Arg) -> str:
    return f"but was given mode {arg.mode}, dtype {arg.dtype}, shape {list(arg.shape or ())}"


def _shape(manifest: Manifest, array: Array, arg: Arg) -> tuple[int, ...]:
    """In elements of the array's own dtype, and flat where the kernel sees it so."""
    if arg.mode != array.mode or arg.dtype not in (array.dtype, "bytes") or arg.shape is None:
        raise _invalid(
            manifest, f"takes {array.name} as mode {array.mode}, dtype {array.dtype}, {_given(arg)}"
        )
    if arg.dtype != array.dtype:
        return (math.prod(arg.shape) // ITEM_BYTES[array.dtype],)
    return (math.prod(arg.shape),) if len(array.shape) == 1 else arg.shape


def _size(manifest: Manifest, name: str, arg: Arg) -> int:
    dtype = arg.dtype or ""
    if arg.mode != "value" or "int" not in dtype or arg.data is None or len(arg.data) != ITEM_BYTES[dtype]:
        raise _invalid(manifest, f"takes {name} as mode value, one int32, {_given(arg)}")
    return int.from_bytes(arg.data, "little", signed=dtype.startswith("int"))


def _check_shape(
    manifest: Manifest, array: Array, shape: tuple[int, ...], sizes: dict[str, int], *, stated: bool
) -> None:
    wanted = tuple(sizes[name] for name in array.shape)
    elements = math.prod(wanted)
    described = f"{array.name} to have shape [{', '.join(array.shape)}] = {list(wanted)}"
    if elements > MAX_ELEMENTS:
        raise _invalid(manifest, f"needs {described}, which is more than {MAX_ELEMENTS} elements")
    # A flat array may stand for any shape. To use only a part of it, the caller must say so with the sizes.
    fits_flat = len(shape) == 1 and (shape[0] >= elements if stated else shape[0] == elements)
    if shape != wanted and not fits_flat:
        raise _invalid(manifest, f"needs {described}, but it has {list(shape)}")


def _local_size(manifest: Manifest, given: tuple[int, ...] | None, max_group_items: int) -> tuple[int, ...]:
    """One size for all inputs, since some drivers compile the kernel again for each."""
    parts = list(manifest.source.local_size)
    if given is not None:
        if len(given) != len(parts) or min(given) < 1:
            raise _invalid(manifest, f"takes a local_size of {len(parts)} positive sizes, not {list(given)}")
        return given
    while math.prod(parts) > max(1, max_group_items):
        parts[parts.index(max(parts))] //= 2
    return tuple(parts)
