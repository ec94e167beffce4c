"""Bounded reads from a binary, which may be hundreds of megabytes and may lie about its own layout.

A ValueError says what is wrong with the file.
"""

import os
import re
import struct
from typing import Any, BinaryIO, NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from edgesched._spec.limits import MIB
from edgesched._text import quoted, size_text
from edgesched_bitstreams.binaries.contents import BinaryArg, BinaryKernel, Kind

MAX_SECTIONS = 4096
_MAX_READ_BYTES = 16 * MIB
_MAX_ELEMENTS = 200_000
_LIST = "the list of kernels"


class ArgumentXml(NamedTuple):
    """How a vendor's list of kernels names an argument's element, and its attributes."""

    tag: str
    position: str
    type: str
    kind: str
    kinds: dict[int, Kind]  # by the number in that attribute
    sizes: tuple[str, ...] = ()  # of a value: the first that it has


class Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._descriptor = file.fileno()
        self.size_bytes = os.fstat(self._descriptor).st_size

    def require(self, offset: int, size_bytes: int, what: str) -> None:
        if offset + size_bytes > self.size_bytes:
            raise ValueError(
                f"it is truncated or corrupt: {what} ends at byte {offset + size_bytes}, "
                f"but the file has {self.size_bytes}"
            )

    def read(self, offset: int, size_bytes: int, what: str) -> bytes:
        self.require(offset, size_bytes, what)
        if size_bytes > _MAX_READ_BYTES:
            raise ValueError(f"{what} is larger than the limit of {size_text(_MAX_READ_BYTES)}")
        data = os.pread(self._descriptor, size_bytes, offset)
        if len(data) != size_bytes:
            raise ValueError("it was truncated while being read")
        return data

    def unpack(self, layout: str, offset: int, what: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout), what))


def label(data: bytes, what: str) -> str:
    """A short C string, safe to print."""
    text = data.partition(b"\0")[0].decode("latin-1").strip()
    if len(text) > 255 or not (text.isascii() and text.isprintable()):
        raise ValueError(f"it is corrupt: {what} is {quoted(text)}")
    return text


def read_kernels(reader: Reader, offset: int, size_bytes: int, names: ArgumentXml) -> list[BinaryKernel]:
    kernels = []
    for kernel in _parse_xml(reader.read(offset, size_bytes, _LIST)).iter("kernel"):
        # Those with no position, such as an NDRange kernel's work_dim, are set by the runtime.
        elements = [arg for arg in kernel.findall(names.tag) if arg.get(names.position)]
        args = {_number(arg, names.position): _argument(arg, names) for arg in elements}
        if sorted(args) != list(range(len(elements))):
            raise ValueError("it is corrupt: a kernel's arguments are not numbered 0, 1, 2 and so on")
        kernels.append(BinaryKernel(_attribute(kernel, "name"), tuple(args[n] for n in sorted(args))))
    return kernels


def _argument(element: Element, names: ArgumentXml) -> BinaryArg:
    if (kind := names.kinds.get(code := _number(element, names.kind))) is None:
        raise ValueError(f"it is corrupt: an argument has the unknown {names.kind} {code}")
    sizes = (_number(element, name) for name in names.sizes if kind == "value" and element.get(name))
    return BinaryArg(_attribute(element, "name"), kind, _attribute(element, names.type), next(sizes, None))


def _attribute(element: Element, name: str) -> str:
    return label(element.get(name, "").encode(), f"the {name} of an element {quoted(element.tag)}")


def _number(element: Element, name: str) -> int:
    if not re.fullmatch("[0-9]{1,9}|0x[0-9a-f]{1,8}", text := _attribute(element, name), re.IGNORECASE):
        raise ValueError(f"it is corrupt: the {name} of an argument is {quoted(text)}")
    return int(text, 10 if text.isdigit() else 16)


def _parse_xml(data: bytes) -> Element:
    """Without a document type there are no entities, so nothing is expanded or fetched."""
    builder, parser = TreeBuilder(), expat.ParserCreate("utf-8")

    def refuse(*_: object) -> None:
        raise ValueError(f"{_LIST} declares a document type, which no vendor's tool writes")

    if data.count(b"<") > _MAX_ELEMENTS:
        raise ValueError(f"{_LIST} has more than {_MAX_ELEMENTS} tags")
    parser.StartDoctypeDeclHandler = refuse
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    try:
        parser.Parse(data.rstrip(b"\0"), True)
    except expat.ExpatError as error:
        raise ValueError(f"it is corrupt: {_LIST} is not XML ({error})") from None
    return builder.close()
