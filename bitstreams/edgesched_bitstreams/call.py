"""Holds a call to its kernel's manifest. Services that may not send code rely on this for memory safety."""

import math
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from edgesched._errors import TaskError
from edgesched._protocol.kernels import Axis, Bound, Size
from edgesched._spec.dtypes import ITEM_BYTES, can_be_read_as, describe, pack, size_bytes, unpack
from edgesched._spec.structs import is_struct
from edgesched._spec.task import Arg
from edgesched_bitstreams.manifest import MAX_ELEMENTS, Array, Extent, Limit, Manifest, Value, Variant


class Call(Struct, frozen=True):
    """How to launch a safe call. It holds for any arrays of the same modes, dtypes and shapes."""

    slots: tuple[int | Arg, ...]  # for each of the kernel's parameters: an array's index, or a scalar
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None

    def arguments(self, args: Sequence[Arg]) -> tuple[Arg, ...]:
        """What the kernel takes, in its own order. The outputs keep theirs."""
        return tuple([args[slot] if isinstance(slot, int) else slot for slot in self.slots])


def check_call(
    manifest: Manifest,
    variant_index: int,
    args: Sequence[Arg],
    local_size: tuple[int, ...] | None,
    max_group_items: int,
) -> Call:
    """Raises TaskError. A `value` argument must have its `data`."""
    variant = manifest.variants[variant_index]
    count, names = len(manifest.arrays), manifest.names
    try:
        if not count <= len(args) <= len(names):
            values = f", {len(manifest.values)} values" if manifest.values else ""
            takes = f"takes {count} arrays{values} and up to {len(manifest.sizes)} sizes"
            raise ValueError(f"{takes}, but was given {len(args)} arguments")
        given = dict(zip(names, args, strict=False))
        sizes = _sizes(manifest, variant, given)
        slots: dict[str, int | Arg] = {one.name: _value(one, given.get(one.name)) for one in manifest.values}
        grid = _grid(manifest, variant, sizes, local_size, max_group_items)
    except ValueError as error:
        raise TaskError("invalid", f"{manifest.name}({', '.join(names)}) {error}") from None
    slots |= {array.name: index for index, array in enumerate(manifest.arrays)}
    for name, size in sizes.items():
        dtype = size_dtype(variant, name)
        slots[name] = Arg("value", dtype, (), pack(dtype, [size], name))
    return Call(tuple(slots[name] for name in manifest.order(variant)), *grid)


def size_dtype(variant: Variant, name: str) -> str:
    return variant.dtypes.get(name, "int32")


def resolved(extents: Sequence[Extent], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[extent] if isinstance(extent, str) else extent for extent in extents)


def bounds_of(manifest: Manifest, variant: Variant) -> tuple[Bound, ...]:
    """What placement must know, to keep a call from a variant that `check_call` would refuse it for."""
    fixed_group = () if variant.any_local_size else variant.local_size
    divided = (
        _bound(extent, Limit(multiple_of=part))
        for extent, part in zip(variant.global_size, fixed_group, strict=False)
        if isinstance(extent, str) and extent not in manifest.order(variant)
    )
    return (*_stated_bounds(variant), *divided)


def size_of(manifest: Manifest, name: str) -> Size:
    axes = (
        Axis(argument, array.dtype, len(array.shape), array.shape.index(name))
        for argument, array in enumerate(manifest.arrays)
        if name in array.shape
    )
    return Size(manifest.names.index(name), tuple(axes))


def _stated_bounds(variant: Variant) -> Iterator[Bound]:
    yield from (_bound(name, limit) for name, limit in variant.limits.items())
    for name, dtype in variant.dtypes.items():
        largest = 2 ** (8 * ITEM_BYTES[dtype] - dtype.startswith("int")) - 1
        if largest < MAX_ELEMENTS:
            yield _bound(name, Limit(max=largest))


def _given(arg: Arg) -> str:
    return f"but was given mode {arg.mode}, dtype {describe(arg.dtype or '')}, shape {list(arg.shape or ())}"


def _sizes(manifest: Manifest, variant: Variant, given: dict[str, Arg]) -> dict[str, int]:
    """Every size, once all the arrays are known to be large enough for them."""
    shapes = [_shape(array, given[array.name]) for array in manifest.arrays]
    stated = {name: int(_number(name, "int32", given[name])) for name in manifest.sizes if name in given}
    sizes = dict(stated)
    for array, shape in zip(manifest.arrays, shapes, strict=True):
        if len(shape) == len(array.shape):
            sizes = {n: s for n, s in zip(array.shape, shape, strict=True) if isinstance(n, str)} | sizes
    for name in manifest.sizes:
        if name not in sizes:
            raise ValueError(f"needs {name}, which the arrays' shapes do not give")
        _check_bound(_bound(name, manifest.limits.get(name, Limit())), sizes[name], "")
    for array, shape in zip(manifest.arrays, shapes, strict=True):
        named = {extent for extent in array.shape if isinstance(extent, str)}
        _check_shape(array, shape, sizes, stated=bool(named) and stated.keys() >= named)
    for bound in _stated_bounds(variant):
        _check_bound(bound, sizes[bound.name], f" for {variant.file}")
    return sizes


