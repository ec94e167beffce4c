"""The coordinator's picture of a node: its slots, and what runs on them and waits for them."""

from __future__ import annotations

from bisect import bisect_left, insort_left
from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import NamedTuple, Protocol

from msgspec import Struct

from edgesched._protocol.advert import Advert, Device, Load, Profile, Warm
from edgesched._protocol.wire import Demand, Hold, Holder, Resident, Terms
from edgesched._spec import limits
from edgesched._spec.kinds import KINDS
from edgesched._spec.models import Replica
from edgesched._spec.task import Task
from edgesched_coordinator.state.boards import Board, Image
from edgesched_coordinator.state.capacity import MODEL_PLACES, Reservations
from edgesched_coordinator.state.quarantine import Quarantine
from edgesched_coordinator.tasks.state import AccountOrder, Share, TaskState

PREFERENCE_MS = 2000.0  # more than most builds take, so a preferred node wins even when it is cold
_order = attrgetter("queue.order")
_parked_ms = attrgetter("queue.parked_ms")


class Attempt(Struct, eq=False):
    """Holds its share until the agent says that it is over, even if the task was cancelled before."""

    number: int
    task: TaskState
    slot: Slot
    demand: Demand
    started_at: float
    expected_ms: float
    program: str
    terms: Terms
    followers: tuple[Attempt, ...] = ()  # of a gang's rank 0: the other ranks, which have its number
    waited_ms: float = 0.0  # by its task, from its submission to this start
    preempted: bool = False
    sent: bool = False  # a durable task's is sent only once the ledger has it
    shared: bool = False  # another ran on its device meanwhile, so its time says little

    def remaining_ms(self, now: float) -> float:
        """Once overdue, an attempt is expected to take as long again as it has so far."""
        elapsed_ms = (now - self.started_at) * 1000
        return self.expected_ms - elapsed_ms if elapsed_ms < self.expected_ms else elapsed_ms


def command_ms(spec: Task) -> float:
    """Nothing predicts a command's time, but other tasks should not count on its ending soon."""
    return min(spec.timeout_s, limits.DEFAULT_MIN_RUNTIME_S) * 1000


