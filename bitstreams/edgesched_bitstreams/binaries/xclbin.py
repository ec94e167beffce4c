"""AMD's container, `struct axlf` in XRT's xclbin.h."""

import glob
import re
import uuid

from edgesched_bitstreams.binaries.contents import Binary, BinaryKernel, Contents, Kind
from edgesched_bitstreams.binaries.reading import MAX_SECTIONS, ArgumentXml, Reader, label, read_kernels

MAGIC = b"xclbin2\0"
_HEADER = "<304xQ40x64s16s16xI4x"  # the file's length, the platform, the UUID, the number of sections
_SECTION = "<I20xQQ"  # kind, offset, size
_HEADER_BYTES, _SECTION_BYTES = 456, 40
_EMBEDDED_METADATA = 2
_KINDS: dict[int, Kind] = {0: "value", 1: "buffer", 2: "buffer", 3: "local", 4: "stream"}
_ARGUMENT = ArgumentXml("arg", "id", "type", "addressQualifier", _KINDS, ("hostSize", "size"))
# The platform xilinx_u250_gen3x16_xdma_4_1_202210_1 runs on the shell xilinx_u250_gen3x16_xdma_shell_4_1.
_PLATFORM = re.compile(r"(.+_[a-z]+)_(\d+(?:_\d+)?)_20\d{4}_\d+")


def read(reader: Reader) -> Contents:
    length, platform, identity, count = reader.unpack(_HEADER, 0, "the header")
    reader.require(0, length, "its content")
    if count > MAX_SECTIONS:
        raise ValueError(f"it is corrupt: it claims {count} sections")
    kernels: list[BinaryKernel] | None = None
    for index in range(count):
        kind, offset, size = reader.unpack(_SECTION, _HEADER_BYTES + index * _SECTION_BYTES, "a section")
        if not _HEADER_BYTES + count * _SECTION_BYTES <= offset <= length - size:
            raise ValueError(f"it is corrupt: section {index} lies outside its content")
        if kind == _EMBEDDED_METADATA and kernels is None:
            kernels = read_kernels(reader, offset, size, _ARGUMENT)
    if length < _HEADER_BYTES:
        raise ValueError(f"it is corrupt: it claims a length of {length} bytes")
    board = label(platform, "the platform's name")
    binary = Binary("xclbin", board, str(uuid.UUID(bytes=identity)), tuple(kernels or ()))
    return Contents(binary, _devices(board.lower()))


def _devices(platform: str) -> tuple[str, ...]:
    """A card is named after its shell. Older shells have their platform's own name."""
    if not platform:
        return ()
    if len(platform) >= 63:  # it filled its field, so it may have been cut short
        return (glob.escape(platform) + "*",)
    names = [platform]
    if parts := _PLATFORM.fullmatch(platform):
        names += [f"{parts[1]}_{word}_{parts[2]}" for word in ("base", "shell")]
    return tuple(map(glob.escape, names))
