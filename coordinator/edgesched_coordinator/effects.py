"""All that the scheduler asks its agent to do. Effects are carried out in the order given."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from edgesched._errors import TaskError
from edgesched._protocol.records import Value
from edgesched._protocol.wire import Message
from edgesched._spec.task import Report
from edgesched_coordinator.events import Request


class Send(Struct, frozen=True):
    node: str
    message: Message


class Broadcast(Struct, frozen=True):
    """Send this to every member and every client."""

    message: Message


class Announce(Struct, frozen=True):
    """A service may now be told this: that its task is accepted, has ended, or is rejected after all."""

    service: str
    report: Report


class Answer(Struct, frozen=True):
    """Give this to whoever made the request. With an `error`, the request is refused."""

    request: Request[Any]
    value: Any = None
    error: TaskError | None = None


class Publish(Struct, frozen=True):
    """Record this on every node, for the next coordinator."""

    value: Value


class Open(Struct, frozen=True):
    """Tasks have been recovered from the ledger, so clients may now be served."""


Effect = Send | Broadcast | Announce | Answer | Publish | Open
Emit = Callable[[Effect], None]
