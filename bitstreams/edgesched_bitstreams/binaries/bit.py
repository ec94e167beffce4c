"""Vivado's bitstream: a few tagged texts, then the configuration data."""

from edgesched_bitstreams.binaries.contents import Binary, Contents
from edgesched_bitstreams.binaries.reading import Reader, label

MAGIC = bytes.fromhex("00090ff00ff00ff00ff0000001")
_SYNC_WORD = bytes.fromhex("aa995566")  # a device ignores all that comes before it
_SYNC_WITHIN_BYTES = 4096
_UNLOADABLE = (
    "a .bit names no kernels, and OpenCL cannot load it; "
    "link the design with `v++ --link` and add the .xclbin that it writes"
)


def read(reader: Reader) -> Contents:
    offset, texts = len(MAGIC), {}
    for tag in "abcd":  # design, part, date, time
        size = _field(reader, offset, tag, "H")
        texts[tag] = reader.read(offset + 3, size, f"field {tag}")
        offset += 3 + size
    size = _field(reader, offset, "e", "I")
    reader.require(offset + 5, size, "the configuration data")
    if _SYNC_WORD not in reader.read(offset + 5, min(size, _SYNC_WITHIN_BYTES), "the configuration data"):
        raise ValueError("it is corrupt: the configuration data has no sync word")
    return Contents(Binary("bit", label(texts["b"], "the part's name")), unloadable=_UNLOADABLE)


def _field(reader: Reader, offset: int, tag: str, size_code: str) -> int:
    found, size = reader.unpack(f">c{size_code}", offset, f"field {tag}")
    if found != tag.encode():
        raise ValueError(f"it is corrupt: field {tag} is not at byte {offset}")
    return int(size)
