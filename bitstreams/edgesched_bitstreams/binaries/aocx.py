"""Intel's .aocx and .aocr: an ELF file whose sections are named .acl.*"""

import glob

from edgesched_bitstreams.binaries.contents import Binary, Contents, Kind
from edgesched_bitstreams.binaries.reading import MAX_SECTIONS, ArgumentXml, Reader, label, read_kernels

MAGIC = b"\x7fELF"
# By ELF class. The header's table offset, entry size, count and index of names; a section's name, type, span.
_LAYOUTS = {1: ("<32xI10xHHH", "<II8xII16x", 40), 2: ("<40xQ10xHHH", "<II16xQQ24x", 64)}
_LITTLE_ENDIAN, _NO_BITS = 1, 8
_BOARD, _KERNELS, _IMAGE = b".acl.board", b".acl.kernel_arg_info.xml", b".acl.fpga.bin"
_KINDS: dict[int, Kind] = {0: "value", 1: "local", 2: "buffer", 3: "buffer"}
_ARGUMENT = ArgumentXml("argument", "index", "type_name", "opencl_access_type", _KINDS)
_NO_IMAGE = (
    "it holds no FPGA image, as an .aocr does not; finish the build with `aoc FILE.aocr` and add the .aocx, "
    "or set raw = true if it is for an emulator or a simulator"
)


def read(reader: Reader) -> Contents:
    sections = _sections(reader)
    if _BOARD not in sections:
        raise ValueError(
            "it is an ELF file with no section .acl.board, so not an .aocx; "
            "a manifest can declare a driver's own binary raw = true"
        )
    board = label(reader.read(*sections[_BOARD], "the board's name"), "the board's name")
    kernels = tuple(read_kernels(reader, *sections[_KERNELS], _ARGUMENT)) if _KERNELS in sections else ()
    # The runtime loads a binary only if this name is the one that its device's name starts with.
    devices = (glob.escape(board.lower()),) if board else ()
    return Contents(Binary("aocx", board, None, kernels), devices, "" if _IMAGE in sections else _NO_IMAGE)


def _sections(reader: Reader) -> dict[bytes, tuple[int, int]]:
    """Offsets and sizes, by name."""
    elf_class, byte_order = reader.unpack("4xBB", 0, "the header")
    if elf_class not in _LAYOUTS or byte_order != _LITTLE_ENDIAN:
        raise ValueError("it is corrupt, or not a little-endian ELF file")
    header, entry, entry_bytes = _LAYOUTS[elf_class]
    table, stated_bytes, count, names_index = reader.unpack(header, 0, "the header")
    if stated_bytes != entry_bytes or not names_index < count <= MAX_SECTIONS:
        raise ValueError("it is corrupt: its header describes no usable table of sections")
    rows = [reader.unpack(entry, table + i * entry_bytes, "the table of sections") for i in range(count)]
    _, _, offset, size = rows[names_index]
    names = reader.read(offset, size, "the list of section names")
    sections: dict[bytes, tuple[int, int]] = {}
    for index, (name_at, kind, offset, size) in enumerate(rows):
        if name_at >= len(names):
            raise ValueError(f"it is corrupt: section {index} has no name")
        if kind != _NO_BITS:
            reader.require(offset, size, f"section {index}")
            sections.setdefault(names[name_at : name_at + 64].partition(b"\0")[0], (offset, size))
    return sections
