"""A kernel that an operator added, as far as placement must know it."""

from collections.abc import Container, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

from edgesched._protocol.advert import Device
from edgesched._spec.dtypes import ITEM_BYTES, size_bytes, unpack
from edgesched._spec.task import Arg


class Axis(Struct, frozen=True, array_like=True):
    """A dimension of one of a kernel's arrays."""

    argument: int
    dtype: str
    rank: int
    index: int

    def length(self, arg: Arg) -> int | None:
        if arg.dtype is None or arg.shape is None:
            return None
        if self.rank == 1:  # any shape will do, and so will raw bytes
            return size_bytes(arg.dtype, arg.shape) // ITEM_BYTES[self.dtype]
        return arg.shape[self.index] if len(arg.shape) == self.rank else None


class Size(Struct, frozen=True, array_like=True):
    """Where a call gives one of a kernel's sizes."""

    argument: int  # if the call states it
    axes: tuple[Axis, ...]

    def read(self, args: Sequence[Arg]) -> int | None:
        """None if the call is wrong, which its worker will say, or waits for another task's output."""
        if self.argument < len(args):
            dtype, data = args[self.argument].dtype or "", args[self.argument].data
            is_whole = "int" in dtype and data is not None and len(data) == ITEM_BYTES.get(dtype)
            return int(unpack(dtype, data or b"")[0]) if is_whole else None
        lengths = (axis.length(args[axis.argument]) for axis in self.axes if axis.argument < len(args))
        return next((length for length in lengths if length is not None), None)


class Bound(Struct, frozen=True, array_like=True):
    """What a size may be."""

    name: str
    min: int
    max: int
    multiple_of: int

    def broken_by(self, size: int, where: str = "") -> str | None:
        if self.min <= size <= self.max and not size % self.multiple_of:
            return None
        step = f"a multiple of {self.multiple_of} " if self.multiple_of > 1 else ""
        return f"needs {self.name} to be {step}from {self.min} to {self.max}{where}, but it is {size}"


class Variant(Struct, frozen=True):
    """One file that implements a kernel: OpenCL source, or a binary."""

    digest: str
    size_bytes: int
    binary: bool = False
    device_type: str | None = None  # None: any that compiles source
    boards: tuple[str, ...] = ()  # lower-case patterns for Device.board; none: any
    bounds: tuple[Bound, ...] = ()  # beyond those of the kernel

    @property
    def program(self) -> str:
        """What a worker holds once it has loaded the file. Kernels in one binary share it."""
        return f"{'image' if self.binary else 'file'}:{self.digest}"

    def suits(self, device: Device) -> bool:
        if not device.opencl or self.device_type not in (None, device.type):
            return False
        if device.is_board and not self.binary:
            return False
        return not self.boards or any(fnmatchcase(device.board.lower(), name) for name in self.boards)


class Kernel(Struct, frozen=True, tag="kernel"):
    """A record. It stands in for a shipped kernel of the same name."""

    name: str
    manifest: str  # JSON, with the variants in the same order as here
    variants: tuple[Variant, ...]  # none once removed
    sizes: dict[str, Size] = {}  # those that a variant bounds
    set_aside: tuple[Variant, ...] = ()  # of changes in conflict with this one, whose files are kept too

    def exceeded(self, args: Sequence[Arg]) -> dict[int, str]:
        """The variants that cannot take this call, and why."""
        sizes = {name: size.read(args) for name, size in self.sizes.items()}
        return {
            index: why
            for index, variant in enumerate(self.variants)
            for bound in reversed(variant.bounds)
            if (size := sizes.get(bound.name)) is not None and (why := bound.broken_by(size))
        }

    def variant_for(self, device: Device, exceeded: Container[int] = ()) -> int | None:
        """The most particular one that suits the device; of equals, the first."""
        suited = [
            (not variant.boards, variant.device_type is None, index)
            for index, variant in enumerate(self.variants)
            if variant.suits(device) and index not in exceeded
        ]
        return min(suited)[2] if suited else None


class Choice(Struct, frozen=True, array_like=True):
    """The variant of an added kernel that an attempt runs."""

    manifest: str
    variant: int
    digest: str  # of its file, and the key of that among the attempt's sources
