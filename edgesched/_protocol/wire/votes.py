"""What a coordinator asks nodes about attempts: whether one may start, and whether one did."""

from msgspec import Struct

from edgesched._protocol.attempts import AttemptRecord, Fate
from edgesched._protocol.commands import AttemptHistory
from edgesched._protocol.wire.base import Message


class Claim(Struct, frozen=True, array_like=True):
    """An attempt that wants to start, and what its coordinator knew then. Voters store it."""

    attempt: AttemptRecord
    earlier: tuple[AttemptRecord, ...]
    history: AttemptHistory
    dispatches: int


class Vote(Message, frozen=True):
    """Asks a voter to grant a claim. With none, asks only which it has granted."""

    number: int
    file_id: str  # as in `Voter`
    service: str
    fingerprint: bytes  # of the task
    claim: Claim | None


class Voted(Message, frozen=True):
    """Sent once the grant is synced to disk."""

    number: int
    file_id: str
    granted: Claim | None = None  # the one that was asked for, or its rival
    problem: str | None = None  # why it cannot vote


class Fence(Message, frozen=True):
    """Asks what became of an attempt that was meant for an earlier link.

    A node has one link at a time, and an attempt is sent over no other. So the answer holds for good.
    One that is still on the node is answered for when it ends, since it may yet turn out not to have begun.
    """

    attempt: int


class Fenced(Message, frozen=True):
    attempt: int
    fate: Fate


class Unstarted(Message, frozen=True):
    """An attempt was stopped before it began. Its task's result may have counted it."""

    service: str
    id: str
    fingerprint: bytes
    attempt: int
