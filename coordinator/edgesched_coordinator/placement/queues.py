"""Where tasks wait for any device: a queue for each service and set of hard limits."""

import heapq
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count, islice

from edgesched._spec import limits
from edgesched_coordinator.placement.feasibility import mismatch, queue_key, shortfall, slots_for
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Change, Node, Slot
from edgesched_coordinator.state.slot_index import SlotIndex
from edgesched_coordinator.tasks.state import TaskState

CANDIDATES = 16
_IDLE_QUEUES = 256
_TIDY_EVERY = 1024


@dataclass(slots=True, eq=False)
class TaskQueue:
    slots: dict[Slot, None] = field(default_factory=dict)  # of nodes up or down
    models: list[Slot] = field(default_factory=list)  # one of each model of device, of nodes that are up
    on_cpu: bool = True  # none of them is an accelerator
    indexed: int = 0  # if the slots are many: those that take work, as a set of the index
    waiting: list[tuple[tuple[float, ...], int, TaskState]] = field(default_factory=list)  # a heap

    def head(self) -> TaskState | None:
        while self.waiting:
            _, ticket, task = self.waiting[0]
            if ticket == task.queue.ticket:
                return task
            heapq.heappop(self.waiting)  # it has left
        return None


class TaskQueues:
    def __init__(self, cluster: ClusterState) -> None:
        self.busy: dict[TaskQueue, None] = {}
        # Whether fair share lets a task start on a slot at this time.
        self.gate: Callable[[TaskState, Slot, float], bool] | None = None
        self._cluster = cluster
        self._queues: dict[Hashable, TaskQueue] = {}
        self._index = SlotIndex(())
        self._is_index_stale = True
        self._tickets = count(1)
        self._moves = count(1)

    def of(self, task: TaskState) -> TaskQueue:
        if (key := task.queue.key) is None:
            key = task.queue.key = queue_key(task)
        queue = self._queues.get(key)
        if queue is None:
            if len(self._queues) > len(self.busy) + _IDLE_QUEUES:
                self._queues = {key: queue for key, queue in self._queues.items() if queue.waiting}
            queue = self._queues[key] = TaskQueue()
            self._survey(queue, task)
        return queue

    def push(self, task: TaskState) -> None:
        """Also moves a task whose order has changed."""
        queue = self.of(task)
        task.queue.ticket = next(self._tickets)
        heapq.heappush(queue.waiting, (task.queue.order, task.queue.ticket, task))
        self.busy[queue] = None

    def tidy(self) -> None:
        """Drops the places that tasks have left, so that one which keeps moving up cannot fill its queue."""
        if next(self._moves) % _TIDY_EVERY == 0:
            for queue in self.busy:
                queue.waiting = sorted(place for place in queue.waiting if place[1] == place[2].queue.ticket)

    def refresh(self, *, everyone: bool, only: Change | None = None) -> list[TaskState]:
        """Finds anew which slots suit whom. Returns the waiting tasks whose share may be another now."""
        moved: list[TaskState] = []
        self._is_index_stale |= only is None
        freed = self._index.replace(*only) if only and not self._is_index_stale else 0
        for queue in list(self.busy):
            was_on_cpu = queue.on_cpu
            if (task := queue.head()) and only:
                self._amend(queue, task, only, freed)
            elif task:
                self._survey(queue, task)
            if task is None or everyone or queue.on_cpu != was_on_cpu:
                moved += [task for _, ticket, task in queue.waiting if ticket == task.queue.ticket]
                del self.busy[queue]
        self._queues = {key: queue for key, queue in self._queues.items() if queue in self.busy}
        return moved

    def has_room(self, queue: TaskQueue, task: TaskState, now: float) -> bool:
        """With every node down it has, so that the task is found to be stranded."""
        slots: Iterable[Slot] = queue.slots
        if queue.indexed:
            slots = self._index.slots(vacant) if (vacant := queue.indexed & self._index.vacant) else ()
        if self.gate:
            for slot in _able(task, slots):
                if slot.is_open(task, now) and self.gate(task, slot, now):
                    return True
            return not any(_able(task, queue.slots))
        for slot in slots:
            if slot.takes_work and slot.is_open(task, now):
                return True
        return not queue.models

    def able(self, task: TaskState, now: float) -> list[Slot]:
        """Every slot that could run it, were that free."""
        slots = [s for s in _able(task, self.of(task).slots) if self._cluster.has_file(task, s.device)]
        return [slot for slot in slots if not self._is_doubtful(task, slot, now)] or slots

    def able_on(self, node: Node, task: TaskState, now: float) -> list[Slot]:
        """Those of them on one node, if there are others elsewhere."""
        slots = _able(task, self._suited(task, [node]))
        slots = (slot for slot in slots if self._cluster.has_file(task, slot.device))
        return [slot for slot in slots if not self._is_doubtful(task, slot, now)]

    def _suited(self, task: TaskState, nodes: Iterable[Node]) -> dict[Slot, None]:
        slots = (slot for node in nodes for slot in slots_for(task, node))
        return dict.fromkeys(s for s in slots if mismatch(task, s, self._cluster.programs) is None)

    def _survey(self, queue: TaskQueue, task: TaskState) -> None:
        nodes, named = self._cluster.nodes, task.spec.needs.node
        queue.slots = self._suited(task, [nodes[named]] if named in nodes else nodes.values())
        self._sum_up(queue)

    def _amend(self, queue: TaskQueue, task: TaskState, change: Change, freed: int) -> None:
        """`freed` is the set of the index that the old slots were."""
        was_wide, added = len(queue.slots) > CANDIDATES, self._suited(task, [change.new])
        removed = [slot for slot in change.old_slots if slot in queue.slots]
        for slot in removed:
            del queue.slots[slot]
        queue.slots |= added
        if not (was_wide and len(queue.slots) > CANDIDATES):
            self._sum_up(queue)
        elif removed or added:
            index = self._index
            queue.indexed = queue.indexed & ~freed | index.set_of(slot for slot in added if slot.takes_work)
            alike = filter(None, (chosen & queue.indexed for chosen in index.by_model.values()))
            queue.models = [next(index.slots(chosen)) for chosen in islice(alike, CANDIDATES)]
            if any(slot.is_accelerator for slot in chain(removed, added)):
                queue.on_cpu = not any(slot.is_accelerator for slot in queue.slots)

    def _sum_up(self, queue: TaskQueue) -> None:
        models = {slot.device.name: slot for slot in reversed(queue.slots) if slot.takes_work}
        queue.models = list(models.values())[:CANDIDATES]
        queue.on_cpu, queue.indexed = not any(slot.is_accelerator for slot in queue.slots), 0
        if len(queue.slots) > CANDIDATES:
            if self._is_index_stale:
                self._index, self._is_index_stale = SlotIndex(self._cluster.nodes.values()), False
            queue.indexed = self._index.set_of(slot for slot in queue.slots if slot.takes_work)

    def _allowed(self, task: TaskState, slots: Iterable[Slot], now: float) -> Iterator[Slot]:
        gate = self.gate
        return (slot for slot in _able(task, slots) if gate(task, slot, now)) if gate else _able(task, slots)

    def candidates(self, task: TaskState, now: float) -> list[Slot]:
        """The few slots worth scoring."""
        queue, cluster = self.of(task), self._cluster
        has_files = bool(cluster.kernels and cluster.programs.added(task.spec))
        if len(queue.slots) <= CANDIDATES:
            slots = list(self._allowed(task, queue.slots, now))
        else:
            slots = self._shortlist(task, queue, now, with_file=has_files)
            slots = slots or self._shortlist(task, queue, now, with_file=False)
        if len(slots) < 2:
            return slots
        if has_files:  # with no file for any of them, it goes on to be refused where it would start
            slots = [slot for slot in slots if cluster.has_file(task, slot.device)] or slots
        # A doubtful slot is better than none.
        return [slot for slot in slots if not self._is_doubtful(task, slot, now)] or slots

    def _is_doubtful(self, task: TaskState, slot: Slot, now: float) -> bool:
        if slot in self._cluster.failed_on.get(task, ()) or slot.quarantine.is_aside(now):
            return True
        if not task.bound.blobs and task.bound.output_bytes <= limits.INLINE_BYTES:
            return False
        copies, node = self._cluster.catalog.copies, slot.node
        to_disk = task.bound.output_bytes if task.bound.output_bytes > limits.INLINE_BYTES else 0
        for held in task.bound.blobs.values():
            to_disk += 0 if node.name in copies(held.digest) else held.size_bytes
        return to_disk > 0 and to_disk + limits.SPARE_DISK_BYTES > node.load.disk_free_bytes

    def _shortlist(self, task: TaskState, queue: TaskQueue, now: float, *, with_file: bool) -> list[Slot]:
        """For a queue of many slots."""

        def able(slots: Iterable[Slot]) -> Iterator[Slot]:
            found = self._allowed(task, slots, now)
            return (s for s in found if self._cluster.has_file(task, s.device)) if with_file else found

        def liked(among: int) -> Iterator[Slot]:
            return able(chain.from_iterable(index.slots(tier & among) for tier in tiers))

        def free(among: int) -> Iterator[Slot]:
            return (slot for slot in liked(among & index.vacant) if slot.is_free(task, now))

        index, half = self._index, CANDIDATES // 2
        tiers = index.by_preference(task.spec)
        drawn = able(self._drawn_to(task, queue))
        chosen = dict.fromkeys([*islice(drawn, half), *islice(liked(queue.indexed), 1)])
        if len(queue.models) > 1:  # one GPU among a hundred CPUs must still be seen
            quickest = sorted(able(queue.models), key=lambda s: self._cluster.costs.run_ms(task, s.device))
            for model in quickest[: half // 2]:
                chosen[next(free(queue.indexed & index.by_model[model.device.name]), model)] = None
        more = islice(free(queue.indexed), min(half - 1, CANDIDATES - len(chosen)))
        return list(chosen | dict.fromkeys(more))

    def _drawn_to(self, task: TaskState, queue: TaskQueue) -> Iterator[Slot]:
        """On the nodes that have an edge: the data, the reader, or the program built."""
        cluster = self._cluster
        names = [task.spec.near, task.client_node]
        for held in sorted(task.bound.blobs.values(), key=lambda held: -held.size_bytes):
            names += sorted(cluster.catalog.copies(held.digest))[:3]
        nodes = (cluster.nodes[name] for name in dict.fromkeys(names) if name in cluster.nodes)
        yield from (slot for node in nodes for slot in node.slots if slot in queue.slots)
        warm = 0
        for model in queue.models:
            warm |= self._index.warm.get(cluster.image(task, model), 0)
        yield from self._index.slots(warm & queue.indexed)


def _able(task: TaskState, slots: Iterable[Slot]) -> Iterator[Slot]:
    return (
        slot
        for slot in slots
        if slot.takes_work
        and shortfall(task, slot) is None
        and not (
            (account := slot.node.reservations).holds
            and account.blocked_by(slot.device.id, task.bound.demand)
        )
    )
