"""A kernel that an operator added, as far as placement must know it."""

from fnmatch import fnmatchcase

from msgspec import Struct

from edgesched._advert import Device


class Variant(Struct, frozen=True):
    """One file that implements a kernel: OpenCL source, or a binary."""

    digest: str
    size_bytes: int
    binary: bool = False
    device_type: str | None = None  # None: any that compiles source
    boards: tuple[str, ...] = ()  # lower-case patterns for Device.board; none: any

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

    def variant_for(self, device: Device) -> int | None:
        """The most particular one that suits the device; of equals, the first."""
        suited = [
            (not variant.boards, variant.device_type is None, index)
            for index, variant in enumerate(self.variants)
            if variant.suits(device)
        ]
        return min(suited)[2] if suited else None


class Choice(Struct, frozen=True, array_like=True):
    """The variant of an added kernel that an attempt runs."""

    manifest: str
    variant: int
    digest: str  # of its file, and the key of that among the attempt's sources
