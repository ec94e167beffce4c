"""Decides which waiting task goes next, and where.

Tasks wait in queues, by service and hard limits, and are scored only when a slot that suits them has
room. If the best slot is a busy one, the task is parked there, and adds to the wait of the tasks behind it.
Nothing is sent to a node before it can start, so a parked task can still move when a forecast proves wrong.
Short durable tasks are scored and parked a little earlier, so that they can be preassigned.
A short task that has waited only a moment is not scored again.

Nothing is started here. The methods that yield decisions go on once the caller has carried each out.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import chain
from operator import itemgetter

from edgesched._errors import TaskError
from edgesched_coordinator.placement.decisions import Decision, Preassign, StartTask
from edgesched_coordinator.placement.exploration import WORTH_MS, Exploration
from edgesched_coordinator.placement.feasibility import command_refusal, model_refusal, refusal, shortfall
from edgesched_coordinator.placement.image_grouping import ImageGrouping
from edgesched_coordinator.placement.lookahead import consumers_of
from edgesched_coordinator.placement.preassignment import (
    AHEAD,
    SOON_MS,
    is_flowing,
    is_short,
    may_choose_early,
    may_preassign,
)
from edgesched_coordinator.placement.queues import CANDIDATES, TaskQueue, TaskQueues
from edgesched_coordinator.placement.score import Ranked, busy_ms, score
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Change, Slot, turn
from edgesched_coordinator.tasks import transitions
from edgesched_coordinator.tasks.state import Share, TaskState

_REVIEWED = 8  # parked tasks, from each end of a line
_REVIEW_S = (0.005, 0.25)  # the least and the most between reviews
_RESCORE_S = 0.002  # for each parked task, between reviews of them all
_by_score = itemgetter(0)


class Placement:
    def __init__(self, cluster: ClusterState, share_of: Callable[[TaskState, bool], Share]) -> None:
        """`share_of` says whose turns a task takes, given whether it can run only on CPUs."""
        self.review_at = math.inf
        self.queues = TaskQueues(cluster)
        self._cluster = cluster
        self._trials = Exploration(cluster)
        self._grouping = ImageGrouping(cluster)
        self._parked_slots: dict[Slot, None] = {}
        self.stranded: dict[TaskState, None] = {}
        self._share_of = share_of
        self._turns = 0  # that the service last served had before
        self._revision = 0  # of the costs, when all parked tasks were last reviewed
        self._rescore_at = 0.0

    def refusal(self, task: TaskState) -> TaskError | None:
        """None if any known node, up or down, could run the task."""
        cluster = self._cluster
        if task.traits.forwarded:
            return model_refusal(task.spec, cluster.nodes.values(), cluster.models)
        if task.traits.batch:
            return command_refusal(task, cluster.nodes.values())
        for slot in self.queues.of(task).slots:
            if shortfall(task, slot) is None:
                return None
        return refusal(task, cluster.nodes.values(), cluster.programs)

    def lacks_file(self, task: TaskState) -> bool:
        """Whether each device that is up and could run the task needs a file that no such node holds."""
        if self._cluster.programs.added(task.spec) is None:
            return False
        able = (s for s in self.queues.of(task).slots if s.node.up and shortfall(task, s) is None)
        if (first := next(able, None)) is None:
            return False
        return not any(self._cluster.has_file(task, slot.device) for slot in chain([first], able))

    def add(self, task: TaskState) -> None:
        self._grouping.note(task)
        self._enqueue(task)

    def remove(self, task: TaskState) -> None:
        """Takes a task out of wherever it waits, and leaves it queued."""
        self._grouping.forget(task)
        self._take_out(task)

    def started(self, task: TaskState) -> None:
        task.queue.passed_at = None

    def forget_choice(self, task: TaskState) -> None:
        """It runs where another coordinator put it."""
        task.queue.scores, task.queue.basis = (), None

    def reorder(self, task: TaskState, order: tuple[float, ...]) -> None:
        waits = task.phase in ("queued", "parked") and not task.traits.batch
        if waits:
            self._take_out(task)
        task.queue.order = order
        if waits:
            self.queues.push(task)
            self.queues.tidy()

    @property
    def is_empty(self) -> bool:
        return not (self.queues.busy or self._parked_slots)

    def has_preassigned(self, now: float) -> bool:
        """Whether some busy slot has enough preassigned tasks to last through a commit."""
        for slot in self._parked_slots:
            for line in slot.parked.values():
                is_ahead = len(line) > AHEAD // 2 and line[AHEAD // 2].attempts.preassignment
                if is_ahead and is_flowing(slot, now):
                    return True
        return False

    def nodes_changed(self, *, policy: bool = False, only: Change | None = None) -> None:
        """Every waiting task is decided afresh. Those in queues have chosen nothing yet, and can stay.

        With `only`, so can those parked on other nodes, until they are reviewed.
        """
        parked = list(chain(*_lines(only.old_slots if only else self._parked_slots)))
        waiting = [*self.queues.refresh(everyone=policy, only=only), *parked, *self.stranded]
        for task in reversed(waiting):
            self._take_out(task)
        for task in waiting:
            self._enqueue(task)

    def next_in_line(self, depth: int) -> list[TaskState]:
        """Each service's first `depth` tasks on each slot, and the first of each queue."""
        parked = [task for line in _lines(self._parked_slots) for task in line[:depth]]
        return parked + [task for queue in self.queues.busy if (task := queue.head())]

    def devices_asked(self) -> defaultdict[str, float]:
        """Roughly how many accelerators each account's waiting tasks could use."""
        asked: defaultdict[str, float] = defaultdict(float)
        for line in _lines(slot for slot in self._parked_slots if slot.is_accelerator):
            asked[line[0].account] += len(line) * line[0].bound.demand.count
        for queue in self.queues.busy:
            if not queue.on_cpu and (task := queue.head()):
                asked[task.account] += len(queue.waiting) * task.bound.demand.count
        return asked

    def start_on(self, task: TaskState, slot: Slot, now: float) -> StartTask:
        """Starts a waiting task on the slot that fair share has given it."""
        self._take_out(task)
        task.queue.scores, task.queue.basis = [score(task, slot, self._cluster, now)], "fair_share"
        return self._start(task, slot, now)

    def place(self, now: float) -> Iterator[Decision]:
        """Starts or parks every task that a slot with room could take."""
        if self.queues.busy:
            yield from self._drain(now)
        for slot in list(self._parked_slots):
            while slot.parked and slot.is_free(task := slot.head(now), now):
                self._unpark(task)
                if following := self._next_to_preassign(slot, task.queue.share):
                    yield Preassign(following, slot)
                is_preassigned = task.attempts.preassigned_to(slot.node.name, self._cluster.era)
                stays = is_preassigned or self._is_settled(task, slot, now)
                if stays and not (self.queues.gate or slot.quarantine.is_aside(now)):
                    yield self._start(task, slot, now)
                else:  # through its queue, as another slot may be better by now
                    self.queues.push(task)
                if self.queues.busy:
                    yield from self._drain(now)
        if not self._parked_slots:
            self.review_at = math.inf
        elif self.review_at > now + _REVIEW_S[0]:
            oldest = min([slot.head(now).submitted_at for slot in self._parked_slots])
            pause_s = min(max((now - oldest) / 4, _REVIEW_S[0]), _REVIEW_S[1])
            self.review_at = min(self.review_at, now + pause_s)

    def review(self, now: float) -> Iterator[Decision]:
        """Lets parked tasks move, now that the waits they chose may have grown."""
        self.review_at = math.inf
        lines = _lines(self._parked_slots)
        if self._revision != self._cluster.costs.revision and now >= self._rescore_at:
            tasks = list(chain(*lines))  # they all chose by costs that have proved wrong
            self._revision, self._rescore_at = self._cluster.costs.revision, now + len(tasks) * _RESCORE_S
        else:
            tasks = list(dict.fromkeys(chain.from_iterable(q[:_REVIEWED] + q[-_REVIEWED:] for q in lines)))
        flowing = {slot for slot in self._parked_slots if is_flowing(slot, now)}
        for task in reversed(tasks):
            if not ((slot := self._cluster.parked[task]) in flowing and self._is_settled(task, slot, now)):
                # Through its queue: if no slot has room now, it is first in line for the next that does.
                self._unpark(task)
                self.queues.push(task)
        yield from self.place(now)

    def rank(self, task: TaskState, now: float) -> Ranked:
        """The candidates, the best first."""
        slots = self.queues.candidates(task, now)
        looks_ahead = task.graph.dependents and len(slots) > 1
        consumers = consumers_of(task, self.queues, self._cluster, now) if looks_ahead else ()
        ranked = [(score(task, slot, self._cluster, now, consumers), slot) for slot in slots]
        ranked.sort(key=_by_score)
        return ranked

    def _enqueue(self, task: TaskState) -> None:
        share = task.queue.share = self._share_of(task, self.queues.of(task).on_cpu)
        share.turns = max(share.turns, self._turns)  # an idle service saves up no turns
        self.queues.push(task)

    def _drain(self, now: float) -> Iterator[Decision]:
        busy, has_room = self.queues.busy, self.queues.has_room
        queues = list(busy)
        while queues:
            heads = {}
            for queue in queues:
                if (task := queue.head()) is None:
                    del busy[queue]
                elif has_room(queue, task, now) or self._has_room_ahead(queue, task, now):
                    heads[queue] = task
            if not heads:
                return
            queues = list(heads)
            task = heads[queues[0]] if len(heads) == 1 else min(heads.values(), key=partial(turn, now=now))
            task.queue.ticket = 0
            yield from self._decide(task, now)

    def _has_room_ahead(self, queue: TaskQueue, task: TaskState, now: float) -> bool:
        """With many slots, enough commits are under way without preassignments."""
        if len(queue.slots) > CANDIDATES or not may_preassign(task) or self.queues.gate:
            return False
        room = 0
        for slot in queue.slots:
            if slot.takes_work:
                room += AHEAD - len(slot.parked.get(task.queue.share, ()))
        for slot in queue.slots if room > 0 else ():
            if slot.takes_work and is_flowing(slot, now) and is_short(task, slot.device, self._cluster.costs):
                return True
        return False

    def _is_settled(self, task: TaskState, slot: Slot, now: float) -> bool:
        """Moving a task that is preassigned, or short, would cost more than it could gain."""
        return now - task.attempts.queued_at < _REVIEW_S[1] and (
            task.attempts.preassignment is not None
            or (may_choose_early(task) and is_short(task, slot.device, self._cluster.costs))
        )

    def _next_to_preassign(self, slot: Slot, share: Share) -> TaskState | None:
        """The last of those that are soon to start there."""
        if (line := slot.parked.get(share)) and may_preassign(task := line[min(len(line), AHEAD) - 1]):
            is_soon = task.queue.scores[0].terms_ms["queue"] <= SOON_MS
            if is_soon and is_short(task, slot.device, self._cluster.costs) and not self.queues.gate:
                return task
        return None

    def _decide(self, task: TaskState, now: float, offered: Slot | None = None) -> Iterator[Decision]:
        """`offered` is a free board that the task may have out of turn."""
        ranked = self.rank(task, now)
        if not ranked:
            task.queue.scores = []
            transitions.take(task, "strand")
            self.stranded[task] = None
            return
        best, slot = ranked[0]
        is_free = slot is offered or slot.is_free(task, now)
        task.queue.basis = "same_image" if slot is offered else None
        may_explore = not task.queue.weighed and slot is not offered
        if may_explore and (not is_free or best.terms_ms["run"] >= WORTH_MS):
            task.queue.weighed = True  # each task counts once
            if explored := self._trials.explore(task, ranked, now):
                best, slot, task.queue.basis = explored
                is_free = True
        task.queue.scores = [best] + [other for other, _ in ranked[:8] if other is not best]
        if is_free and slot.board and offered is None:
            is_free = not (yield from self._pass_over(task, slot, now))
        if is_free:
            yield self._start(task, slot, now)
        else:
            transitions.take(task, "park")
            self._cluster.parked[task], task.queue.parked_on, task.queue.basis = slot, slot.device, None
            taken = slot.share_taken(task.bound.demand)
            task.queue.parked_ms = busy_ms(task, slot, best, self._cluster) * taken
            slot.park(task, self._cluster.image(task, slot))
            self._parked_slots[slot] = None
            if following := self._next_to_preassign(slot, task.queue.share):
                yield Preassign(following, slot)

    def _pass_over(self, task: TaskState, slot: Slot, now: float) -> Generator[Decision, None, bool]:
        """Gives a free board to a later task that needs no reprogramming, if one may have it."""
        assert slot.board is not None
        if not task.traits.on_device or slot.board.image in (None, self._cluster.image(task, slot)):
            return False
        while slot.fits(task.bound.demand):
            queues = [queue for queue in self.queues.busy if slot in queue.slots]
            heads = [head for queue in queues if (head := queue.head())]
            waiting = sum(len(queue.waiting) for queue in queues) + sum(map(len, slot.parked.values()))
            if (overtaker := self._grouping.stand_in(task, slot, heads, waiting, now)) is None:
                return False
            if self.queues.gate and not self.queues.gate(overtaker, slot, now):
                return False
            self._take_out(overtaker)
            yield from self._decide(overtaker, now, offered=slot)
        if task.queue.passed_at is None:
            task.queue.passed_at = now
        return True

    def _start(self, task: TaskState, slot: Slot, now: float) -> StartTask:
        if slot.board and task.traits.on_device:
            best, *others = task.queue.scores
            if others and not best.terms_ms["warmup"]:
                slot.board.saved_ms += max(0.0, others[0].total_ms - best.total_ms)
            slot.board.used_at = now + (best.terms_ms["warmup"] + best.terms_ms["run"]) / 1000
        if task.queue.basis != "same_image":
            self._turns = max(self._turns, task.queue.share.turns)
        task.queue.share.turns += 1
        return StartTask(task, slot)

    def _take_out(self, task: TaskState) -> None:
        if task.phase == "parked":
            self._unpark(task)
        elif task.phase == "stranded":
            del self.stranded[task]
            transitions.take(task, "requeue")
        task.queue.ticket = 0

    def _unpark(self, task: TaskState) -> None:
        slot = self._cluster.parked.pop(task)
        slot.unpark(task)
        if not slot.parked:
            del self._parked_slots[slot]
        task.queue.parked_on = None
        transitions.take(task, "requeue")


def _lines(slots: Iterable[Slot]) -> Iterator[list[TaskState]]:
    """The tasks parked on these slots: a line for each slot and service."""
    return (line for slot in slots for line in slot.parked.values())
