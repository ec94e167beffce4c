"""What a check found. The field names are public: `--json` prints these."""

from typing import Literal

from msgspec import Struct

Level = Literal["ok", "warning", "failure"]


class Finding(Struct, frozen=True):
    level: Level
    message: str
    fix: str | None = None
    check: str = ""  # the check's name, which `examine` fills in


def ok(message: str) -> Finding:
    return Finding("ok", message)


def warning(message: str, fix: str) -> Finding:
    return Finding("warning", message, fix)


def failure(message: str, fix: str) -> Finding:
    return Finding("failure", message, fix)


def from_message(level: Level, message: str, usual_fix: str = "") -> Finding:
    """For the agent's own messages, which give their advice after a semicolon if they have any."""
    problem, _, fix = message.partition("; ")
    fix = fix or usual_fix
    return Finding(level, problem, fix[:1].upper() + fix[1:] or None)
