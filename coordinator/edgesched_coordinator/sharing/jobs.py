"""Jobs, the hosts that they run on, and their runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from edgesched_coordinator.sharing.accounts import Branch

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
    order: tuple[float, ...]  # within its account; lower goes first, and no two are equal
    min_runtime_s: float  # 0 asks for unallocated time
    debug: bool = False
    limit_s: float = math.inf  # it is stopped after this long
    defer_s: float = 0.0  # how long it may wait for cleaner or cheaper power
    arrived_at: float = 0.0
    overdue: bool = False  # its account is far behind: hosts are cleared for it as for allocated work
    guest: bool = False  # it may start elsewhere at any moment, so no host is cleared for it
    meek: bool = False  # nor is anything stopped for it


class Room:
    """What is free on a host. While victims stop, what is promised to their successor makes it negative."""

    __slots__ = ("memory_bytes", "millicpus", "shares")

    def __init__(self, shares: Sequence[int], millicpus: int, memory_bytes: int) -> None:
        self.shares = list(shares)
        self.millicpus = millicpus
        self.memory_bytes = memory_bytes

    def copy(self) -> Room:
        return Room(self.shares, self.millicpus, self.memory_bytes)

    def fits(self, shape: Shape, usable: Sequence[int]) -> bool:
        if shape.millicpus > max(self.millicpus, 0) or shape.memory_bytes > max(self.memory_bytes, 0):
            return False
        shares, share = self.shares, shape.share
        return len([index for index in usable if shares[index] >= share]) >= shape.devices

    def add(self, shape: Shape, devices: Sequence[int], sign: int = 1) -> None:
        for index in devices:
            self.shares[index] += sign * shape.share
        self.millicpus += sign * shape.millicpus
        self.memory_bytes += sign * shape.memory_bytes


@dataclass(slots=True, eq=False)
class Host:
    name: str
    room: Room
    # The devices that suit a shape's `where`, by index; None if the host does not suit it at all.
    usable: Callable[[Hashable], tuple[int, ...] | None]
    dislike_ms: Callable[[Hashable], float] | None = None  # how much a shape's `where` would rather avoid it
    runs: dict[Run, tuple[int, ...]] = field(default_factory=dict)  # with their devices here
    reservation: Reservation | None = None
    whole: Room = field(init=False)

    def __post_init__(self) -> None:
        self.whole = self.room.copy()

    def could_seat(self, shape: Shape) -> bool:
        return (usable := self.usable(shape.where)) is not None and self.whole.fits(shape, usable)


class Seat(NamedTuple):
    host: Host
    devices: tuple[int, ...]


@dataclass(slots=True, eq=False)
class Run:
    """One attempt of a job, on all its hosts. It holds its seats from before its victims have left them."""

    job: Job
    branch: Branch
    seats: tuple[Seat, ...]
    allocated: bool
    jumped: bool  # the queue, as debug work
    chosen_at: float
    awaited: set[Run]  # its victims
    started_at: float | None = None
    protected_until: float = math.inf
    stopping: bool = False


@dataclass(slots=True, eq=False)
class Reservation:
    """Hosts that are being cleared for a job. Only work that will be gone or can be stopped starts there."""

    job: Job
    branch: Branch
    hosts: tuple[Host, ...]
    due_at: float  # when the last protection there ends; infinite if it must wait for work to finish
    made_at: float
