"""What the coordinator asks its agent to do."""

from msgspec import Struct

from edgesched._task import Report
from edgesched._wire import Message


class Send(Struct, frozen=True):
    node: str
    message: Message


class Announce(Struct, frozen=True):
    """A service may now be told this: that its task is accepted, has ended, or is rejected after all."""

    service: str
    report: Report


class Appointed(Struct, frozen=True):
    """These nodes may hold the ledger. Record that, so that the next coordinator waits for them."""

    holders: tuple[str, ...]


Effect = Send | Announce | Appointed
