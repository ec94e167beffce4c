"""What the coordinator asks its agent to do."""

from msgspec import Struct

from edgesched._protocol.records import Value
from edgesched._protocol.wire import Message
from edgesched._spec.task import Report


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


class Publish(Struct, frozen=True):
    """Record this on every node, for the next coordinator."""

    value: Value


Effect = Send | Broadcast | Announce | Publish
