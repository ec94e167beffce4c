"""What a library kernel says of itself, in its manifest.toml."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import DecodeError, Meta, Struct, toml

from edgesched._dtypes import ITEM_BYTES
from edgesched._errors import TaskError

_Positive = Annotated[int, Meta(ge=1)]


class Array(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    mode: Literal["in", "out", "inout"]
    dtype: str
    shape: Annotated[tuple[str, ...], Meta(min_length=1)]  # names of sizes


class Source(Struct, frozen=True, forbid_unknown_fields=True):
    """One implementation. How it is launched belongs to it, not to the kernel's interface."""

    file: Annotated[str, Meta(pattern=r"^\w[\w.-]*$")]
    global_size: Annotated[tuple[str, ...], Meta(min_length=1, max_length=3)]  # names of sizes
    local_size: tuple[_Positive, ...]  # global_size is rounded up to it, so the kernel must check its ids


class Manifest(Struct, frozen=True, forbid_unknown_fields=True):
    """The kernel takes its arrays, then its sizes, each an int32."""

    format: Literal[1]
    name: str
    version: _Positive
    summary: str
    arrays: tuple[Array, ...]
    sizes: tuple[str, ...]
    source: Source

    def __post_init__(self) -> None:
        used = {name for array in self.arrays for name in array.shape}.union(self.source.global_size)
        if unknown := sorted(used.difference(self.sizes)):
            raise ValueError(f"{unknown[0]!r} is not among the sizes")
        for array in self.arrays:
            if array.dtype not in ITEM_BYTES:
                raise ValueError(f"{array.name} has the unknown dtype {array.dtype!r}")
        if len(self.source.local_size) != len(self.source.global_size):
            raise ValueError("local_size must have as many dimensions as global_size")


def read_manifest(path: Path) -> Manifest:
    try:
        return toml.decode(path.read_bytes(), type=Manifest)
    except DecodeError as error:
        raise TaskError("invalid", f"{path}: {error}") from error
