"""A member's part in replicating the ledger: it offers its rows, stores more, and looks up results.

A holder serves one link, and gives the disk one job at a time. Where the rows must be offered again, it ends
that link.
"""

import math
from collections import deque
from collections.abc import Sequence

from msgspec import Struct

from edgesched._protocol.wire import Commit, Committed, Found, More, Offer, Query, Release, Released, Row

_REOPEN_S = 5.0
_TIDY_S = 60.0


class ReadPage(Struct, frozen=True):
    """Read the rows from here on, then call `read`, `failed` or `damaged`."""

    start: int


class Write(Struct, frozen=True):
    """Sync this to disk, then call `written`, `failed` or `damaged`."""

    request: Commit | Release


class Read(Struct, frozen=True):
    """Answer this from the results on disk, then call `found`, `failed` or `damaged`."""

    query: Query


class Tidy(Struct, frozen=True):
    """Drop some results whose time is up, then call `tidied`, `failed` or `damaged`."""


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


Request = More | Commit | Release | Query
DiskJob = ReadPage | Write | Read | Tidy | Reopen
Effect = DiskJob | Unreadable | Unwritable | Disconnect | Offer | Committed | Released | Found


class LedgerHolder:
    def __init__(self) -> None:
        self.waiting: deque[Request | Tidy] = deque()
        self._serving: Request | Tidy | None = None
        self._next_page: int | None = 0  # None once every row has been offered
        self._reopen_at = math.inf  # finite while the ledger cannot be read
        self._tidy_at: float | None = None
        self._write_problem: str | None = None

    def received(self, request: Request | Tidy) -> list[Effect]:
        self.waiting.append(request)
        return [] if self._serving else self._serve_next()

    def beat(self, now: float) -> list[Effect]:
        if self._tidy_at is None:
            self._tidy_at = now + _TIDY_S
        if self._reopen_at < math.inf:
            return self.received(More()) if now >= self._reopen_at and not self._serving else []
        if now < self._tidy_at or Tidy() in (self._serving, *self.waiting):
            return []
        self._tidy_at = now + _TIDY_S
        return self.received(Tidy())

    def read(self, rows: Sequence[Row], next_page: int | None, has_results: bool) -> list[Effect]:
        self._next_page = next_page
        return [Offer(tuple(rows), next_page is None, has_results), *self._serve_next()]

    def written(self, answer: Committed | Released) -> list[Effect]:
        return [*self._note_writes(None), answer, *self._serve_next()]

    def found(self, found: Found) -> list[Effect]:
        return [found, *self._serve_next()]

    def tidied(self, may_be_more: bool) -> list[Effect]:
        if may_be_more:
            self._tidy_at = -math.inf
        return self._serve_next()

    def failed(self, cause: str, now: float) -> list[Effect]:
        if isinstance(self._serving, Query | Tidy):
            return self._refuse(f"cannot read its ledger: {cause}")
        if self._next_page is None:
            problem = f"cannot write its ledger: {cause}"
            return self._note_writes(problem) + self._refuse(problem)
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
        return [Unreadable(problem), *self._refuse(problem)]

    def _note_writes(self, problem: str | None) -> list[Effect]:
        before, self._write_problem = self._write_problem, problem
        return [Unwritable(problem)] if problem != before else []

    def _refuse(self, problem: str) -> list[Effect]:
        match self._serving:
            case Commit(number):
                return [Committed(number, problem), *self._serve_next()]
            case Release():
                return [Released(problem), *self._serve_next()]
            case Query(number):
                return [Found(number, problem), *self._serve_next()]
        return self._serve_next()

    def _serve_next(self) -> list[Effect]:
        request = self._serving = self.waiting.popleft() if self.waiting else None
        if request is None:
            return []
        if self._reopen_at < math.inf:
            return [Reopen()]
        if isinstance(request, Query):
            return [Read(request)]
        if isinstance(request, Tidy):
            return [request]
        if self._next_page is not None:  # no commit comes during the offer
            return [ReadPage(self._next_page)]
        return self._serve_next() if isinstance(request, More) else [Write(request)]
