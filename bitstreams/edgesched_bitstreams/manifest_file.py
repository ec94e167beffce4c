"""Reads a manifest.toml, and words its faults for the person who wrote it."""

import re
import tomllib
from pathlib import Path

import msgspec

from edgesched._errors import TaskError
from edgesched._spec.limits import KIB
from edgesched._text import quoted, suggestion
from edgesched_bitstreams.files import read_text
from edgesched_bitstreams.manifest import Array, Check, Limit, Manifest, Value, Variant

MANIFEST = "manifest.toml"
_MAX_BYTES = 64 * KIB
_MAX_DOTS = 256  # tomllib takes memory by the square of a dotted key's length
_TABLES: dict[str, type[msgspec.Struct]] = {
    "": Manifest,
    "arrays": Array,
    "values": Value,
    "variants": Variant,
    "limits": Limit,
    "check": Check,
}
_UNKNOWN_KEY = re.compile(r"Object contains unknown field `(.*)`", re.DOTALL)


def read_manifest(path: Path) -> Manifest:
    text = read_text(path, _MAX_BYTES)
    try:
        if any(line.count(".") > _MAX_DOTS for line in text.split("\n")):
            raise ValueError(f"a line has more than {_MAX_DOTS} dots")
        written = tomllib.loads(text)
        if written.get("format") != 1:
            raise ValueError("it must say format = 1, the only format that this edgesched reads")
        return msgspec.convert(written, Manifest)
    except msgspec.ValidationError as error:
        raise TaskError("invalid", f"{path}: {_reworded(str(error))}") from error
    except ValueError as error:
        raise TaskError("invalid", f"{path}: {error}") from error
    except RecursionError:
        raise TaskError("invalid", f"{path}: it is nested too deeply") from None


def _reworded(message: str) -> str:
    problem, found, place = message.rpartition(" - at `$")
    problem, place = (problem, place.strip(".`").replace("[...]", "")) if found else (message, "")
    if unknown := _UNKNOWN_KEY.fullmatch(problem):
        key, known = unknown[1], _TABLES[re.sub(r"^.*\.|\[\d+\]", "", place)].__struct_fields__
        misplaced = key in Manifest.__struct_fields__ and re.fullmatch(r"check|variants\[\d+\]", place)
        hint = "; it belongs above the first [table]" if misplaced else suggestion(key, known)
        problem = f"unknown key {quoted(key)}{hint}"
    problem = problem.replace("Object missing required field", "missing key").replace("`object", "`table")
    problem = re.sub(r"Expected `str` matching regex .*", "must be a name as in C", problem)
    return f"{place}: {problem}" if place else problem
