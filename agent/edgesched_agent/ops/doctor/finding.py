"""What a check found. The field names are public: `--json` prints these."""

from typing import Literal

from msgspec import Struct

Level = Literal["ok", "warning", "failure"]


class Finding(Struct, frozen=True):
    level: Level
    message: str
    fix: str | None = None
    check: str = ""  # filled in by the examination


def ok(message: str) -> Finding:
    return Finding("ok", message)


def warning(message: str, fix: str) -> Finding:
    return Finding("warning", message, fix)


def failure(message: str, fix: str) -> Finding:
    return Finding("failure", message, fix)
