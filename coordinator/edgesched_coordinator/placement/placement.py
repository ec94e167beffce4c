"""Decides which waiting task goes next, and where.

Tasks wait in lanes, by service and hard limits, and are scored only when a slot that suits them has
room. If the best slot is a busy one, the task parks there, and counts as its queue for the tasks behind.
Nothing is sent to a node before it can start, so a parked task can still move when a forecast proves wrong.
Short durable tasks are scored and parked a little earlier, so that they can be booked.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from operator import itemgetter

from edgesched._errors import TaskError
from edgesched_coordinator.fairshare.priorities import Priorities
from edgesched_coordinator.placement.exploration import WORTH_MS, Exploration
from edgesched_coordinator.placement.feasibility import command_refusal, model_refusal, refusal, shortfall
from edgesched_coordinator.placement.image_grouping import ImageGrouping
from edgesched_coordinator.placement.lookahead import heirs_of
from edgesched_coordinator.placement.queues import CANDIDATES, TaskQueue, TaskQueues
from edgesched_coordinator.placement.score import Ranked, busy_ms, score
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Change, Slot, turn
from edgesched_coordinator.tasks.preassignment import (
    AHEAD,
    SOON_MS,
    is_flowing,
    is_short,
    may_book,
    usable_preassignment,
)
from edgesched_coordinator.tasks.state import Share, TaskState

_REVIEWED = 8  # parked tasks, from each end of a slot's queue
_NEXT = 2  # parked tasks that count as next in line
_REVIEW_S = (0.005, 0.25)  # the least and the most between reviews
_RECOST_S = 0.002  # for each parked task, between reviews of them all
_by_score = itemgetter(0)


class Placement:
    def __init__(
        self,
        cluster: ClusterState,
        priorities: Priorities,
        start: Callable[[TaskState, Slot, float], None],
        book: Callable[[TaskState, Slot], None],
    ) -> None:
        """`start` takes over a queued task that can begin on the slot now. `book` is for one that will."""
        self.review_at = math.inf
        self.lanes = TaskQueues(cluster)
        self._cluster = cluster
        self._start = start
        self._book = book
        self._trials = Exploration(cluster)
        self._grouping = ImageGrouping(cluster)
        self._queues: dict[Slot, None] = {}  # slots with parked tasks
        self._stranded: dict[TaskState, None] = {}
        self._priorities = priorities
        self._turns = 0  # that the service last served had before
        self._revision = 0  # of the costs, when all parked tasks were last reviewed
        self._recost_at = 0.0

    def refusal(self, task: TaskState) -> TaskError | None:
        """None if any known node, up or down, could run the task."""
        cluster = self._cluster
        if task.spec.kind == "model":
            return model_refusal(task.spec, cluster.nodes.values(), cluster.models)
        if task.spec.kind == "command":
            return command_refusal(task, cluster.nodes.values())
        if any(shortfall(task, slot) is None for slot in self.lanes.of(task).slots):
            return None
        return refusal(task, cluster.nodes.values(), cluster.programs)

    def lacks_file(self, task: TaskState) -> bool:
        """Whether each device that is up and could run the task needs a file that no such node holds."""
        if self._cluster.programs.added(task.spec) is None:
            return False
        able = (s for s in self.lanes.of(task).slots if s.node.up and shortfall(task, s) is None)
        if (first := next(able, None)) is None:
            return False
        return not any(self._cluster.has_file(task, slot.device) for slot in chain([first], able))

    def add(self, task: TaskState) -> None:
        task.enter("queued")
        self._grouping.note(task)
        self._join_lane(task)

    def remove(self, task: TaskState) -> None:
        """Takes a task out of wherever it waits, and leaves it queued."""
        self._grouping.forget(task)
        self._take_out(task)

    def reorder(self, task: TaskState, order: tuple[float, ...]) -> None:
        waits = task.phase in ("queued", "parked") and task.spec.kind != "command"
        if waits:
            self._take_out(task)
        task.order = order
        if waits:
            self.lanes.push(task)
            self.lanes.tidy()

    @property
    def is_empty(self) -> bool:
        return not (self.lanes.busy or self._queues)

    def is_booked_up(self, now: float) -> bool:
        for slot in self._queues:
            for queue in slot.parked.values():
                if len(queue) > AHEAD // 2 and queue[AHEAD // 2].preassignment and is_flowing(slot, now):
                    return True
        return False

    def nodes_changed(self, *, policy: bool = False, only: Change | None = None) -> None:
        """Every waiting task is decided afresh. Those in lanes have chosen nothing yet, and can stay.

        With `only`, so can those parked on other nodes, until they are reviewed.
        """
        if only:
            parked = [task for slot in only.old_slots for queue in slot.parked.values() for task in queue]
        else:
            parked = self._parked()
        waiting = [*self.lanes.refresh(everyone=policy, only=only), *parked, *self._stranded]
        for task in reversed(waiting):
            self._take_out(task)
        for task in waiting:
            self._join_lane(task)

    def stranded(self) -> list[TaskState]:
        return list(self._stranded)

    def next_in_line(self) -> Iterator[TaskState]:
        """The first few tasks of each slot's queues, and the first of each lane."""
        yield from (task for slot in self._queues for queue in slot.parked.values() for task in queue[:_NEXT])
        yield from (task for lane in self.lanes.busy if (task := lane.head()))

    def heads(self) -> Iterator[TaskState]:
        """The first task of each of those queues and lanes."""
        yield from (queue[0] for slot in self._queues for queue in slot.parked.values())
        yield from (task for lane in self.lanes.busy if (task := lane.head()))

    def devices_asked(self) -> defaultdict[str, float]:
        """Roughly how many accelerators each account's waiting tasks could use."""
        asked: defaultdict[str, float] = defaultdict(float)
        parked = [queue for slot in self._queues if slot.is_accelerator for queue in slot.parked.values()]
        for queue in parked:
            asked[queue[0].account] += len(queue) * queue[0].demand.count
        for lane in self.lanes.busy:
            if not lane.on_cpu and (task := lane.head()):
                asked[task.account] += len(lane.waiting) * task.demand.count
        return asked

    def start_on(self, task: TaskState, slot: Slot, now: float) -> None:
        """Starts a waiting task on the slot that fair share has given it."""
        self._take_out(task)
        task.scores, task.motive = [score(task, slot, self._cluster, now)], "allotted"
        self._dispatch(task, slot, now)

    def place(self, now: float) -> None:
        """Starts or parks every task that a slot with room could take."""
        self._drain_lanes(now)
        for slot in list(self._queues):
            while slot.parked and slot.is_free(task := slot.head()):
                self._unpark(task)
                self._book_next(slot, task.share)
                preassignment = usable_preassignment(task, slot.node, self._cluster.era)
                if preassignment and not (self.lanes.gate or slot.quarantine.is_aside(now)):
                    self._dispatch(task, slot, now)
                else:  # through its lane, as another slot may be better by now
                    self.lanes.push(task)
                self._drain_lanes(now)
        if not self._queues:
            self.review_at = math.inf
        elif self.review_at > now + _REVIEW_S[0]:
            oldest = min([slot.head().submitted_at for slot in self._queues])
            pause_s = min(max((now - oldest) / 4, _REVIEW_S[0]), _REVIEW_S[1])
            self.review_at = min(self.review_at, now + pause_s)

    def review(self, now: float) -> None:
        """Lets parked tasks move, now that the waits they chose may have grown."""
        self.review_at = math.inf
        if self._revision != self._cluster.costs.revision and now >= self._recost_at:
            tasks = self._parked()  # they all chose by costs that have proved wrong
            self._revision, self._recost_at = self._cluster.costs.revision, now + len(tasks) * _RECOST_S
        else:
            queues = (queue for slot in self._queues for queue in slot.parked.values())
            tasks = list(dict.fromkeys(chain.from_iterable(q[:_REVIEWED] + q[-_REVIEWED:] for q in queues)))
        flowing = {slot for slot in self._queues if is_flowing(slot, now)}
        for task in reversed(tasks):
            if not (task.slot in flowing and self._is_settled(task, now)):
                # Through its lane: if no slot has room now, it is first in line for the next that does.
                self._unpark(task)
                self.lanes.push(task)
        self.place(now)

    def rank(self, task: TaskState, now: float) -> Ranked:
        """The candidates, the best first."""
        slots = self.lanes.candidates(task, now)
        if task.dependents and len(slots) > 1:
            task.heirs = heirs_of(task, self.lanes, self._cluster, now)
        ranked = [(score(task, slot, self._cluster, now), slot) for slot in slots]
        ranked.sort(key=_by_score)
        task.heirs = ()
        return ranked

    def _join_lane(self, task: TaskState) -> None:
        share = task.share = self._priorities.share_of(task, on_cpu=self.lanes.of(task).on_cpu)
        share.turns = max(share.turns, self._turns)  # an idle service saves up no turns
        self.lanes.push(task)

    def _parked(self) -> list[TaskState]:
        return [task for slot in self._queues for queue in slot.parked.values() for task in queue]

    def _drain_lanes(self, now: float) -> None:
        busy = self.lanes.busy
        lanes = list(busy)
        while lanes:
            heads = {}
            for lane in lanes:
                if (task := lane.head()) is None:
                    del busy[lane]
                elif self.lanes.has_room(lane, task) or self._has_room_ahead(lane, task, now):
                    heads[lane] = task
            if not heads:
                return
            task = min(heads.values(), key=turn)
            task.ticket = 0
            self._decide(task, now)
            lanes = list(heads)

    def _has_room_ahead(self, lane: TaskQueue, task: TaskState, now: float) -> bool:
        """With many slots, enough commits are under way without bookings."""
        if not may_book(task) or len(lane.slots) > CANDIDATES or self.lanes.gate:
            return False
        slots = [slot for slot in lane.slots if slot.takes_work]
        return sum([len(slot.parked.get(task.share, ())) for slot in slots]) < AHEAD * len(slots) and any(
            is_short(task, slot.device, self._cluster.costs) and is_flowing(slot, now) for slot in slots
        )

    def _is_settled(self, task: TaskState, now: float) -> bool:
        """Moving a task that is booked, or soon will be, would cost more than it could gain."""
        assert task.slot is not None
        return now - task.queued_at < _REVIEW_S[1] and (
            task.preassignment is not None
            or (may_book(task) and is_short(task, task.slot.device, self._cluster.costs))
        )

    def _book_next(self, slot: Slot, share: Share) -> None:
        """The last of those that are soon to start there."""
        if (queue := slot.parked.get(share)) and may_book(task := queue[min(len(queue), AHEAD) - 1]):
            is_soon = task.scores[0].term("queue") <= SOON_MS
            if is_soon and is_short(task, slot.device, self._cluster.costs) and not self.lanes.gate:
                self._book(task, slot)

    def _decide(self, task: TaskState, now: float, offered: Slot | None = None) -> None:
        """`offered` is a free board that the task may have out of turn."""
        ranked = self.rank(task, now)
        if not ranked:
            task.scores = []
            task.enter("stranded")
            self._stranded[task] = None
            return
        best, slot = ranked[0]
        is_free = slot is offered or slot.is_free(task)
        task.motive = "grouped" if slot is offered else None
        if not task.weighed and slot is not offered and (not is_free or best.term("run") >= WORTH_MS):
            task.weighed = True  # each task counts once
            if detour := self._trials.detour(task, ranked, now):
                best, slot, task.motive = detour
                is_free = True
        task.scores = [best] + [other for other, _ in ranked[:8] if other is not best]
        if is_free and slot.board and offered is None:
            is_free = not self._pass_over(task, slot, now)
        if is_free:
            self._dispatch(task, slot, now)
        else:
            task.enter("parked")
            task.slot, task.motive = slot, None
            slot.park(task, busy_ms(task, slot, best, self._cluster), self._cluster.image(task, slot))
            self._queues[slot] = None
            self._book_next(slot, task.share)

    def _pass_over(self, task: TaskState, slot: Slot, now: float) -> bool:
        """Gives a free board to a later task that needs no reprogramming, if one may have it."""
        assert slot.board is not None
        if task.spec.kind != "opencl" or slot.board.image in (None, self._cluster.image(task, slot)):
            return False
        while slot.fits(task.demand):
            lanes = [lane for lane in self.lanes.busy if slot in lane.slots]
            heads = [head for lane in lanes if (head := lane.head())]
            waiting = sum(len(lane.waiting) for lane in lanes) + sum(map(len, slot.parked.values()))
            if (mate := self._grouping.stand_in(task, slot, heads, waiting, now)) is None:
                return False
            if self.lanes.gate and not self.lanes.gate(mate, slot):
                return False
            self._take_out(mate)
            self._decide(mate, now, offered=slot)
        if task.passed_at is None:
            task.passed_at = now
        return True

    def _dispatch(self, task: TaskState, slot: Slot, now: float) -> None:
        if slot.board and task.spec.kind == "opencl":
            best, *others = task.scores
            if others and not best.term("warmup"):
                slot.board.saved_ms += max(0.0, others[0].total_ms - best.total_ms)
            slot.board.used_at = now + (best.term("warmup") + best.term("run")) / 1000
        self._turns = max(self._turns, task.share.turns) if task.motive != "grouped" else self._turns
        task.share.turns += 1
        self._start(task, slot, now)

    def _take_out(self, task: TaskState) -> None:
        if task.phase == "parked":
            self._unpark(task)
        elif task.phase == "stranded":
            del self._stranded[task]
            task.enter("queued")
        task.ticket = 0

    def _unpark(self, task: TaskState) -> None:
        slot = task.slot
        assert slot is not None
        slot.unpark(task)
        if not slot.parked:
            del self._queues[slot]
        task.slot = None
        task.enter("queued")
