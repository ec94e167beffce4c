"""A library kernel's manifest.toml. docs/reference/manifests.md describes the format."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from edgesched._errors import TaskError
from edgesched._spec.dtypes import ITEM_BYTES, pack
from edgesched._text import NAME_RULE, is_name, quoted, suggestion

# Half of what an int holds, so that a kernel can add two sizes or indexes without overflow.
MAX_ELEMENTS = 2**30
MAX_VARIANTS = 32
_MAX_EACH = 64  # of arrays, values and sizes

_Word = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z", max_length=127)]
_Text = Annotated[str, Meta(min_length=1, max_length=255)]
_Count = Annotated[int, Meta(ge=0, le=MAX_ELEMENTS)]
_Positive = Annotated[int, Meta(ge=1, le=MAX_ELEMENTS)]
_Finite = Annotated[float, Meta(ge=-1e300, le=1e300)]
Extent = _Positive | _Word  # a constant, or the name of a size

_DEVICE_TYPES = ("cpu", "gpu", "fpga", "accelerator")  # those that OpenCL devices have
_INTEGERS = tuple(name for name in ITEM_BYTES if "int" in name)
_SCALARS = (*_INTEGERS, "float16", "float32", "float64")
_ELEMENTS = tuple(name for name in ITEM_BYTES if name not in ("json", "bytes"))


class _Table(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Array(_Table, frozen=True):
    name: _Word
    mode: Literal["in", "out", "inout"]
    dtype: str
    shape: Annotated[tuple[Extent, ...], Meta(min_length=1, max_length=8)]

    def __post_init__(self) -> None:
        _require_known([self.dtype], _ELEMENTS, "unknown dtype {}")


class Value(_Table, frozen=True):
    """A number passed by value, on which no array's length depends."""

    name: _Word
    dtype: str
    default: int | float | None = None
    min: int | float | None = None
    max: int | float | None = None

    def __post_init__(self) -> None:
        _require_known([self.dtype], _SCALARS, "unknown dtype {}")
        numbers = [number for number in (self.min, self.default, self.max) if number is not None]
        for number in numbers:
            if self.packed(number) is None or not math.isfinite(number):
                raise ValueError(f"{quoted(number)} is not a finite {self.dtype}")
        if numbers != sorted(numbers):
            raise ValueError("min, default and max must be in that order")

    def packed(self, number: float) -> bytes | None:
        """None if the dtype cannot hold it."""
        try:
            return pack(self.dtype, [number], self.name)
        except TaskError:
            return None


class Limit(_Table, frozen=True):
    """What a size may be."""

    min: _Count = 0
    max: _Count = MAX_ELEMENTS
    multiple_of: _Positive = 1

    def __post_init__(self) -> None:
        if self.max - self.max % self.multiple_of < self.min:
            raise ValueError("no size is within these limits")


class Variant(_Table, frozen=True):
    """One implementation. How it is launched belongs to it, not to the kernel's interface."""

    source: _Text | None = None
    binary: _Text | None = None
    sha256: _Text | None = None
    raw: bool = False
    device_type: _Text | None = None
    board: _Text | None = None
    devices: Annotated[tuple[_Text, ...], Meta(max_length=32)] = ()
    entry: _Word | None = None
    args: tuple[_Word, ...] | None = None
    dtypes: dict[str, str] = {}
    limits: dict[str, Limit] = {}
    single_work_item: bool = False
    global_size: Annotated[tuple[Extent, ...], Meta(max_length=3)] = ()
    local_size: Annotated[tuple[_Positive, ...], Meta(max_length=3)] = ()
    any_local_size: bool = False

    def __post_init__(self) -> None:
        if (self.source is None) == (self.binary is None):
            raise ValueError("give either source or binary")
        if self.single_work_item == bool(self.global_size):
            raise ValueError("give either global_size or single_work_item = true")
        if self.local_size and len(self.local_size) != len(self.global_size):
            raise ValueError("local_size must have as many dimensions as global_size")
        if self.any_local_size and not self.local_size:
            raise ValueError("any_local_size needs a local_size to start from")
        if self.raw and not (self.binary and self.device_type):
            raise ValueError("raw is for a binary, and needs a device_type")
        if self.raw and self.runs_on == "fpga" and not (self.board or self.devices):
            raise ValueError("a raw binary for an fpga needs board or devices, since it is not inspected")
        _require_known([self.runs_on or "cpu"], _DEVICE_TYPES, "unknown device_type {}")
        _require_known(self.dtypes.values(), _INTEGERS, "a size cannot have the dtype {}")

    @property
    def file(self) -> str:
        return self.source or self.binary or ""

    @property
    def runs_on(self) -> str | None:
        """The type of device; None for any that compiles source."""
        return self.device_type.lower() if self.device_type else "fpga" if self.binary else None

    @property
    def is_fpga_source(self) -> bool:
        """It is input for a vendor's compiler, and is never distributed."""
        return self.source is not None and self.runs_on == "fpga"


