"""The coordinator and the nodes that have part of the ledger: offers, commits and queries of results."""

from typing import Annotated

from msgspec import Meta, Struct, field

from edgesched._protocol.wire.base import Message, Tagged

SEGMENT_BITS = 10  # results whose numbers differ only in these are a segment, and expire together
ANY_SERVICE = ""
# The results that a node has of one segment: the first so many, or else a bitmap, little endian.
Held = int | bytes


class Row(Struct, frozen=True, array_like=True, gc=False):
    """One task in the ledger. Of two rows of a task, the one with the greater rank wins."""

    service: str
    id: str
    rank: Annotated[bytes, Meta(min_length=1)]
    age_s: float  # since it ended, or else since it was submitted: clocks differ, durations do not
    body: bytes
    # The rest is for a result. Under its number, which no other has, it never changes.
    number: int = 0
    payload: tuple[bytes, ...] | None = ()  # outputs that are stored apart. None: they were not asked for
    is_read: bool = False  # so its payload may be dropped, which leaves ()

    @property
    def size_bytes(self) -> int:
        return len(self.body) + sum(map(len, self.payload)) if self.payload else len(self.body)


class Offer(Message, frozen=True):
    """A page of the rows that have no number. A node offers all on each link, a page for each `More`."""

    rows: tuple[Row, ...]
    last: bool
    has_results: bool = False


class More(Message, frozen=True):
    """Asks for the next `Offer`."""


class Commit(Message, frozen=True):
    number: int
    rows: tuple[Row, ...]  # a result takes the place of its task's unfinished row, and of no other result
    drops: tuple[tuple[str, str], ...]  # (service, id), of unfinished rows
    copies: tuple[Row, ...] = ()  # results that the node lacks. They take the place of nothing
    read: tuple[tuple[str, str], ...] = ()  # tasks whose results their service has now read


class Committed(Message, frozen=True):
    """Sent once the commit is synced to disk, or has failed."""

    number: int
    problem: str | None = None
    full: tuple[str, ...] = ()  # the services whose results have used up their room on this node
    clashes: tuple[tuple[str, str], ...] = ()  # tasks of which one of the `copies` is a second result


class Release(Message, frozen=True):
    """The holders have all that this node has, so it may empty its ledger."""


class Released(Message, frozen=True):
    problem: str | None = None


class ByKey(Tagged, frozen=True):
    """Every result of these tasks. A key's service may be `ANY_SERVICE`."""

    keys: tuple[tuple[str, str], ...]
    whole: bool  # with their payloads


class ByNumber(Tagged, frozen=True):
    """These results, whole."""

    numbers: tuple[int, ...]


class Latest(Tagged, frozen=True):
    """The keys of the newest results of a service, or of any."""

    service: str
    limit: int
    failed: bool  # only of those that failed


class Survey(Tagged, frozen=True):
    """Which results the node has."""


Question = ByKey | ByNumber | Latest | Survey


class Query(Message, frozen=True):
    number: int
    question: Question


class Found(Message, frozen=True):
    number: int
    problem: str | None = None
    rows: tuple[Row, ...] = ()
    answered: int = 0  # how many of the keys or numbers, from the first: the rows of more would be too large
    keys: tuple[tuple[str, str], ...] = ()
    segments: dict[int, Held] = field(default_factory=dict)
