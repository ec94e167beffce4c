"""Starts and stops attempts. One is sent to its nodes only once the ledger has it."""

from collections.abc import Callable, Sequence

from edgesched._protocol.commands import AttemptNodes
from edgesched._protocol.wire import Preempt, Stop
from edgesched_coordinator.data.prefetch import PrefetchHints
from edgesched_coordinator.effects import Effect, Send
from edgesched_coordinator.fairshare.allocator import Allocator, Place
from edgesched_coordinator.fairshare.priorities import Priorities
from edgesched_coordinator.ledger.replication import OnSafe
from edgesched_coordinator.lifecycle.assignment import assignments
from edgesched_coordinator.placement.placement import Placement
from edgesched_coordinator.placement.score import busy_ms
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Attempt, Slot, command_ms
from edgesched_coordinator.tasks.preassignment import Preassignment, usable_preassignment
from edgesched_coordinator.tasks.state import TaskState


class Dispatcher:
    def __init__(
        self,
        cluster: ClusterState,
        priorities: Priorities,
        emit: Callable[[Effect], None],
        next_number: Callable[[], int],
        may_start: Callable[[TaskState, Slot, float], bool],
        once_recorded: Callable[[TaskState, OnSafe], None],
    ) -> None:
        """`may_start` has the last word on a task that has been given a place."""
        self.placement = Placement(cluster, priorities, self._start, self._book)
        self.allocator = Allocator(cluster, priorities, self.placement, self._launch, self.preempt)
        self.hints = PrefetchHints(cluster, self.placement, emit)
        self._cluster = cluster
        self._emit = emit
        self._next_number = next_number
        self._may_start = may_start
        self._once_recorded = once_recorded
        self._unrecorded: set[Attempt] = set()

    def may_gather(self, now: float) -> bool:
        """Whether a commit can wait to grow, with no device the idler for it."""
        return not self._unrecorded and self.placement.is_booked_up(now)

    def attach(self, task: TaskState, attempt: Attempt) -> None:
        """Makes an attempt, which its node already counts, the one that a queued task waits for."""
        node = attempt.slot.node
        task.enter("running")
        task.attempt, task.slot = attempt, attempt.slot
        task.dispatch_history.sent(
            node.name, (node.profile.boot, attempt.number), only_once=task.spec.retries == 0
        )
        task.passed_at = None
        self.hints.started(task)
        node.warm_up(attempt.slot, task.account, attempt.program)

    def drop(self, attempt: Attempt) -> None:
        self._unrecorded.discard(attempt)
        attempt.slot.node.drop(attempt)
        self.allocator.ended(attempt)

    def preempt(self, member: Attempt) -> None:
        """Tells rank 0, if the attempt is still its task's."""
        attempt = member.task.attempt
        if attempt and attempt.number == member.number and not attempt.preempted:
            attempt.preempted = True
            if attempt.sent:
                self._tell_preempted(attempt)

    def stop_followers(self, attempt: Attempt) -> None:
        for follower in attempt.followers:
            node = follower.slot.node
            if follower.number in node.attempts and self._cluster.nodes.get(node.name) is node:
                if attempt.sent:
                    self._emit(Send(node.name, Stop(attempt.number)))
                else:
                    self.drop(follower)

    def let_go(self, attempt: Attempt) -> None:
        """Its task no longer wants it."""
        self.stop_followers(attempt)
        if attempt.sent:
            self._emit(Send(attempt.slot.node.name, Stop(attempt.number)))
        else:
            self.drop(attempt)
            attempt.task.undo_attempt()

    def _start(self, task: TaskState, slot: Slot, now: float) -> None:
        if self._may_start(task, slot, now):
            cluster, best = self._cluster, task.scores[0]
            expected_ms = best.term("warmup") + busy_ms(task, slot, best, cluster)
            program, terms = cluster.programs.program(task, slot.device), self.allocator.terms(task, slot)
            preassignment, task.preassignment = usable_preassignment(task, slot.node, cluster.era), None
            number = preassignment.number if preassignment else self._next_number()
            attempt = Attempt(number, task, slot, task.demand, now, expected_ms, program, terms)
            self._dispatch(attempt, now, preassignment)

    def _book(self, task: TaskState, slot: Slot) -> None:
        task.dispatches += 1
        task.preassignment = Preassignment(slot.node, self._next_number(), task.dispatches, self._cluster.era)
        self._once_recorded(task, task.preassignment.recorded)

    def _launch(self, task: TaskState, places: Sequence[Place], now: float) -> None:
        if self._may_start(task, places[0][0], now):
            number, terms = self._next_number(), self.allocator.terms(task, places[0][0])
            leader, *followers = (
                Attempt(number, task, slot, demand, now, command_ms(task.spec), task.program, terms)
                for slot, demand in places
            )
            leader.followers = tuple(followers)
            task.note_run(AttemptNodes(number, tuple(slot.node.name for slot, _ in places)))
            task.note_devices(number, (one for s, demand in places for one in (s.device.id, *demand.others)))
            self._dispatch(leader, now)

    def _dispatch(self, attempt: Attempt, now: float, preassignment: Preassignment | None = None) -> None:
        task, members = attempt.task, (attempt, *attempt.followers)
        for member in members:
            member.slot.node.add(member)
        self.attach(task, attempt)
        self.allocator.began(members)
        task.attempts += 1
        task.dispatches += preassignment is None
        assigns = assignments(attempt, self._cluster, now)

        self._unrecorded.add(attempt)

        def send(copies: int) -> None:
            self._unrecorded.discard(attempt)
            if task.attempt is attempt:
                attempt.sent = True
                for member, assign in zip(members, assigns, strict=True):
                    self._emit(Send(member.slot.node.name, assign))
                if attempt.preempted:
                    self._tell_preempted(attempt)

        if preassignment:
            preassignment.once_recorded(send)
        else:
            self._once_recorded(task, send)

    def _tell_preempted(self, attempt: Attempt) -> None:
        """Only a cap, a stopping agent or a broken gang preempts within the protection, and at once."""
        priorities, protected_s = self.allocator.priorities, attempt.terms.protected_s
        is_due = 0 < protected_s <= priorities.now - attempt.started_at + 1e-6
        self._emit(Send(attempt.slot.node.name, Preempt(attempt.number, priorities.policy.grace_s, is_due)))