class Check(_Table, frozen=True):
    """A sample call, whose outputs must match those of reference.py."""

    sizes: dict[str, _Count] = {}
    values: dict[str, int | _Finite] = {}
    ranges: dict[str, tuple[_Finite, _Finite]] = {}  # of an input's random elements
    tolerance: Annotated[float, Meta(ge=0, le=1e30)] = 0.0  # both absolute and relative


class Manifest(_Table, frozen=True):
    """A call gives the arrays, then the values, then the sizes."""

    format: Literal[1]
    name: str
    arrays: Annotated[tuple[Array, ...], Meta(max_length=_MAX_EACH)]
    variants: Annotated[tuple[Variant, ...], Meta(min_length=1, max_length=MAX_VARIANTS)]
    version: _Positive = 1
    summary: Annotated[str, Meta(max_length=500)] = ""
    values: Annotated[tuple[Value, ...], Meta(max_length=_MAX_EACH)] = ()
    sizes: Annotated[tuple[_Word, ...], Meta(max_length=_MAX_EACH)] = ()
    limits: dict[str, Limit] = {}
    check: Check | None = None

    def __post_init__(self) -> None:
        if not is_name(self.name):
            raise ValueError(f"name must be {NAME_RULE}")
        _require_distinct(self.names, "{} names two arguments")
        for array in self.arrays:
            self._require_sizes(array.shape, f"the shape of {array.name}")
        self._require_sizes(self.limits, "limits")
        for index, variant in enumerate(self.variants):
            self._check_variant(variant, f"variants[{index}]")
        if self.check:
            self._require_sizes(self.check.sizes, "check.sizes")
            _require_known(self.check.values, [v.name for v in self.values], "check.values: no value {}")
            _require_known(self.check.ranges, [a.name for a in self.arrays], "check.ranges: no array {}")

    @property
    def names(self) -> tuple[str, ...]:
        """Of the arguments, in a call's order."""
        return (*(array.name for array in self.arrays), *(value.name for value in self.values), *self.sizes)

    def entry(self, variant_index: int) -> str:
        """The kernel's name in the variant's file."""
        return self.variants[variant_index].entry or self.name

    def order(self, variant: Variant) -> tuple[str, ...]:
        """The arguments that the variant's kernel takes."""
        return self.names if variant.args is None else variant.args

    def _require_sizes(self, extents: Iterable[int | str], where: str) -> None:
        names = [extent for extent in extents if isinstance(extent, str)]
        _require_known(names, self.sizes, where + ": {} is not among the sizes")

    def _check_variant(self, variant: Variant, where: str) -> None:
        self._require_sizes([*variant.global_size, *variant.dtypes, *variant.limits], where)
        order = self.order(variant)
        _require_known(order, self.names, where + ".args: {} is not an argument")
        _require_distinct(order, where + ".args has {} twice")
        for name in self.names:
            # A kernel that cannot learn a size could run past the end of an array.
            limits = [table[name] for table in (self.limits, variant.limits) if name in table]
            if name in (*order, *variant.global_size) or any(limit.min == limit.max for limit in limits):
                continue
            hint = "; pass it, use it in global_size, or fix it with limits whose min equals their max"
            raise ValueError(f"{where}.args leaves out {name}{hint if name in self.sizes else ''}")
        outputs = [array.name for array in self.arrays if array.mode != "in"]
        if [name for name in order if name in outputs] != outputs:
            raise ValueError(f"{where}.args must keep the outputs in the order {', '.join(outputs)}")


def _require_known(names: Iterable[str], known: Iterable[str], problem: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            raise ValueError(problem.format(quoted(name)) + suggestion(name, known))


def _require_distinct(names: Iterable[str], problem: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(problem.format(quoted(name)))


def to_json(manifest: Manifest) -> str:
    return msgspec.json.encode(manifest).decode()


def from_json(text: str) -> Manifest:
    try:
        return msgspec.json.decode(text, type=Manifest)
    except msgspec.DecodeError as error:
        raise TaskError("invalid", f"this agent cannot read the kernel's manifest: {error}") from error