def _bound(name: str, limit: Limit) -> Bound:
    return Bound(name, limit.min, limit.max, limit.multiple_of)


def _check_bound(bound: Bound, size: int, where: str) -> None:
    if problem := bound.broken_by(size, where):
        raise ValueError(problem)


def _shape(array: Array, arg: Arg) -> tuple[int, ...]:
    """In elements of the array's own dtype, and flat where the kernel sees it so."""
    dtype = arg.dtype or ""
    # A manifest has no structs, so a kernel that takes them states bytes.
    suits = can_be_read_as(dtype, array.dtype) or (is_struct(dtype) and array.dtype == "uint8")
    if arg.mode != array.mode or not suits or arg.shape is None:
        raise ValueError(f"takes {array.name} as mode {array.mode}, dtype {array.dtype}, {_given(arg)}")
    if arg.dtype != array.dtype:
        return (size_bytes(dtype, arg.shape) // ITEM_BYTES[array.dtype],)
    return (math.prod(arg.shape),) if len(array.shape) == 1 else arg.shape


def _number(name: str, wanted: str, arg: Arg) -> float:
    """An integer of any width will do, and for a float, a float of any width too."""
    dtype = arg.dtype or ""
    suits = "int" in dtype or ("float" in dtype and "float" in wanted)
    if arg.mode != "value" or not suits or arg.data is None or len(arg.data) != ITEM_BYTES.get(dtype):
        raise ValueError(f"takes {name} as mode value, one {wanted}, {_given(arg)}")
    (number,) = unpack(dtype, arg.data)
    return number if isinstance(number, int) else float(number)


def _value(value: Value, arg: Arg | None) -> Arg:
    number = value.default if arg is None else _number(value.name, value.dtype, arg)
    if number is None:
        raise ValueError(f"needs {value.name}, which has no default")
    if (data := value.packed(number)) is None:
        raise ValueError(f"needs {value.name} to fit {value.dtype}, but it is {number}")

    def rounded(exact: float) -> float:
        """As the kernel sees it: a float32 0.1 is within max = 0.1."""
        return unpack(value.dtype, value.packed(exact) or b"")[0] if math.isfinite(exact) else exact

    # Each test is written so that NaN fails it.
    if value.min is not None and not rounded(number) >= rounded(value.min):
        raise ValueError(f"needs {value.name} to be at least {value.min}, but it is {number}")
    if value.max is not None and not rounded(number) <= rounded(value.max):
        raise ValueError(f"needs {value.name} to be at most {value.max}, but it is {number}")
    return Arg("value", value.dtype, (), data)


def _check_shape(array: Array, shape: tuple[int, ...], sizes: dict[str, int], *, stated: bool) -> None:
    wanted = resolved(array.shape, sizes)
    elements = math.prod(wanted)
    described = f"{array.name} to have shape [{', '.join(map(str, array.shape))}] = {list(wanted)}"
    if elements > MAX_ELEMENTS:
        raise ValueError(f"needs {described}, which is more than {MAX_ELEMENTS} elements")
    # A flat array may stand for any shape. To use only a part of it, the caller must say so with the sizes.
    fits_flat = len(shape) == 1 and (shape[0] >= elements if stated else shape[0] == elements)
    if shape != wanted and not fits_flat:
        raise ValueError(f"needs {described}, but it has {list(shape)}")


def _grid(
    manifest: Manifest,
    variant: Variant,
    sizes: dict[str, int],
    given: tuple[int, ...] | None,
    max_group_items: int,
) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    if variant.single_work_item:
        return (1,), (1,)
    wanted = resolved(variant.global_size, sizes)
    if not variant.local_size:
        return wanted, None
    group = _local_size(variant, given, max_group_items)
    for extent, whole, part in zip(variant.global_size, wanted, group, strict=True):
        # Only a kernel that is passed the size can tell the surplus work items from the rest.
        if whole % part and extent not in manifest.order(variant):
            problem = f"needs its local_size {list(group)} to divide its global_size {list(wanted)}"
            raise ValueError(problem)
    return tuple(-(-whole // part) * part for whole, part in zip(wanted, group, strict=True)), group


def _local_size(variant: Variant, given: tuple[int, ...] | None, max_group_items: int) -> tuple[int, ...]:
    """One size for all inputs, since some drivers compile the kernel again for each."""
    if not variant.any_local_size:  # its local arrays may be made for this one
        return variant.local_size
    parts = list(variant.local_size)
    if given is not None:
        if len(given) != len(parts) or min(given) < 1:
            raise ValueError(f"takes a local_size of {len(parts)} positive sizes, not {list(given)}")
        return given
    while math.prod(parts) > max(1, max_group_items):
        parts[parts.index(max(parts))] //= 2
    return tuple(parts)