class Slot:
    """Where a task can go: a device, or (`host`) the node's cores, for functions that ask for no device.

    A second host slot (`for_models`) has the places in which model tasks wait for a replica's answer.
    """

    def __init__(self, node: Node, device: Device, *, host: bool = False, for_models: bool = False) -> None:
        self.node = node
        self.device = device
        self.host = host
        self.for_models = for_models
        self.is_accelerator = device.type != "cpu"
        self.takes_work = node.up
        self.quarantine = Quarantine()
        self.board = Board() if device.is_board else None
        self.resident: dict[str, bool] = {}  # the blobs in its memory, and whether each is on disk too
        # By service, in order: the tasks for which waiting here beats starting elsewhere.
        self.parked: dict[Share, list[TaskState]] = {}
        self._parked_ms: dict[Share, float] = {}

    def is_for(self, demand: Demand) -> bool:
        return self.host == (demand.count == 0) and self.for_models == (demand.places > 0)

    def fits(self, demand: Demand) -> bool:
        return self.node.reservations.fits(self.device.id, demand)

    def is_next(self, task: TaskState, now: float) -> bool:
        for share, queue in self.parked.items():
            if (
                queue[0].queue.order < task.queue.order
                if share is task.queue.share
                else turn(queue[0], now) < turn(task, now)
            ):
                return False
        return True

    def is_free(self, task: TaskState, now: float) -> bool:
        """Whether the task can start now, and take nothing that an earlier one on this node waits for."""
        if not self.fits(task.bound.demand) or (self.parked and not self.is_next(task, now)):
            return False
        for other in self.node.slots:
            if (
                other.parked
                and other is not self
                and turn(head := other.head(now), now) < turn(task, now)
                and self.node.reservations.would_delay(
                    self.device.id, task.bound.demand, other.device.id, head.bound.demand
                )
            ):
                return False
        return True

    def head(self, now: float) -> TaskState:
        if len(self.parked) == 1:
            (queue,) = self.parked.values()
            return queue[0]
        return min((queue[0] for queue in self.parked.values()), key=partial(turn, now=now))

    def has_room(self) -> bool:
        held = self.node.reservations
        if self.for_models:
            return held.places < MODEL_PLACES
        return (held.cpus / self.node.profile.cpus if self.host else held.count[self.device.id]) < 0.999

    def is_open(self, task: TaskState, now: float) -> bool:
        """Whether it has any room that no earlier task waits for."""
        return self.has_room() and (not self.parked or self.is_next(task, now))

    def share_taken(self, demand: Demand) -> float:
        """The part of this slot that a task takes."""
        share = self.node.reservations.share(self.device.id, demand)
        if self.host:
            share = demand.places / MODEL_PLACES if self.for_models else demand.cpus / self.node.profile.cpus
        return share

    def park(self, task: TaskState, image: Image) -> None:
        queue = self.parked.setdefault(task.queue.share, [])
        insort_left(queue, task, key=_order)
        self._parked_ms[task.queue.share] = self._parked_ms.get(task.queue.share, 0.0) + task.queue.parked_ms
        if self.board:
            self.board.park(task, image)

    def unpark(self, task: TaskState) -> None:
        if self.board:
            self.board.unpark(task)
        queue = self.parked[task.queue.share]
        del queue[0 if queue[0] is task else bisect_left(queue, task.queue.order, key=_order)]
        self._parked_ms[task.queue.share] -= task.queue.parked_ms
        if not queue:
            del self.parked[task.queue.share], self._parked_ms[task.queue.share]

    def wait_ms(self, task: TaskState, now: float) -> float:
        """Until the task could start here. A board adds its parked tasks itself, by image."""
        wait_ms = 0.0 if self.fits(task.bound.demand) else self._until_room_ms(task.bound.demand, now)
        if not self.parked or self.board:
            return wait_ms
        ahead = bisect_left(self.parked.get(task.queue.share, ()), task.queue.order, key=_order)
        for share, queue in self.parked.items():
            # Services take turns, so another's queue counts only as far as this task is deep in its own.
            count = ahead if share is task.queue.share else ahead + (turn(queue[0], now) < turn(task, now))
            if count * 2 < len(queue):
                wait_ms += sum(map(_parked_ms, queue[:count]))
            elif count < len(queue):
                wait_ms += self._parked_ms[share] - sum(map(_parked_ms, queue[count:]))
            else:
                wait_ms += self._parked_ms[share]
        return wait_ms

    def _until_room_ms(self, demand: Demand, now: float) -> float:
        held, ended, wait_ms = self.node.reservations, [], 0.0
        if demand.count == 1 and not held.holds:  # if a like attempt has the device, only its end helps
            for attempt in self.node.attempts.values():
                if attempt.slot is self and attempt.demand == demand:
                    return attempt.remaining_ms(now)
        attempts = sorted(self.node.attempts.values(), key=lambda attempt: attempt.remaining_ms(now))
        if attempts and attempts[0].slot is self and attempts[0].demand == demand:
            return attempts[0].remaining_ms(now)
        for attempt in attempts:
            held.release(attempt.slot.device.id, attempt.demand)
            ended.append(attempt)
            wait_ms = attempt.remaining_ms(now)
            if self.fits(demand):
                break
        for attempt in ended:
            held.take(attempt.slot.device.id, attempt.demand)
        return wait_ms


def turn(task: TaskState, now: float) -> tuple[AccountOrder, float, int, str, tuple[float, ...]]:
    """The order of waiting tasks. Services take turns, so that one's flood delays no other.

    Under a policy, their accounts' order comes before that, and then the priority.
    """
    share = task.queue.share
    account_order = share.account_order(now) if share.account_order else Share.LEVEL
    priority = 0 if account_order is Share.LEVEL else task.queue.order[0]
    return account_order, priority, share.turns, task.service.name, task.queue.order


class NodeIndex(Protocol):
    def room_changed(self, node: Node) -> None: ...
    def warm_programs_changed(self, node: Node) -> None: ...


