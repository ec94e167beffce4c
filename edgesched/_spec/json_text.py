"""JSON text with bare NaN and Infinity, which Python writes and a strict parser refuses."""

import math
from collections.abc import Iterator
from typing import Any

import msgspec

from edgesched._spec.limits import KIB

_SLICE_BYTES = 128 * KIB  # a thread spares the loop only if no single call holds the interpreter for long
# These are well-formed, and far beyond any float, so they pass the parser and mean nothing else.
_NAN, _INFINITY = "9.0e+77701", "9.0e+77702"
_STAND_INS = {_NAN: math.nan, _INFINITY: math.inf, f"-{_INFINITY}": -math.inf}


def has_not_finite(text: bytes) -> bool:
    return b"NaN" in text or b"Infinity" in text


def quote_not_finite(text: bytes) -> bytes:
    """For a text in which they can only be elements of arrays, whose strings are numbers too."""
    return _replaced(text, {b"NaN": b'"NaN"', b"Infinity": b'"Infinity"', b'-"Infinity': b'"-Infinity'})


def mask_not_finite(text: bytes) -> bytes:
    """For a text in which they must stay apart from strings. `decode_masked` gives them back."""
    return _replaced(text, {b"NaN": f"{_NAN} ".encode(), b"Infinity": f"{_INFINITY} ".encode()})


def decode_masked(text: bytes) -> Any:
    """Raises ValueError for a number that no float can hold."""
    return _MASKED.decode(text)


def finite_float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"the number {text[:40]} is too large for any type")
    return number


_MASKED = msgspec.json.Decoder(float_hook=lambda text: _STAND_INS.get(text) or finite_float(text))


def whole_numbers(value: Any) -> Any:
    """A number or a list, with 4.0 as 4: JSON has one type of number, and its Schema calls both integers."""

    def whole(number: Any) -> Any:
        return (
            int(number) if type(number) is float and abs(number) < 2**63 and number.is_integer() else number
        )

    return list(map(whole, value)) if type(value) is list else whole(value)


def _replaced(text: bytes, words: dict[bytes, bytes]) -> bytes:
    result = bytearray()
    for outside, string in by_strings(text):
        start = 0
        while start < len(outside):
            part = outside[start : (start := slice_end(outside, start) + 1)]
            for old, new in words.items():
                part = part.replace(old, new)
            result += part
        result += string
    return bytes(result)


def slice_end(text: bytes, start: int) -> int:
    comma = text.find(b",", start + _SLICE_BYTES)
    return len(text) if comma < 0 else comma


def by_strings(text: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each string, in its quotes, with what comes before it. The last is empty."""
    masked = text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text
    at = 0
    while (start := masked.find(b'"', at)) >= 0 and (end := masked.find(b'"', start + 1)) >= 0:
        yield text[at:start], text[start : end + 1]
        at = end + 1
    yield text[at:], b""
