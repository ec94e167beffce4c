"""Where a task has been sent, by this coordinator and by others, so that one with no retry starts once."""

from dataclasses import dataclass

Mark = tuple[str, int]  # names one attempt on one node: the node's boot, and the attempt's number


@dataclass(slots=True)
class DispatchHistory:
    node: str | None = None  # of the last attempt, until that is known to be over
    mark: Mark | None = None  # of that attempt. None if no one node could vouch that it never started
    _rivals: tuple[tuple[str, Mark | None], ...] = ()  # where other coordinators have sent the task
    _given_up_at: float | None = None
    # A row tells of no rival if it has no more dispatches than this, or one of these marks.
    _old_dispatches: int = 0
    _known: frozenset[Mark] = frozenset()

    @classmethod
    def from_row(cls, node: str | None, mark: Mark | None, dispatches: int) -> "DispatchHistory":
        """As a row has it. With no node, all those dispatches are over."""
        if node is None:
            return cls(_old_dispatches=dispatches)
        # Two coordinators may each have made the last dispatch, to different nodes.
        return cls(node, mark, _old_dispatches=dispatches - 1, _known=frozenset([mark] if mark else ()))

    @property
    def rival(self) -> str | None:
        """The node of the last that was heard of."""
        return self._rivals[-1][0] if self._rivals else None

    def note(self, node: str, mark: Mark, *, only_once: bool) -> None:
        """This coordinator has made or adopted an attempt."""
        self.node, self.mark, self._given_up_at = node, mark, None
        if only_once:
            self._known |= {mark}
            self._rivals = tuple([one for one in self._rivals if one not in ((node, mark), (node, None))])

    def close(self) -> None:
        """The last attempt is over."""
        self.node = self.mark = None

    def awaited_until(self, boot: str, latest: float) -> float:
        """How long to wait for a row that tells of the last attempt's end, when its node is up without it.

        A node that has not restarted forgets an attempt only once some coordinator has recorded its end.
        """
        if self.mark is None or self.mark[0] != boot:
            return 0.0
        self._given_up_at = self._given_up_at or latest
        return self._given_up_at

    def compare(self, theirs: "DispatchHistory", dispatches: int) -> None:
        """With another row's, which has so many dispatches. Even a lesser one may tell of a start."""
        if theirs.node and theirs.mark not in self._known and dispatches > self._old_dispatches:
            rival = (theirs.node, theirs.mark)
            self._rivals = (*(one for one in self._rivals if one != rival), rival)

    def follow_rival(self) -> str:
        """Takes its attempt for the task's last, and returns its node."""
        self.node, self.mark = self._rivals[-1][0], None
        return self.node
