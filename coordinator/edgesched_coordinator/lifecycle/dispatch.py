"""Starts and stops attempts. One is sent to its nodes only once the ledger has it, and any vote is won."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from edgesched._errors import Failure
from edgesched._protocol.attempts import AttemptRecord, Fate
from edgesched._protocol.wire import Assign, Preempt, Stop
from edgesched._spec.task import Report
from edgesched_coordinator.data.prefetch import PrefetchHints
from edgesched_coordinator.effects import Emit, Send
from edgesched_coordinator.fairshare.allocator import Allocator
from edgesched_coordinator.ledger.ledger import Ledger
from edgesched_coordinator.lifecycle.assignment import assignments
from edgesched_coordinator.lifecycle.votes import Poll, Votes
from edgesched_coordinator.placement import binding
from edgesched_coordinator.placement.decisions import Place
from edgesched_coordinator.placement.placement import Placement
from edgesched_coordinator.placement.score import busy_ms
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Attempt, Slot, command_ms
from edgesched_coordinator.tasks import transitions
from edgesched_coordinator.tasks.attempts import Preassignment
from edgesched_coordinator.tasks.state import TaskState


@dataclass
class Dispatcher:
    _cluster: ClusterState
    _placement: Placement
    _allocator: Allocator
    _hints: PrefetchHints
    _ledger: Ledger
    _emit: Emit
    _next_number: Callable[[], int]
    _votes: Votes
    _outvoted: Callable[[Poll, float], None]
    _lacks_output: Callable[[TaskState, Failure, float], None]
    _unrecorded: dict[Attempt, Preempt | None] = field(default_factory=dict)  # each with what follows at once

    def start(self, task: TaskState, slot: Slot, now: float) -> None:
        cluster, best = self._cluster, task.queue.scores[0]
        expected_ms = best.terms_ms["warmup"] + busy_ms(task, slot, best, cluster)
        program, terms = cluster.programs.program(task, slot.device), self._allocator.terms(task, slot, now)
        preassignment = task.attempts.preassigned_to(slot.node.name, cluster.era)
        if preassignment:
            task.attempts.preassignment = None
        else:
            self.drop_preassignment(task)
        number = preassignment.number if preassignment else self._next_number()
        attempt = Attempt(number, task, slot, task.bound.demand, now, expected_ms, program, terms)
        self._dispatch(attempt, now, preassignment)

    def start_job(self, task: TaskState, places: Sequence[Place], now: float) -> None:
        number, terms = self._next_number(), self._allocator.terms(task, places[0][0], now)
        leader, *followers = [
            Attempt(number, task, slot, demand, now, command_ms(task.spec), task.program, terms)
            for slot, demand in places
        ]
        leader.followers = tuple(followers)
        devices = [one for slot, demand in places for one in (slot.device.id, *demand.others)]
        task.attempts.note_run(number, [slot.node.name for slot, _ in places], devices)
        self._dispatch(leader, now)

    def preassign(self, task: TaskState, slot: Slot) -> None:
        attempts, node, number = task.attempts, slot.node, self._next_number()
        attempts.note(AttemptRecord(number, node.name, node.profile.boot, Fate.PLANNED))
        attempts.dispatches += 1
        attempts.preassignment = Preassignment(node.name, number, attempts.dispatches, self._cluster.era)
        self._ledger.once_recorded(task, attempts.preassignment.recorded)

    def drop_preassignment(self, task: TaskState) -> None:
        if made := task.attempts.preassignment:
            task.attempts.preassignment = None
            task.attempts.set_fate(made.number, Fate.UNSTARTED)

    def attach(self, task: TaskState, attempt: Attempt) -> None:
        """Makes an attempt, which its node already counts, the one that a running task waits for."""
        node = attempt.slot.node
        self._cluster.running[task], task.attempts.device = attempt, attempt.slot.device
        self._placement.started(task)
        self._hints.started(task)
        node.warm_up(attempt.slot, task.account, attempt.program)

    def drop(self, attempt: Attempt, now: float) -> None:
        self._unrecorded.pop(attempt, None)
        attempt.slot.node.drop(attempt)
        self._allocator.ended(attempt, now)

    def preempt(self, member: Attempt, now: float) -> None:
        """Tells rank 0, if the attempt is still its task's."""
        attempt = self._cluster.running.get(member.task)
        if attempt and attempt.number == member.number and not attempt.preempted:
            attempt.preempted = True
            # Only a cap, a stopping agent or a broken gang preempts within the protection, and at once.
            is_due = 0 < attempt.terms.protected_s <= now - attempt.started_at + 1e-6
            message = Preempt(attempt.number, self._allocator.policy.grace_s, is_due)
            if attempt.sent:
                self._emit(Send(attempt.slot.node.name, message))
            else:
                self._unrecorded[attempt] = message

    def stop_followers(self, attempt: Attempt, now: float) -> None:
        for follower in attempt.followers:
            node = follower.slot.node
            if follower.number in node.attempts and self._cluster.nodes.get(node.name) is node:
                if attempt.sent:
                    self._emit(Send(node.name, Stop(attempt.number)))
                else:
                    self.drop(follower, now)

    def let_go(self, attempt: Attempt, now: float) -> None:
        """Its task no longer wants it."""
        self.stop_followers(attempt, now)
        if attempt.sent:
            self._emit(Send(attempt.slot.node.name, Stop(attempt.number)))
        else:
            self.drop(attempt, now)
            attempt.task.attempts.set_fate(attempt.number, Fate.UNSTARTED)

    def _dispatch(self, attempt: Attempt, now: float, preassignment: Preassignment | None = None) -> None:
        task, members = attempt.task, (attempt, *attempt.followers)
        for member in members:
            member.slot.node.add(member)
        transitions.take(task, "start")
        self.attach(task, attempt)
        self._allocator.began(members, now)
        attempt.waited_ms = max(0.0, now - task.submitted_at) * 1000
        node, voters = attempt.slot.node, task.attempts.voters
        serial = voters.serial if voters else 0
        task.attempts.note(AttemptRecord(attempt.number, node.name, node.profile.boot, Fate.SENT, serial))
        task.attempts.dispatches += preassignment is None
        assigns = assignments(attempt, self._cluster, now)
        self._unrecorded[attempt] = None

        def loaded(reports: dict[str, Report] | Failure, now: float) -> None:
            if self._cluster.running.get(task) is not attempt:
                return
            if isinstance(reports, Failure):
                self._lacks_output(task, reports, now)
            else:
                whole = [replace(one, task=binding.with_outputs(one.task, reports)) for one in assigns]
                self._record_and_send(attempt, whole, preassignment, now)

        if task in self._ledger.results.named:
            self._ledger.results.load_named(task, loaded, now)
        else:
            self._record_and_send(attempt, assigns, preassignment, now)

    def _record_and_send(
        self, attempt: Attempt, assigns: list[Assign], preassignment: Preassignment | None, now: float
    ) -> None:
        task, send = attempt.task, partial(self._send, attempt, assigns)
        if task.attempts.voters:
            self._once_granted(attempt, send, now)
        elif preassignment:
            preassignment.once_recorded(send)
        else:
            self._ledger.once_recorded(task, send)

    def _send(self, attempt: Attempt, assigns: list[Assign], copies: int) -> None:
        task = attempt.task
        if task.ledger.durable and copies < self._ledger.replication.needed:  # a second node has come
            return self._ledger.once_recorded(task, partial(self._send, attempt, assigns))
        preempt = self._unrecorded.pop(attempt, None)
        if self._cluster.running.get(task) is attempt:
            attempt.sent = True
            for member, assign in zip((attempt, *attempt.followers), assigns, strict=True):
                self._emit(Send(member.slot.node.name, assign))
            if preempt:
                self._emit(Send(attempt.slot.node.name, preempt))
        return None

    def _once_granted(self, attempt: Attempt, send: Callable[[int], None], now: float) -> None:
        """The vote and the ledger's write go on side by side."""
        task = attempt.task
        done: dict[str, int] = {}

        def finish(what: str, copies: int = 0) -> None:
            done[what] = copies
            if len(done) == 2:
                send(done["ledger"])

        def counted(poll: Poll, now: float) -> None:
            if poll.is_granted:
                finish("vote")
            elif self._cluster.running.get(task) is attempt:
                self._outvoted(poll, now)

        self._ledger.once_recorded(task, lambda copies: finish("ledger", copies))
        self._votes.ask(task, task.attempts.claim(), counted, now)
