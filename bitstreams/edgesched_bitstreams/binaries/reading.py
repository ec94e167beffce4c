"""Bounded reads from a binary, which may be hundreds of megabytes and may lie about its own layout."""

import os
import struct
from typing import Any, BinaryIO
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from edgesched._spec.limits import MIB
from edgesched._text import quoted, size_text

MAX_SECTIONS = 4096
_MAX_READ_BYTES = 16 * MIB
_MAX_ELEMENTS = 200_000


class Corrupt(Exception):
    """Its text says what is wrong with the file."""


class Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._descriptor = file.fileno()
        self.size_bytes = os.fstat(self._descriptor).st_size

    def require(self, offset: int, size_bytes: int, what: str) -> None:
        if offset + size_bytes > self.size_bytes:
            raise Corrupt(
                f"it is truncated or corrupt: {what} ends at byte {offset + size_bytes}, "
                f"but the file has {self.size_bytes}"
            )

    def read(self, offset: int, size_bytes: int, what: str) -> bytes:
        self.require(offset, size_bytes, what)
        if size_bytes > _MAX_READ_BYTES:
            raise Corrupt(f"{what} is larger than the limit of {size_text(_MAX_READ_BYTES)}")
        data = os.pread(self._descriptor, size_bytes, offset)
        if len(data) != size_bytes:
            raise Corrupt("it was truncated while being read")
        return data

    def unpack(self, layout: str, offset: int, what: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout), what))


def label(data: bytes, what: str) -> str:
    """A short C string, safe to print."""
    text = data.partition(b"\0")[0].decode("latin-1").strip()
    if len(text) > 255 or not (text.isascii() and text.isprintable()):
        raise Corrupt(f"it is corrupt: {what} is {quoted(text)}")
    return text


def attribute(element: Element, name: str) -> str:
    return label(element.get(name, "").encode(), f"the {name} of an element {quoted(element.tag)}")


def number(element: Element, name: str) -> int:
    text = attribute(element, name)
    try:
        if 0 <= (value := int(text, 16 if text.lower().startswith("0x") else 10)) < 2**32:
            return value
    except ValueError:
        pass
    raise Corrupt(f"it is corrupt: the {name} of an argument is {quoted(text)}")


def in_order(elements: list[Element], index_name: str) -> list[Element]:
    """A kernel's arguments, by the attribute that numbers them."""
    by_index = {number(element, index_name): element for element in elements}
    if sorted(by_index) != list(range(len(elements))):
        raise Corrupt("it is corrupt: a kernel's arguments are not numbered 0, 1, 2 and so on")
    return [by_index[index] for index in range(len(elements))]


def parse_xml(data: bytes, what: str) -> Element:
    """Without a document type there are no entities, so nothing is expanded or fetched."""
    builder, parser = TreeBuilder(), expat.ParserCreate("utf-8")

    def refuse(*_: object) -> None:
        raise Corrupt(f"{what} declares a document type, which no vendor's tool writes")

    if data.count(b"<") > _MAX_ELEMENTS:
        raise Corrupt(f"{what} has more than {_MAX_ELEMENTS} tags")
    parser.StartDoctypeDeclHandler = refuse
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    try:
        parser.Parse(data.rstrip(b"\0"), True)
    except expat.ExpatError as error:
        raise Corrupt(f"it is corrupt: {what} is not XML ({error})") from None
    return builder.close()
