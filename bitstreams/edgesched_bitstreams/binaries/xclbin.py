"""AMD's container, `struct axlf` in XRT's xclbin.h."""

import glob
import re
import uuid
from xml.etree.ElementTree import Element

from edgesched_bitstreams.binaries.contents import Binary, BinaryArg, BinaryKernel, Contents, Kind
from edgesched_bitstreams.binaries.reading import (
    MAX_SECTIONS,
    Corrupt,
    Reader,
    attribute,
    in_order,
    label,
    number,
    parse_xml,
)

MAGIC = b"xclbin2\0"
_HEADER = "<304xQ40x64s16s16xI4x"  # the file's length, the platform, the UUID, the number of sections
_SECTION = "<I20xQQ"  # kind, offset, size
_HEADER_BYTES, _SECTION_BYTES = 456, 40
_EMBEDDED_METADATA = 2
_KINDS: dict[int, Kind] = {0: "value", 1: "buffer", 2: "buffer", 3: "local", 4: "stream"}
# The platform xilinx_u250_gen3x16_xdma_4_1_202210_1 runs on the shell xilinx_u250_gen3x16_xdma_shell_4_1.
_PLATFORM = re.compile(r"(.+_[a-z]+)_(\d+(?:_\d+)?)_20\d{4}_\d+")


def read(reader: Reader) -> Contents:
    length, platform, identity, count = reader.unpack(_HEADER, 0, "the header")
    reader.require(0, length, "its content")
    if count > MAX_SECTIONS:
        raise Corrupt(f"it is corrupt: it claims {count} sections")
    kernels: list[BinaryKernel] | None = None
    for index in range(count):
        kind, offset, size = reader.unpack(
            _SECTION, _HEADER_BYTES + index * _SECTION_BYTES, "the table of sections"
        )
        if not _HEADER_BYTES + count * _SECTION_BYTES <= offset <= length - size:
            raise Corrupt(f"it is corrupt: section {index} lies outside its content")
        if kind == _EMBEDDED_METADATA and kernels is None:
            root = parse_xml(reader.read(offset, size, "the list of kernels"), "the list of kernels")
            kernels = [_kernel(element) for element in root.iter("kernel")]
    if length < _HEADER_BYTES:
        raise Corrupt(f"it is corrupt: it claims a length of {length} bytes")
    board = label(platform, "the platform's name")
    binary = Binary("xclbin", board, str(uuid.UUID(bytes=identity)), tuple(kernels or ()))
    return Contents(binary, _devices(board.lower()))


def _kernel(element: Element) -> BinaryKernel:
    # Those without an id, such as an NDRange kernel's work_dim, are set by the runtime.
    args = in_order([arg for arg in element.findall("arg") if arg.get("id")], "id")
    return BinaryKernel(attribute(element, "name"), tuple(map(_arg, args)))


def _arg(element: Element) -> BinaryArg:
    qualifier = number(element, "addressQualifier")
    if (kind := _KINDS.get(qualifier)) is None:
        raise Corrupt(f"it is corrupt: an argument has the unknown addressQualifier {qualifier}")
    size_name = "hostSize" if element.get("hostSize") else "size"
    size_bytes = number(element, size_name) if kind == "value" else None
    return BinaryArg(attribute(element, "name"), kind, attribute(element, "type"), size_bytes)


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
