"""The command line and each node, in replacing the token. It calls with its own node's certificate."""

from edgesched._keys import Keys
from edgesched._protocol.records import Record
from edgesched._protocol.wire.base import Message, Opening


class GetRoster(Opening, frozen=True):
    """Answered with a `Roster`, also by a node that has no coordinator."""


class Roster(Message, frozen=True):
    records: tuple[Record, ...]
    pins: dict[str, Keys]  # by node


class OfferToken(Opening, frozen=True):
    """Answered with `TokenStored`. Then `Ready` has the node switch, and it says `Ready` once it has.

    While this connection lasts, the node refuses other offers, unless they are forced.
    """

    token: str
    trusted: tuple[str, ...]  # the keys of all who get it
    forced: bool = False

    def __repr__(self) -> str:
        return "OfferToken()"


class TokenStored(Message, frozen=True):
    coordinates: bool
