"""Exit codes, and the errors that end a command with one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from edgesched._errors import Code

FAILED = 1
BAD_INPUT = 2
UNREACHABLE = 3


class Failed(Exception):
    """The message says what went wrong, and what to do."""

    def __init__(self, message: str, exit_code: int = FAILED) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class BadInput(Failed):
    def __init__(self, message: str) -> None:
        super().__init__(message, BAD_INPUT)


@contextmanager
def errors_in(place: object, kind: Callable[[str], Exception] = BadInput) -> Iterator[None]:
    """Raises a ValueError again as `kind`, with the file, key or flag that it is about in front."""
    try:
        yield
    except ValueError as error:
        raise kind(f"{place}: {error}" if place else str(error)) from None


def for_refusal(code: Code) -> int:
    return BAD_INPUT if code in ("invalid", "too_large", "conflict") else FAILED
