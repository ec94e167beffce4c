"""Finds out what became of the attempts that this coordinator does not see running, and what waits for that.

Only an attempt's node can say whether it started. While that node is away, or once it has restarted, the
voters may still show that it never had the votes to. Otherwise it may have started, and has spent a try.
"""

import math
from collections.abc import Callable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from edgesched._errors import Failure
from edgesched._protocol.attempts import AttemptRecord, Fate
from edgesched._protocol.wire import Fence, Fenced
from edgesched_coordinator.effects import Emit, Send
from edgesched_coordinator.ledger.ledger import Ledger
from edgesched_coordinator.lifecycle.votes import Poll, Votes
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.tasks.state import TaskState

LOST_AFTER_S = 60.0  # for a node to report an attempt, where no retry is left
_OFFER_PAUSE_S = 0.05


class Wait(Struct, frozen=True):
    """Until then, or until a node comes, goes or answers."""

    until: float
    reason: str


class Reconciler:
    def __init__(
        self,
        cluster: ClusterState,
        ledger: Ledger,
        votes: Votes,
        emit: Emit,
        wake: Callable[[TaskState], None],
    ) -> None:
        """`wake` has a task that waits reviewed again."""
        self._cluster, self._replication, self._votes = cluster, ledger.replication, votes
        self._emit, self._wake, self._holders = emit, wake, ledger.wait
        self._questions: dict[str, dict[int, tuple[TaskState, AttemptRecord]]] = {}  # by node and attempt

    def review(self, task: TaskState, now: float) -> Wait | Failure | None:
        """For a blocked task. None if neither its earlier attempts nor its voters keep it from starting."""
        attempts, doubts = task.attempts, task.attempts.in_doubt()
        self.ask_about(task)
        for record in doubts:
            if self._can_answer(record):
                return Wait(math.inf, f"waiting for {record.node} to say whether it ran it")
        if attempts.count > task.spec.retries:
            return self._without_a_try(task, now)
        if now < attempts.rerun_at and (away := [one for one in doubts if self._is_away(one)]):
            return _for_return(away[-1], attempts.rerun_at)
        if attempts.voters is None or (absent := self._votes.absent(attempts.voters)) is None:
            return None
        if absent:
            reason = f"waiting for {' or '.join(absent)}, where it may have started, since it has no retries"
            return Wait(math.inf, reason + _way_out(absent[0]))
        names = ", ".join(one.node for one in attempts.voters.members)
        gone = Failure("lost", f"it may have started: too many of its voters ({names}) have lost their votes")
        return self._for_offers(now) or self._for_holders(task, now) or gone

    def ask_about(self, task: TaskState) -> None:
        """Asks the node of each attempt in doubt, now or when it returns. Not of one that is made here."""
        current, planned = self._cluster.running.get(task), task.attempts.preassignment
        own = (current and current.number, planned and planned.number)
        for record in task.attempts.in_doubt():
            if record.number not in own:
                self.ask(task, record)

    def ask(self, task: TaskState, record: AttemptRecord) -> None:
        if self._can_answer(record) or self._is_away(record):
            questions = self._questions.setdefault(record.node, {})
            if record.number not in questions and self._can_answer(record):
                self._emit(Send(record.node, Fence(record.number)))
            questions[record.number] = (task, record)

    def answered(self, node: str, answer: Fenced) -> tuple[TaskState, AttemptRecord] | None:
        """The task, and what is now known of its attempt. None if the node has since said that it runs."""
        if (question := self._questions.get(node, {}).pop(answer.attempt, None)) is None:
            return None
        task, record = question
        current = self._cluster.running.get(task)
        return (
            None if current and current.number == record.number else (task, replace(record, fate=answer.fate))
        )

    def node_changed(self, name: str) -> None:
        """It has joined, or is forgotten."""
        for number, (task, record) in self._questions.pop(name, {}).items():
            if self._can_answer(record):
                self._questions.setdefault(name, {})[number] = (task, record)
                self._emit(Send(name, Fence(number)))

    def _without_a_try(self, task: TaskState, now: float) -> Wait | Failure | None:
        """Its last try may have been spent, and no result is known."""
        attempts, lost_at = task.attempts, task.attempts.missed_at + LOST_AFTER_S
        unknown = [one for one in attempts.records if Fate.SENT <= one.fate <= Fate.STOPPED]
        if now < lost_at and (
            away := [one for one in unknown if one.fate == Fate.SENT and self._is_away(one)]
        ):
            return _for_return(away[-1], lost_at)
        if wait := self._for_offers(now):
            return wait
        if not unknown:  # the sides of a split have each spent some
            return Failure("crashed", f"each of its {attempts.count} tries failed")
        if attempts.voters and attempts.poll == "due":
            attempts.poll, dead = "open", {one.number for one in unknown if not self._is_away(one)}
            self._votes.ask(task, None, partial(self._polled, dead), now)
            return self.review(task, now)
        if attempts.poll == "open":
            return Wait(math.inf, "waiting for the nodes that hold its record to say whether it started")
        last = max(reversed(unknown), key=lambda one: one.fate > Fate.SENT)
        # A node forgets an attempt only once some coordinator has recorded its end.
        if last.fate > Fate.SENT and task.ledger.durable:
            unheard = self._cluster.down() if attempts.voters and self._can_answer(last) else []
            if now < lost_at or unheard:
                reason = f"waiting for its result: it ran on {last.node}, under another coordinator"
                return Wait(math.inf, reason + _way_out(unheard[0])) if unheard else Wait(lost_at, reason)
        if last.fate == Fate.STOPPED:
            return Failure("cancelled", f"it was stopped on {last.node}, by a coordinator that was then lost")
        return self._for_holders(task, now) or Failure("lost", f"the node {last.node} was lost while it ran")

    def _polled(self, dead: set[int], poll: Poll, now: float) -> None:
        """`dead` are the attempts that could no longer start when the voters were asked."""
        attempts, is_news = poll.task.attempts, False
        if poll.task.report or attempts.voters is None:
            return
        for claim in filter(None, poll.grants.values()):
            if claim.attempt.serial == attempts.voters.serial:
                is_ahead = self._votes.may_have_granted(poll, claim.attempt.number)
                is_news |= is_ahead and attempts.merge([claim.attempt])
                over = [one for one in claim.earlier if one.fate > Fate.SENT]
                is_news |= attempts.merge(over, claim.history, claim.dispatches)
        for record in attempts.in_doubt():
            is_theirs = record.serial == attempts.voters.serial and not self._can_answer(record)
            if is_theirs and not self._votes.may_have_granted(poll, record.number):
                attempts.set_fate(record.number, Fate.UNSTARTED if record.number in dead else Fate.PLANNED)
        attempts.poll = "done" if attempts.count and not is_news else "due"
        if is_news:
            attempts.missed_at = now
        self._wake(poll.task)

    def _for_offers(self, now: float) -> Wait | None:
        if not self._replication.offering:
            return None
        return Wait(now + _OFFER_PAUSE_S, "waiting for the nodes to say whether it has ended")

    def _for_holders(self, task: TaskState, now: float) -> Wait | None:
        """One that is away may have its result, or know that it never started."""
        lost_at, missing = task.attempts.missed_at + LOST_AFTER_S, self._holders.missing(now)
        away = sorted(missing - self._cluster.forgotten)
        if not (away and now < lost_at and task.ledger.durable):
            return None
        return Wait(lost_at, f"waiting for {' or '.join(away)}, which may know what became of it")

    def _can_answer(self, record: AttemptRecord) -> bool:
        node = self._cluster.nodes.get(record.node)
        return node is not None and node.up and node.profile.boot == record.boot

    def _is_away(self, record: AttemptRecord) -> bool:
        node = self._cluster.nodes.get(record.node)
        return not (node and node.up) and record.node not in self._cluster.forgotten


def _for_return(record: AttemptRecord, until: float) -> Wait:
    return Wait(until, f"waiting for {record.node}, which was running it, to come back")


def _way_out(node: str) -> str:
    return f"; if {node} is gone for good, `edgesched forget {node}` ends the wait"
