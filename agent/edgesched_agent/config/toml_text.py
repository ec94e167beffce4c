"""Writes TOML's keys and values. They are safe to print: control characters are escaped."""

import re
from collections.abc import Mapping

from edgesched_agent.config.escaping import printable


def toml_pairs(table: Mapping[str, object]) -> list[str]:
    return [f"{toml_key(key)} = {_value(value)}" for key, value in table.items()]


def toml_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _value(value: object) -> str:
    match value:
        case str():
            safe = (c if printable(c) == c and c not in '"\\' else f"\\u{ord(c):04X}" for c in value)
            return f'"{"".join(safe)}"'
        case list() | tuple():
            return f"[{', '.join(map(_value, value))}]"
        case dict():
            return f"{{ {', '.join(toml_pairs(value))} }}"
        case _:
            return repr(value).lower().removesuffix(".0")
