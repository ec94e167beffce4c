"""Jobs, the hosts that they run on, and their runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from edgesched_coordinator.fairshare.engine.accounts import Branch

WHOLE = 1000  # a device, in the thousandths that shares of it are counted in


class Shape(NamedTuple):
    """What a job takes on each of its hosts."""

    devices: int
    share: int = WHOLE  # of each of those devices
    members: int = 1  # hosts
    millicpus: int = 0
    memory_bytes: int = 0
    where: Hashable = None  # which devices will do: see `Host.usable`
    cores: float = 0.0  # that it keeps busy, if it does not reserve them
    host: str | None = None  # the only one that `where` may suit, if that is known
    model: str | None = None  # of device, if `where` asks for one, as `matches_model` takes it
    device_bytes: int = 0  # of the memory of each of its devices

    @property
    def size(self) -> float:
        """In devices, over all its hosts. With no device, in cores."""
        each = self.devices * self.share if self.devices else self.cores * 1000 or self.millicpus
        return each * self.members / WHOLE


@dataclass(slots=True, eq=False)
class Job:
    id: str
    account: str
    shape: Shape
    order: tuple[float, ...]  # within its account: less its priority, when it came, and a number of its own
    min_runtime_s: float  # 0 asks for unallocated time
    debug: bool = False
    limit_s: float = math.inf  # it is stopped after this long
    defer_s: float = 0.0  # how long it may wait for cleaner or cheaper power
    arrived_at: float = 0.0  # when it last began to wait
    preemptible: bool = True
    placeholder: bool = False  # for a kernel or function, which may start elsewhere at any moment
    passive: bool = False  # nothing is stopped or reserved for it

    @property
    def priority(self) -> float:
        return -self.order[0]

    @property
    def submitted_at(self) -> float:
        return self.order[1]

    @property
    def rank(self) -> tuple[bool, tuple[float, ...]]:
        """Its place in its account's queue: one that asks only for idle time comes after all others."""
        return not self.min_runtime_s, self.order


@dataclass(slots=True, eq=False)
class Claimant:
    """A waiting job, with what its claim rests on."""

    job: Job
    branch: Branch
    jumps: bool  # the queue, as debug work
    since: float  # when it became its account's next job
    has_sought_room: bool = False  # whether room has been sought for it, since the last review


class Room:
    """What is free on a host. While victims stop, what is promised to their successor makes it negative."""

    __slots__ = ("device_bytes", "memory_bytes", "millicpus", "shares")

    def __init__(
        self, shares: Sequence[int], millicpus: int, memory_bytes: int, device_bytes: Sequence[int] = ()
    ) -> None:
        """`device_bytes` is needed only for shapes that take any."""
        self.device_bytes = list(device_bytes)
        self.shares = list(shares)
        self.millicpus = millicpus
        self.memory_bytes = memory_bytes

    def copy(self) -> Room:
        return Room(self.shares, self.millicpus, self.memory_bytes, self.device_bytes)

    def fits(self, shape: Shape, usable: Sequence[int]) -> bool:
        if shape.millicpus > max(self.millicpus, 0) or shape.memory_bytes > max(self.memory_bytes, 0):
            return False
        return len(self.able(shape, usable)) >= shape.devices

    def able(self, shape: Shape, usable: Sequence[int]) -> list[int]:
        """Those of the devices that have room for it."""
        shares, share, needed = self.shares, shape.share, shape.device_bytes
        return [i for i in usable if shares[i] >= share and (not needed or self.device_bytes[i] >= needed)]

    def add(self, shape: Shape, devices: Sequence[int], sign: int = 1) -> None:
        for index in devices:
            self.shares[index] += sign * shape.share
            if shape.device_bytes:
                self.device_bytes[index] += sign * shape.device_bytes
        self.millicpus += sign * shape.millicpus
        self.memory_bytes += sign * shape.memory_bytes


@dataclass(slots=True, eq=False)
class Host:
    name: str
    room: Room
    # The devices that suit a shape's `where`, by index; None if the host does not suit it at all.
    usable: Callable[[Hashable], tuple[int, ...] | None]
    dislike_ms: Callable[[Hashable], float] | None = None  # how much a shape's `where` would rather avoid it
    models: tuple[str, ...] = ()  # of its devices, if they are known
    runs: dict[Run, tuple[int, ...]] = field(default_factory=dict)  # with their devices here
    reservation: Reservation | None = None
    whole: Room = field(init=False)

    def __post_init__(self) -> None:
        self.whole = self.room.copy()

    def could_fit(self, shape: Shape) -> bool:
        return (usable := self.usable(shape.where)) is not None and self.whole.fits(shape, usable)


class Allocation(NamedTuple):
    host: Host
    devices: tuple[int, ...]


@dataclass(slots=True, eq=False)
class Run:
    """One attempt of a job, on all its hosts. It holds its devices from before its victims have left them."""

    job: Job
    branch: Branch
    allocations: tuple[Allocation, ...]
    allocated: bool
    jumped: bool  # the queue, as debug work
    chosen_at: float
    awaited: set[Run]  # its victims
    started_at: float | None = None
    protected_until: float = math.inf
    stopping: bool = False
    displaced_larger: bool = False  # it stopped a larger job by a better claim, so it is not backfill

    @property
    def ends_by(self) -> float:
        """When it reaches its job's limit."""
        return (self.chosen_at if self.started_at is None else self.started_at) + self.job.limit_s


@dataclass(slots=True, eq=False)
class Reservation:
    """Hosts that are being cleared for a job. Only work that will be gone or can be stopped starts there."""

    holder: Claimant
    hosts: tuple[Host, ...]
    due_at: float  # when the last protection there ends; infinite if it must wait for work to finish
    made_at: float
