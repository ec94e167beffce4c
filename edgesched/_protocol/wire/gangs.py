"""The members of a multi-node job, and its rank 0."""

from msgspec import Struct

from edgesched._protocol.commands import Checkpoint
from edgesched._protocol.wire.base import Message, Opening
from edgesched._protocol.wire.blobs import Holder, Source


class Launch(Struct, frozen=True):
    """One member's part in a command. All members have one attempt number, and only rank 0 reports."""

    rank: int
    members: tuple[Holder, ...]  # by rank
    ordinal: int  # of the attempt, from 1
    checkpoint: Source | None = None
    saved: Checkpoint | None = None  # which one that is
    fell_back: bool = False  # a newer one was lost before it was copied


class JoinGang(Opening, frozen=True, tag="Muster"):
    """A member of a gang reports to rank 0, and says `Ready` when it is. `Begin` comes once all are.

    Rank 0 may send `Stop`, and the member says `Finished` when its processes have ended. If the gang is to
    run again, rank 0 then says `Ready`, for a second `Finished` with the checkpoint. `Preempt` is a `Stop`
    with a grace time of its own. If the link ends, both stop.
    """

    attempt: int
    rank: int


class Begin(Message, frozen=True):
    master_address: str
    master_port: int
