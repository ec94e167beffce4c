"""A member's part in replicating the ledger: it offers its rows to a new coordinator, then stores more.

A holder serves one link, and gives the disk one job at a time. Where the rows must be offered again, it ends
that link.
"""

import math
from collections import deque
from collections.abc import Sequence

from msgspec import Struct

from edgesched._protocol.wire import Commit, Committed, More, Offer, Release, Row

_REOPEN_S = 5.0


class ReadPage(Struct, frozen=True):
    """Read the rows from here on, then call `read`, `failed` or `damaged`."""

    start: int


class Write(Struct, frozen=True):
    """Sync this to disk, then call `written`, `failed` or `damaged`."""

    request: Commit | Release


class Reopen(Struct, frozen=True):
    """Try to open the ledger, then call `reopened`."""


class Unreadable(Struct, frozen=True):
    """Show this among the node's warnings. None takes it back."""

    problem: str | None


class Unwritable(Struct, frozen=True):
    """Log that writes have begun to fail for this reason. None says that they succeed again."""

    problem: str | None


class Disconnect(Struct, frozen=True):
    """End the link to the coordinator."""

    reason: str


DiskJob = ReadPage | Write | Reopen
Effect = DiskJob | Unreadable | Unwritable | Disconnect | Offer | Committed


class LedgerHolder:
    def __init__(self) -> None:
        self.waiting: deque[More | Commit | Release] = deque()  # one of each at most
        self._serving: More | Commit | Release | None = None
        self._next_page: int | None = 0  # None once every row has been offered
        self._reopen_at = math.inf  # finite while the ledger cannot be read
        self._write_problem: str | None = None

    def received(self, request: More | Commit | Release) -> list[Effect]:
        self.waiting.append(request)
        return [] if self._serving else self._serve_next()

    def beat(self, now: float) -> list[Effect]:
        return self.received(More()) if now >= self._reopen_at and not self._serving else []

    def read(self, rows: Sequence[Row], next_page: int | None) -> list[Effect]:
        self._next_page = next_page
        return [Offer(tuple(rows), last=next_page is None), *self._serve_next()]

    def written(self, problem: str | None = None) -> list[Effect]:
        effects: list[Effect] = [Unwritable(problem)] if problem != self._write_problem else []
        self._write_problem = problem
        return effects + self._answer(problem)

    def failed(self, cause: str, now: float) -> list[Effect]:
        if self._next_page is None:
            return self.written(f"cannot write its ledger: {cause}")
        # Rows that were not offered must not be overwritten, so this node stores none meanwhile.
        self._reopen_at = now + _REOPEN_S
        return [Offer((), last=True), Unreadable(f"cannot open its ledger: {cause}"), *self._serve_next()]

    def damaged(self) -> list[Effect]:
        """The file was replaced by what could be saved of it, which the coordinator must fill up."""
        return [Disconnect("this node's ledger was damaged")]

    def reopened(self, problem: str | None, now: float) -> list[Effect]:
        if problem is None:
            return [Unreadable(None), Disconnect("this node can read its ledger again")]
        self._reopen_at = now + _REOPEN_S
        return [Unreadable(problem), *self._answer(problem)]

    def _answer(self, problem: str | None) -> list[Effect]:
        if isinstance(self._serving, Commit):
            return [Committed(self._serving.number, problem), *self._serve_next()]
        return self._serve_next()

    def _serve_next(self) -> list[Effect]:
        request = self._serving = self.waiting.popleft() if self.waiting else None
        if request is None:
            return []
        if self._reopen_at < math.inf:
            return [Reopen()]
        if self._next_page is not None:  # whatever comes during the offer is taken for More
            return [ReadPage(self._next_page)]
        return self._serve_next() if isinstance(request, More) else [Write(request)]
