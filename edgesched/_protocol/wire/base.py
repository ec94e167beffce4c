"""What every connection uses, and the classes that the other messages derive from."""

from typing import Annotated

from msgspec import Meta, Raw, Struct

from edgesched._errors import Failure

PROTOCOL = 2
Addresses = tuple[str, ...]
Count = Annotated[int, Meta(ge=0, le=2**62)]


class Tagged(Struct, frozen=True, array_like=True, tag=True):
    pass


class Message(Tagged, frozen=True):
    """A frame of its own."""


class Opening(Tagged, frozen=True):
    """Sent inside the `Hello` that opens a connection, to say what that is for."""


class Hello(Message, frozen=True):
    """This and `Refused` never change, so that any two releases can tell that they differ."""

    protocol: int
    version: str
    opening: Raw


class Refused(Message, frozen=True):
    failure: Failure


class Ping(Message, frozen=True):
    number: int


class Pong(Message, frozen=True):
    number: int


class Moved(Message, frozen=True):
    """This agent is not the coordinator. It is at these addresses, if any is known."""

    addresses: Addresses


class Ready(Message, frozen=True):
    """The other side may go on."""
