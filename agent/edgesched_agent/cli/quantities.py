"""Sizes and durations, as users type and read them."""

import re

from edgesched._text import duration_text, quoted

_AMOUNT = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*([a-z]*)\s*", re.IGNORECASE)
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def parse_size(text: str) -> int:
    match = _AMOUNT.fullmatch(text)
    if not match or match[2].lower() not in _BYTES:
        raise ValueError(f"{quoted(text)} is not a size such as 500MiB or 2GiB")
    if (size_bytes := int(float(match[1]) * _BYTES[match[2].lower()])) >= 2**62:
        raise ValueError(f"{quoted(text)} is larger than any disk")
    return size_bytes


def parse_duration(text: str) -> float:
    match = _AMOUNT.fullmatch(text)
    if not match or match[2].lower() not in _SECONDS:
        raise ValueError(f"{quoted(text)} is not a duration such as 30s, 15m, 12h or 7d")
    if not 0 < (seconds := float(match[1]) * _SECONDS[match[2].lower()]) <= 1e12:
        raise ValueError(f"{quoted(text)} must be above 0 and at most 1e12 seconds")
    return seconds


def ms_text(ms: float) -> str:
    if ms >= 10_000:
        return f"{ms / 1000:,.1f} s"
    return f"{ms:.{2 if ms < 10 else 1 if ms < 100 else 0}f} ms"


def counted_text(seconds: float) -> str:
    """Said beside counts that start again with each coordinator."""
    return f"counted since this coordinator took over, {duration_text(seconds)} ago"
