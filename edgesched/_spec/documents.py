"""Reads users' text, JSON and TOML, and words what is wrong with it. Errors are ValueErrors with a place."""

import io
import json
import re
import sys
from pathlib import Path
from typing import Any, get_args

from msgspec import Struct, ValidationError, structs

from edgesched._spec.json_text import finite_float
from edgesched._spec.limits import MIB, NESTING
from edgesched._text import once_each, quoted, size_text, suggestion

_TOML_BYTES = 4 * MIB  # tomllib reads about a megabyte a second
# tomllib takes quadratic time and memory over the parts of a dotted key.
_DEEP_KEY = (
    r"""(?m)(?:^|[{,])[ \t\[]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+)"""
    f"{{{NESTING + 1}}}"
)
TOO_DEEP = f"it is nested more than {NESTING} levels deep"
_MESSAGE = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$([^`]*)`)?", re.DOTALL)
_UNKNOWN = re.compile(r"Object contains unknown field `(.*)`", re.DOTALL)


class TooLarge(ValueError):
    pass


def read_text(name: str, limit_bytes: int) -> str:
    """The text of a file, or of stdin for `-`, as `decode_text` gives it."""
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror}") from None
    if len(data) > limit_bytes:
        raise TooLarge(f"it is over the limit of {size_text(limit_bytes)}")
    return decode_text(data)


def decode_text(data: bytes) -> str:
    """The one place where a user's file becomes text: from UTF-8, UTF-16 or UTF-32, with Unix line ends."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ValueError(
            f"line {line} is not {error.encoding.upper()} text; save the file as UTF-8"
        ) from None
    return text.lstrip("\ufeff")  # a tool that adds a byte order mark may not look for one first


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, parse_float=finite_float, object_pairs_hook=once_each)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        raise _malformed("JSON", text, error.lineno, error.colno, problem) from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def parse_toml(text: str) -> dict[str, Any]:
    import tomllib

    if len(text) > _TOML_BYTES:
        raise TooLarge(f"it is over the limit of {size_text(_TOML_BYTES)} for TOML")
    if re.search(_DEEP_KEY, text):
        raise ValueError(TOO_DEEP)
    try:
        return tomllib.loads(text, parse_float=_toml_float)
    except tomllib.TOMLDecodeError as error:
        problem, _, place = str(error).removesuffix(")").rpartition(" (at ")
        end = text.rstrip("\n")
        at_end = (end.count("\n") + 1, len(end) - end.rfind("\n"))
        line, column = map(int, re.findall("[0-9]+", place) or at_end)
        raise _malformed("TOML", text, line, column, problem) from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def _malformed(kind: str, text: str, line: int, column: int, problem: str) -> ValueError:
    # The culprit may be invisible, as a no-break space is. The rest of the line may hold a token.
    culprit = text.split("\n", line)[line - 1][column - 1 : column]
    found = f" ({culprit!r})" if culprit else ""
    return ValueError(
        f"malformed {kind} at line {line}, column {column}{found}: {problem[:1].lower()}{problem[1:300]}"
    )


def _toml_float(text: str) -> float:
    return float(text) if text.endswith(("inf", "nan")) else finite_float(text)


def with_plain_keys(table: dict[str, Any]) -> dict[str, Any]:
    """`State-Dir` becomes `state_dir`. Only for tables whose keys are ours, never for users' own."""
    return once_each((key.strip().lower().replace("-", "_"), value) for key, value in table.items())


def validation_message(
    error: ValidationError, kind: type[Struct], within: str = "", noun: str = "key"
) -> str:
    """The place and the cause, such as `needs: unknown key 'cpu'; did you mean 'cpus'?`.

    `kind` is the struct that was being read, and `within` is its place in a larger document.
    """
    problem, path = _MESSAGE.fullmatch(str(error)).groups("")  # type: ignore[union-attr]  # it always matches
    if unknown := _UNKNOWN.fullmatch(problem):
        known = [field.encode_name for field in structs.fields(_struct_at(kind, path))]
        problem = f"unknown {noun} {quoted(unknown[1])}{suggestion(unknown[1], known)}"
    else:
        problem = problem.replace("Object missing required field", f"missing {noun}")
        problem = problem.replace("Number out of range", "expected a finite number")
        problem = problem[:1].lower() + problem[1:500]
    place = (within + path).replace("[...]", "").strip(".")  # msgspec does not name a dict's keys
    return f"{place[:300]}: {problem}" if place else problem


def _struct_at(kind: Any, path: str) -> Any:
    for name in re.findall(r"\.(\w+)", path):
        kind = _struct_in(next(field.type for field in structs.fields(kind) if field.encode_name == name))
    return kind


def _struct_in(annotation: Any) -> Any:
    """The struct in a type such as `tuple[Array, ...] | None`."""
    if isinstance(annotation, type) and issubclass(annotation, Struct):
        return annotation
    return next(filter(None, map(_struct_in, get_args(annotation))), None)
