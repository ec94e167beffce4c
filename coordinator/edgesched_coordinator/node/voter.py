"""A member's part in the vote on which attempt of a task may start. `lifecycle/votes.py` has the argument."""

from collections.abc import Sequence

from msgspec import Struct

from edgesched._protocol.attempts import Fate
from edgesched._protocol.wire import Claim, Vote, Voted
from edgesched._spec import limits


class CastVotes(Struct, frozen=True):
    """`answer` each in turn, and sync what is granted to disk. Then call `cast`."""

    votes: Sequence[Vote]


def answer(vote: Vote, file_id: str, held: Claim | None, held_s: float) -> Voted:
    """`held` is what it has granted for the task, `held_s` ago; for ever, if that was before it restarted."""
    if vote.file_id not in ("", file_id):
        return failures([vote], file_id, "it has lost its earlier votes")[0]
    if vote.claim and (held is None or _gives_way(held, held_s, vote.claim)):
        return Voted(vote.number, file_id, vote.claim)
    return Voted(vote.number, file_id, held)


def failures(votes: Sequence[Vote], file_id: str, cause: str) -> list[Voted]:
    return [Voted(vote.number, file_id, problem=cause) for vote in votes]


def _gives_way(held: Claim, held_s: float, claim: Claim) -> bool:
    # An id is free again only long after its task has ended. Sooner, both sides of a split have taken it.
    if held.attempt.serial != claim.attempt.serial and held_s > limits.RETENTION_S / 2:
        return True
    return any(one.number == held.attempt.number and one.fate >= Fate.PREEMPTED for one in claim.earlier)


class VoteQueue:
    """Gives the disk one job at a time, so that the votes that come meanwhile share a sync."""

    def __init__(self) -> None:
        self._is_casting = False
        self._waiting: list[Vote] = []

    def received(self, vote: Vote) -> list[CastVotes]:
        self._waiting.append(vote)
        return [] if self._is_casting else self._next()

    def cast(self, answers: Sequence[Voted]) -> list[Voted | CastVotes]:
        return [*answers, *self._next()]

    def _next(self) -> list[CastVotes]:
        votes, self._waiting = self._waiting, []
        self._is_casting = bool(votes)
        return [CastVotes(votes)] if votes else []