class Node:
    """A node, for as long as it stays up or stays down. One that leaves or rejoins is a new object."""

    def __init__(self, profile: Profile, advert: Advert | None = None) -> None:
        self.name = profile.name
        self.profile = profile
        self.up = advert is not None
        self.load = advert.load if advert else Load()
        self.warnings = advert.warnings if advert else ()
        self.faults = advert.faults if advert else ()
        self.draining = False  # by an operator's word, or for its faults
        self.states = advert.states if advert else {}
        self.sequence = advert.sequence if advert else 0
        self.replicas: dict[str, Replica] = {}  # by id
        self.holds: dict[str, Hold] = {}  # as it reports them; the account also has those that are planned
        self.reservations = Reservations(profile)
        self.attempts: dict[int, Attempt] = {}
        self.settled: list[int] = []  # attempts whose ends are recorded, which it has yet to be told
        self.warm: set[tuple[str, str, str]] = set()  # (device id, account, program)
        self.incoming: dict[str, float] = {}  # the last blobs that it was sent for, and when each is due
        self.needed: tuple[str, ...] | None = None  # the last `Needed` that it was sent
        self.index: NodeIndex | None = None  # in a large mesh
        cpu = next(device for device in profile.devices if device.type == "cpu")
        self.slots = [Slot(self, cpu, host=True), *(Slot(self, device) for device in profile.devices)]
        self.slots.append(Slot(self, cpu, host=True, for_models=True))
        self.accelerators = [slot for slot in self.slots if slot.is_accelerator]

    def take_devices(self) -> None:
        """Those of its profile, which has gained some, or describes some anew."""
        self.reservations.set_devices(self.profile.devices)
        for device in self.profile.devices:
            slots = [slot for slot in self.slots if slot.device.id == device.id]
            for slot in slots:
                slot.device = device
            if not slots:
                self.slots.insert(-1, Slot(self, device))
        self.accelerators = [slot for slot in self.slots if slot.is_accelerator]
        self.index = None  # which is made afresh
        self.set_draining(self.draining)

    def set_draining(self, draining: bool) -> None:
        """Its replicas serve until they have moved."""
        self.draining = draining
        for slot in self.slots:
            slot.takes_work = self.up and (slot.for_models or not draining)

    def serving(self) -> set[tuple[str, str]]:
        """The model and device of each ready replica."""
        return {(one.model, one.device) for one in self.replicas.values() if one.state == "ready"}

    def add(self, attempt: Attempt) -> Attempt:
        if self.attempts and not attempt.slot.host:
            for other in self.attempts.values():
                if other.slot is attempt.slot:
                    other.shared = attempt.shared = True
        self.attempts[attempt.number] = attempt
        self.reservations.take(attempt.slot.device.id, attempt.demand)
        if self.index:
            self.index.room_changed(self)
        return attempt

    def drop(self, attempt: Attempt) -> None:
        del self.attempts[attempt.number]
        self.reservations.release(attempt.slot.device.id, attempt.demand)
        if self.index:
            self.index.room_changed(self)

    def set_warm(self, warm: Iterable[Warm]) -> None:
        """The node's word, and what it has been sent since."""
        self.warm = set()
        devices = {slot.device.id: slot for slot in self.slots if not slot.host}
        for slot in self.slots:
            if slot.board:
                slot.board.image = None
        for one in warm:
            if one.device in devices:
                self.warm_up(devices[one.device], one.account, one.program)
        for attempt in self.attempts.values():
            self.warm_up(attempt.slot, attempt.task.account, attempt.program)
        if self.index:
            self.index.warm_programs_changed(self)

    def warm_up(self, slot: Slot, account: str, program: str) -> None:
        key = (slot.device.id, account, program)
        if key in self.warm and not slot.board:
            return
        traits = KINDS.get(program.partition(":")[0])  # a kernel's program may be named by a hash instead
        if traits and traits.batch:
            return
        if slot.board and (traits is None or traits.on_device):
            if slot.board.image:
                self.warm.discard((slot.device.id, *slot.board.image))
            slot.board.image = (account, program)
        if key not in self.warm:
            self.warm.add(key)
            if self.index:
                self.index.warm_programs_changed(self)

    def set_resident(self, change: Resident) -> None:
        for slot in self.slots:
            if slot.device.id == change.device and not slot.host:
                for digest in change.gone:
                    slot.resident.pop(digest, None)
                slot.resident |= dict.fromkeys(change.unsaved, False) | dict.fromkeys(change.saved, True)

    def holder(self) -> Holder:
        return Holder(self.name, self.profile.addresses)


def preference_ms(spec: Task, node: Node) -> float:
    """What a node's labels add to the score, where they go against `prefer` and `avoid`."""
    if not (spec.prefer or spec.avoid):
        return 0.0
    labels = node.profile.labels
    unmet = sum(labels.get(key) != value for key, value in spec.prefer.items())
    unmet += sum(labels.get(key) == value for key, value in spec.avoid.items())
    return unmet * PREFERENCE_MS


class Change(NamedTuple):
    """A node's old object and its new one; or the same one twice, if it now takes other work."""

    old: Node | None
    new: Node

    @property
    def old_slots(self) -> list[Slot]:
        return self.old.slots if self.old else []
