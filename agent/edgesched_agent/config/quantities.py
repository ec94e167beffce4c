"""Sizes and durations, as users type and read them."""

import re

from edgesched._text import duration_text, quoted

_AMOUNT = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*([a-z]*)\s*", re.IGNORECASE)
SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
TIME_UNITS = {  # as the titles of columns have them
    word: seconds
    for words, seconds in (
        ("ms millis milliseconds", 0.001),
        ("s sec secs second seconds", 1.0),
        ("min mins minute minutes", 60.0),
        ("h hr hrs hour hours", 3600.0),
        ("d day days", 86400.0),
    )
    for word in words.split()
}


def parse_size(text: str) -> int:
    match = _AMOUNT.fullmatch(text)
    if not match or match[2].lower() not in SIZE_UNITS:
        raise ValueError(f"{quoted(text)} is not a size such as 500MiB or 2GiB")
    if (size_bytes := int(float(match[1]) * SIZE_UNITS[match[2].lower()])) >= 2**62:
        raise ValueError(f"{quoted(text)} is larger than any disk")
    return size_bytes


def parse_duration(text: str, *, may_be_zero: bool = False) -> float:
    match = _AMOUNT.fullmatch(text)
    if not match or match[2].lower() not in _SECONDS:
        raise ValueError(f"{quoted(text)} is not a duration such as 30s, 15m, 12h or 7d")
    if (seconds := float(match[1]) * _SECONDS[match[2].lower()]) > 1e12 or not (seconds or may_be_zero):
        raise ValueError(f"{quoted(text)} must be above 0 and at most 1e12 seconds")
    return seconds


def ms_text(ms: float) -> str:
    if ms >= 10_000:
        return f"{ms / 1000:,.1f} s"
    return f"{ms:.{2 if ms < 10 else 1 if ms < 100 else 0}f} ms"


def counted_text(seconds: float) -> str:
    """Said beside counts that start again with each coordinator."""
    return f"counted since this coordinator took over, {duration_text(seconds)} ago"
