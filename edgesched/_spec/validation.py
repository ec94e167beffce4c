"""Words msgspec's complaints for the person who wrote the task, policy or manifest."""

import re
from typing import Any, get_args

from msgspec import Struct, ValidationError, structs

from edgesched._text import quoted, suggestion

_MESSAGE = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$([^`]*)`)?", re.DOTALL)
_UNKNOWN = re.compile(r"Object contains unknown field `(.*)`", re.DOTALL)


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
