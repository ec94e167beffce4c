"""Reads a manifest.toml, and words its faults for the person who wrote it."""

import re
from pathlib import Path

import msgspec

from edgesched._errors import TaskError
from edgesched._spec.documents import parse_toml
from edgesched._spec.limits import KIB
from edgesched._spec.validation import validation_message
from edgesched_bitstreams.files import read_text
from edgesched_bitstreams.manifest import Manifest

MANIFEST = "manifest.toml"
_MAX_BYTES = 64 * KIB
_BELOW_A_TABLE = re.compile(
    rf"(check|variants\[\d+\]): unknown key '({'|'.join(Manifest.__struct_fields__)})'"
)


def read_manifest(path: Path) -> Manifest:
    text = read_text(path, _MAX_BYTES)
    try:
        written = parse_toml(text)
        if written.get("format") != 1:
            raise ValueError("it must say format = 1, the only format that this edgesched reads")
        return msgspec.convert(written, Manifest)
    except msgspec.ValidationError as error:
        problem = validation_message(error, Manifest).replace("`object", "`table")
        problem = re.sub(r"expected `str` matching regex .*", "must be a name as in C", problem)
        if misplaced := _BELOW_A_TABLE.match(problem):
            problem = f"{misplaced[0]}; it belongs above the first [table]"
        raise TaskError("invalid", f"{path}: {problem}") from error
    except ValueError as error:
        raise TaskError("invalid", f"{path}: {error}") from error
