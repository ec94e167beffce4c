"""Reads a manifest.toml, and words its faults for the person who wrote it."""

import re
from pathlib import Path

import msgspec

from edgesched._spec.documents import parse_toml, validation_message
from edgesched._spec.limits import KIB
from edgesched_bitstreams.files import invalid_input, read_text
from edgesched_bitstreams.manifest import Manifest

MANIFEST = "manifest.toml"
_MAX_BYTES = 64 * KIB
_BELOW_A_TABLE = re.compile(
    rf"(check|variants\[\d+\]): unknown key '({'|'.join(Manifest.__struct_fields__)})'"
)


def read_manifest(path: Path) -> Manifest:
    text = read_text(path, _MAX_BYTES)
    with invalid_input(path):
        written = parse_toml(text)
        if written.get("format") != 1:
            raise ValueError("it must say format = 1, the only format that this edgesched reads")
        try:
            return msgspec.convert(written, Manifest)
        except msgspec.ValidationError as error:
            problem = validation_message(error, Manifest).replace("`object", "`table")
        if misplaced := _BELOW_A_TABLE.match(problem):
            problem = f"{misplaced[0]}; it belongs above the first [table]"
        raise ValueError(re.sub(r"expected `str` matching regex .*", "must be a name as in C", problem))
