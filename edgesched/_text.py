"""Names, sizes and suggestions, as messages show them."""

import re
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
NAME_RULE = "1 to 63 of A-Z a-z 0-9 . _ -, starting with a letter or digit"
_ID = re.compile(r"[A-Za-z0-9._-]{1,128}")
ID_RULE = "1 to 128 of A-Z a-z 0-9 . _ -"
_DATA_REF = re.compile(r"data-[0-9a-f]{32}")
_OUTPUT_REF = re.compile(rf"({_ID.pattern})/([0-9]{{1,6}})")
# For the JSON Schema.
ID_PATTERN = _ID.pattern
ACCOUNT_PATTERN = f"{_NAME.pattern}(/{_NAME.pattern})*"
REF_PATTERN = f"{_DATA_REF.pattern}|{_OUTPUT_REF.pattern}"


def is_name(text: str) -> bool:
    """Whether text may name a mesh, node, service or function: it is safe in a topic, file or ACL."""
    return _NAME.fullmatch(text) is not None


def is_account(text: str) -> bool:
    return len(text) <= 255 and all(is_name(part) for part in text.split("/"))


def is_task_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def is_data_ref(text: str) -> bool:
    return _DATA_REF.fullmatch(text) is not None


def split_output_ref(text: str) -> tuple[str, int] | None:
    """The task id and output index of a ref such as `frame-17/0`."""
    return (match[1], int(match[2])) if (match := _OUTPUT_REF.fullmatch(text)) else None


def quoted(value: object) -> str:
    """A user's value, escaped and cut short enough for a message."""
    text = repr(value[:200] if isinstance(value, str | bytes) else value)
    return text if len(text) <= 140 else text[:137] + "..."


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or else the choices."""
    from difflib import get_close_matches

    choices = sorted(known)
    if close := get_close_matches(word[:200].lower(), choices, n=1):
        return f"; did you mean {close[0]!r}?"
    if not choices:
        return ""
    return f"; known: {', '.join(choices[:24])}{', ...' if len(choices) > 24 else ''}"


def once_each(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    table: dict[str, T] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {quoted(key)} is given twice")
        table[key] = value
    return table


def size_text(size_bytes: float) -> str:
    if size_bytes < 1024:
        return f"{size_bytes:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB", "EiB"):  # noqa: B007
        size_bytes /= 1024
        if size_bytes < 1024:
            break
    return f"{size_bytes:.1f} {unit}"


def duration_text(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"
