"""The vote that lets a durable task with no retries start at most once, whoever coordinates.

A task's voters are the nodes that hold the ledger when it is accepted. They are fixed in its record.

1. An attempt is sent only once a quorum of the voters has granted its claim, each on its own disk.
2. A voter grants one claim. It takes another in its place only if that says that the first attempt is over:
   it never started and never will, or it was preempted.

Any two quorums share a voter. So of any two attempts that were sent, one was over before the other was
granted. Nothing else is needed for safety: a coordinator may be stale, or one of several. How it learns that
an attempt is over is in `reconciler.py`.

A forgotten voter never votes again. If no majority is left, all the rest make a quorum, and if every voter is
forgotten, all the nodes of the mesh do. Two such quorums share a node too, whichever side was told to forget.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from edgesched._protocol.attempts import Voter, Voters
from edgesched._protocol.records import ETCD
from edgesched._protocol.wire import Claim, Vote, Voted
from edgesched_coordinator.effects import Emit, Send
from edgesched_coordinator.ledger.ledger import Ledger
from edgesched_coordinator.ledger.replication import HOLDERS
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.tasks.state import TaskState

_INHERITED = -1  # the serial of voters that are named after the task was accepted


def is_majority(voters: Voters, nodes: Collection[str]) -> bool:
    votes = 2 * sum(voter.node in nodes for voter in voters.members) + (voters.members[0].node in nodes)
    return votes > len(voters.members)


@dataclass(slots=True, eq=False)
class Poll:
    """One question to a task's voters, and their answers so far."""

    task: TaskState
    claim: Claim | None
    then: Callable[["Poll", float], None]
    awaited: set[str]
    grants: dict[str, Claim | None] = field(default_factory=dict)  # by voter
    problems: list[str] = field(default_factory=list)
    is_granted: bool = False

    def voters_for(self, number: int) -> set[str]:
        return {node for node, claim in self.grants.items() if claim and claim.attempt.number == number}


class Votes:
    def __init__(self, cluster: ClusterState, ledger: Ledger, emit: Emit) -> None:
        self._cluster, self._replication, self._emit = cluster, ledger.replication, emit
        self._earlier_holders = [name for name in cluster.first_holders if name != ETCD]
        self._numbers = count()
        self._polls: dict[int, Poll] = {}
        self._files: dict[str, str] = {}  # by node: the id of the file that keeps its votes
        self.named: set[str] = set()  # the nodes that have been any task's voters

    def appoint(self, task: TaskState) -> None:
        """For a task with no retries. With etcd, only one coordinator can record an attempt."""
        attempts, own = task.attempts, self._cluster.links.coordinator
        if not task.ledger.durable or self._replication.etcd_copies:
            attempts.voters = None
            return
        if attempts.voters is None and task.ledger.recovered:
            # It was accepted under etcd, or by a release with no votes. Each side must name the same ones.
            attempts.voters = Voters(_INHERITED, tuple(map(Voter, self._earlier_holders or [own])))
        elif attempts.voters is None:
            problems = self._replication.problems()
            names = [name for name in self._replication.holders if name not in problems] or [own]
            names = sorted(names, key=lambda name: name != own)[:HOLDERS]
            members = tuple(Voter(name, self._files.get(name, "")) for name in names)
            attempts.voters = Voters(int(task.queue.order[-1]), members)
        self.named.update(voter.node for voter in attempts.voters.members)
        self.strike_forgotten(task)

    def strike_forgotten(self, task: TaskState) -> bool:
        """For good, since another box may take the name. Returns whether that changed the task."""
        before, forgotten = task.attempts.voters, self._cluster.forgotten
        if before is None or not any(one.node in forgotten for one in before.members):
            return False
        members = [replace(one, forgotten=one.forgotten or one.node in forgotten) for one in before.members]
        task.attempts.voters = replace(before, members=tuple(members))
        return task.attempts.voters != before

    def is_quorum(self, voters: Voters, nodes: Collection[str]) -> bool:
        """A majority; or all that remain, once an operator has forgotten so many that none can be had."""
        own = [one.node for one in voters.members if not one.forgotten]
        if is_majority(voters, [node for node in own if node in nodes]):
            return True
        # One that has only lost its votes still counts: nobody has said that it granted nothing.
        rest = own or self._cluster.nodes
        return bool(rest) and not is_majority(voters, own) and all(node in nodes for node in rest)

    def absent(self, voters: Voters) -> list[str] | None:
        """None if a quorum is up. Otherwise those to wait for: none, if they have lost their votes."""
        remaining, present = self._remaining(voters), self._present(voters)
        if self.is_quorum(voters, present):
            return None
        return [node for node in remaining if node not in present] * self.is_quorum(voters, remaining)

    def may_have_granted(self, poll: Poll, number: int) -> bool:
        """Whether a quorum may hold that attempt's claim, counting each voter that has not denied it."""
        voters = poll.task.attempts.voters
        assert voters is not None
        deniers = poll.grants.keys() - poll.voters_for(number)
        # A smaller quorum stands in only for a majority that is gone, and so cannot deny it.
        others = [one.node for one in voters.members if one.forgotten or one.node not in deniers]
        return is_majority(voters, others)

    def ask(
        self, task: TaskState, claim: Claim | None, then: Callable[[Poll, float], None], now: float
    ) -> None:
        """Calls back once a quorum has granted the claim, or every voter that is up has answered."""
        voters = task.attempts.voters
        assert voters is not None
        number, present = next(self._numbers), self._present(voters)
        self._polls[number] = Poll(task, claim, then, set(present))
        for voter in present.values():
            vote = Vote(number, voter.file_id, task.service.name, task.ledger.fingerprint, claim)
            self._emit(Send(voter.node, vote))
        self._count([number], now)

    def voted(self, node: str, answer: Voted, now: float) -> None:
        self._files[node] = answer.file_id
        if (poll := self._polls.get(answer.number)) and node in poll.awaited:
            poll.awaited.remove(node)
            if answer.problem:
                poll.problems.append(f"{node} cannot vote: {answer.problem}")
            else:
                poll.grants[node] = answer.granted
            self._count([answer.number], now)

    def joined(self, node: str, file_id: str) -> None:
        self._files[node] = file_id

    def left(self, node: str, now: float) -> None:
        for poll in self._polls.values():
            poll.awaited.discard(node)
        self._count(list(self._polls), now)

    def _count(self, numbers: Iterable[int], now: float) -> None:
        for number in numbers:
            poll = self._polls[number]
            if poll.claim and (voters := poll.task.attempts.voters):
                poll.is_granted = self.is_quorum(voters, poll.voters_for(poll.claim.attempt.number))
            if poll.is_granted or not poll.awaited:
                del self._polls[number]
                poll.then(poll, now)

    def _remaining(self, voters: Voters) -> dict[str, Voter]:
        """A node with another file cannot say what it granted, so it never votes on the task again."""
        if all(one.forgotten for one in voters.members):
            return {name: Voter(name) for name in sorted(self._cluster.nodes)}
        return {
            one.node: one
            for one in voters.members
            if not one.forgotten and (not one.file_id or self._files.get(one.node, "") in ("", one.file_id))
        }

    def _present(self, voters: Voters) -> dict[str, Voter]:
        nodes = self._cluster.nodes
        return {
            name: one for name, one in self._remaining(voters).items() if name in nodes and nodes[name].up
        }
