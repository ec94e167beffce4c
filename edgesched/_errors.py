"""What goes wrong, as a value for the wire and as exceptions."""

from typing import Literal

from msgspec import Struct

Code = Literal[
    "invalid",
    "forbidden",
    "conflict",
    "too_large",
    "overloaded",
    "unplaceable",
    "build_failed",
    "crashed",
    "raised",
    "exited",
    "timeout",
    "deadline_missed",
    "cancelled",
    "preempted",
    "lost",
    "data_lost",
    "dependency_failed",
    "not_found",
    "expired",
]

_RETRYABLE = frozenset({"overloaded", "lost"})


class Failure(Struct, frozen=True):
    code: Code
    message: str

    @property
    def retryable(self) -> bool:
        """Whether the same request may succeed later, unchanged."""
        return self.code in _RETRYABLE


STOPPED = Failure("cancelled", "the attempt was stopped")


class TaskError(Exception):
    """The mesh refused or failed a task, or a request about tasks, data or services."""

    def __init__(self, code: Code, message: str, *, exit_code: int | None = None) -> None:
        super().__init__(code, message)
        self.exit_code = exit_code  # of a command that ran
        self.code = code
        self.message = message

    @property
    def retryable(self) -> bool:
        return self.code in _RETRYABLE

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class Unreachable(ConnectionError):
    """No agent of the mesh answered, or none accepts this credential."""


def failure_of(error: TaskError) -> Failure:
    return Failure(error.code, error.message)


def error_of(failure: Failure, exit_code: int | None = None) -> TaskError:
    return TaskError(failure.code, failure.message, exit_code=exit_code)
