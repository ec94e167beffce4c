"""Takes on other coordinators' work: the tasks that recovery finds, and the attempts that nodes still run."""

from functools import partial
from itertools import chain

from msgspec.structs import replace

from edgesched._protocol.attempts import AttemptRecord, Fate
from edgesched._protocol.wire import Assign, Finished, Row, Running, Stop
from edgesched_coordinator.effects import Send
from edgesched_coordinator.ledger.rows import (
    Key,
    TaskRecord,
    attempts_of,
    from_record,
    from_row,
    is_final,
    read,
    without_inputs,
)
from edgesched_coordinator.lifecycle.lifecycle import LOST_AFTER_S, Lifecycle
from edgesched_coordinator.lifecycle.outcomes import fate_of
from edgesched_coordinator.lifecycle.prerequisites import Relinking
from edgesched_coordinator.lifecycle.recount import count_rival, learn_fate
from edgesched_coordinator.placement import binding
from edgesched_coordinator.state.nodes import Attempt, Node, command_ms
from edgesched_coordinator.tasks import transitions
from edgesched_coordinator.tasks.state import TaskState


class Adoption:
    def __init__(self, life: Lifecycle) -> None:
        self._life, self._cluster = life, life.cluster
        self._table, self._recovery = life.ledger.table, life.ledger.recovery
        self._relinking = Relinking(life)
        self._lesser: dict[Key, list[Row]] = {}  # other rows of the tasks that are yet to be restored
        merging = life.ledger.merging
        merging.merge_task, merging.on_rival = self.merge, partial(count_rival, life)

    def merge(self, row: Row, now: float, copies: int = 0) -> bool:
        """Takes in an offered row. Returns whether it was news."""
        key = (row.service, row.id)
        earlier = self._recovery.offered.get(key)
        is_news = self._recovery.merge(row, now, copies)
        if task := self._table.unfinished_task(key):
            theirs = read(row)
            if not theirs.report:
                self._learn_from(task, theirs, now)
            elif is_news:
                self._life.end(task, theirs.report, now, row, copies)
        elif earlier and earlier[0].body != row.body and not is_final(row):
            self._lesser.setdefault(key, []).extend(map(without_inputs, (earlier[0], row)))
        elif is_news and is_final(row) and self._life.ledger.replication.is_open(key):
            winner = self._table.get(key, now)
            if winner:  # in place of the result that was on its way to its service
                self._life.ledger.confirm(winner, now)
        return is_news

    def restore(self, now: float, *, patient: bool) -> None:
        """Admits the offered tasks. If `patient`, one that needs an unknown task waits for that."""
        lesser, self._lesser = self._lesser, {}
        needing = []
        for row, at in self._recovery.take():
            task = from_row(row, self._life.next_number(), at)
            task.graph.awaited, task.attempts.fits_by = binding.prerequisites(task.spec), now + LOST_AFTER_S
            others = [read(other) for other in lesser.pop(task.key, ())]
            recorded = task.attempts.voters or next((one.voters for one in others if one.voters), None)
            task.attempts.voters = recorded
            self._life.admit(task, (), now)
            if task.attempts.voters != recorded:
                self._life.ledger.replication.spread(task.key)
            if task.graph.awaited:
                needing.append(task)
            self._life.miss(task, now)
            for other in others:
                self._learn_from(task, other, now)
        for row in chain.from_iterable(lesser.values()):
            count_rival(self._life, row, now)
        for task in needing:
            self._relinking.look_up(task, now)
        self._relinking.link(now, patient=patient)

    def claim(self, key: Key, now: float) -> None:
        """Restores a task before the offers are in, because a service or a node names it."""
        if key in self._recovery.offered:
            self.restore(now, patient=True)

    def adopt(self, node: Node, running: Running, now: float) -> None:
        """Counts the attempt against its node. It becomes its task's, unless that has no use for it."""
        assign = running.assign
        key, started_at = (assign.service, assign.task.id), now - running.elapsed_ms / 1000
        if self._recovery.fingerprint(key, now) not in (None, assign.fingerprint):
            key = self._life.ledger.renaming.rename(key, assign.fingerprint)
            assign = replace(assign, task=replace(assign.task, id=key[1]))
        self.claim(key, now)
        task = self._table.get(key, now)
        launch = assign.launch
        is_follower = launch is not None and launch.rank > 0
        if task is None:
            record = TaskRecord(
                assign.service_account, assign.account, assign.fingerprint, assign.task, voters=assign.voters
            )
            size_bytes = sum(len(arg.data or b"") for arg in assign.task.args)
            task = from_record(assign.service, record, size_bytes, self._life.next_number(), started_at)
            if not is_follower:
                self._life.admit(task, (), now)
        slot = next(
            slot for slot in node.slots if slot.device.id == assign.device and slot.is_for(assign.demand)
        )
        expected_ms = command_ms(assign.task) if launch else 0.0
        attempt = Attempt(
            assign.attempt, task, slot, assign.demand, started_at, expected_ms, assign.program, assign.terms
        )
        attempt.waited_ms = assign.waited_ms
        node.add(attempt).sent = True
        is_same = task.ledger.fingerprint == assign.fingerprint
        if is_same and not task.report and (claim := assign.claim) and self._table.unfinished_task(task.key):
            self._life.learn(task, claim.earlier, now, claim.history, claim.dispatches)
        devices = (assign.device, *assign.demand.others)
        if is_follower:  # it ends when its rank 0 does
            task.attempts.note_devices(assign.attempt, devices)
            return

        end, serial = running.finished, assign.voters.serial if assign.voters else 0
        made = AttemptRecord(assign.attempt, node.name, node.profile.boot, Fate.SENT, serial)
        if task.report or not is_same or not self._has_use_for(task, assign, end):
            if is_same:
                fate = fate_of(task.spec, end) if end else Fate.SENT
                if fate == Fate.ENDED and not task.report:  # a failure that is passed over gives no result
                    fate = Fate.FAILED
                learn_fate(self._life, task, replace(made, fate=fate), now)
            if is_same and end is None:  # it may be stopped before it begins
                self._life.reconciler.ask(task, made)
            if end is None:
                self._life.emit(Send(node.name, Stop(assign.attempt)))
            return
        self._life.block(task, now)
        self._life.placement.forget_choice(task)
        self._recovery.adopted(task)
        task.graph.awaited.clear()
        task.attempts.note(made)
        task.attempts.dispatches = max(task.attempts.dispatches, assign.dispatches)
        if launch:
            task.attempts.note_run(assign.attempt, (member.node for member in launch.members), devices)
        binding.take_spec(task, assign.task)
        transitions.take(task, "adopt")
        self._life.dispatcher.attach(task, attempt)
        self._life.ledger.confirm(task, now)

    def _has_use_for(self, task: TaskState, assign: Assign, end: Finished | None) -> bool:
        """Any success will do. Otherwise the attempt must be the latest, and its end must be news."""
        if end and not (end.failure or end.preempted or end.refused):
            return True
        if (current := self._cluster.running.get(task)) and current.sent:
            return False
        if end is None:
            return True
        if (known := task.attempts.record(assign.attempt)) and known.fate >= Fate.FAILED:
            return False
        earlier = {assign.attempt, *(one.number for one in (assign.claim.earlier if assign.claim else ()))}
        others = [one for one in task.attempts.records if one.number not in earlier]
        has_rival = any(Fate.SENT <= one.fate < Fate.UNSTARTED and not one.serial for one in others)
        return not (has_rival and assign.dispatches < task.attempts.dispatches)

    def _learn_from(self, task: TaskState, theirs: TaskRecord, now: float) -> None:
        """Even a lesser row may tell of attempts."""
        if theirs.fingerprint == task.ledger.fingerprint:
            self._life.learn(task, attempts_of(theirs), now, theirs.history, theirs.dispatches)
        else:
            task.attempts.dispatches = max(task.attempts.dispatches, theirs.dispatches)
