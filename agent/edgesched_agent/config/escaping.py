"""Makes other people's text safe to show: a terminal obeys control characters, and logs get shared."""

import re
import sys

# C0 and C1 controls, line separators, the overrides that reorder a line, and lone surrogates.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SECRET = re.compile(r"(edgesched-(?:token|credential)-\d+\.)[\w.-]{8,}", re.IGNORECASE)


def printable(text: str) -> str:
    """One line, with control characters spelled out."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_lines(text: str) -> str:
    """As `printable`, but a build log or a traceback keeps its lines."""
    lines = text.replace("\r\n", "\n").rstrip("\n").split("\n")
    return "\n".join(printable(line.expandtabs(4)) for line in lines)


def without_secrets(message: str) -> str:
    """For errors that quote their input, which may be a token typed in the wrong place."""
    return _SECRET.sub(r"\1...", message)


def say(line: str) -> None:
    """Prints a line of a command's result, on stdout."""
    print(printable(line), flush=True)


def remark(line: str) -> None:
    """Prints a line that is no part of the result, on stderr."""
    print(printable(line), file=sys.stderr, flush=True)
