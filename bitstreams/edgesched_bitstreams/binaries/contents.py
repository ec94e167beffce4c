"""What a reader finds in an FPGA binary."""

from typing import Literal

from msgspec import Struct

Kind = Literal["buffer", "value", "local", "stream"]


class BinaryArg(Struct, frozen=True):
    name: str
    kind: Kind
    type: str  # as the source spells it
    size_bytes: int | None = None  # of a value, where the file says


class BinaryKernel(Struct, frozen=True):
    name: str
    args: tuple[BinaryArg, ...]


class Binary(Struct, frozen=True):
    """Public: `kernel inspect --json` prints it as it is."""

    format: str
    board: str
    uuid: str | None = None
    kernels: tuple[BinaryKernel, ...] = ()


class Contents(Struct, frozen=True):
    binary: Binary
    devices: tuple[str, ...] = ()  # lower-case patterns for the Device.board that it is known to suit
    unloadable: str = ""  # why OpenCL cannot load it, and what to do
