"""Which runs to stop, so that a job can start: the fewest, and of those the cheapest."""

import math
from collections.abc import Callable, Iterable, Sequence
from heapq import nsmallest
from operator import itemgetter
from typing import NamedTuple

from edgesched_coordinator.sharing.jobs import WHOLE, Host, Room, Run, Seat, Shape
from edgesched_coordinator.sharing.packing import Packer


class Eviction(NamedTuple):
    seats: tuple[Seat, ...]
    victims: set[Run]  # some may be stopping already


def cheapest_eviction(
    shape: Shape, hosts: Iterable[Host], yields: Callable[[Run], bool], packer: Packer, now: float
) -> Eviction | None:
    def cost(run: Run) -> float:
        """A stop is 1. More for time that its account is owed, idled devices, paid time and work at risk."""
        if run.stopping:
            return 0.0
        hours = (now - (run.started_at or 0.0)) / 3600
        owed = 8 * max(0.0, 1 - run.branch.standing(now).received)
        return 1 + owed + run.job.shape.size / 2 + 0.5 * run.allocated + 0.1 * hours / (hours + 1)

    options = []
    for host in hosts:
        if (usable := host.usable(shape.where)) is None:
            continue
        candidates = [run for run in host.runs if run.stopping or yields(run)]
        if not shape.devices:  # work on CPUs never takes a device from another
            candidates = [run for run in candidates if not host.runs[run]]
        gain = sum([len(host.runs[run]) for run in candidates])
        if gain + len([share for share in host.room.shares if share > 0]) < shape.devices:
            continue
        if (victims := _victims_on(host, shape, usable, candidates, cost)) is not None:
            options.append((sum(map(cost, victims)), host, usable, victims))
    if len(options) < shape.members:
        return None
    chosen = nsmallest(shape.members, options, itemgetter(0))
    seats = tuple(
        Seat(host, packer.best_on(_without(host, victims), shape, usable)[1])
        for _, host, usable, victims in chosen
    )
    return Eviction(seats, {run for *_, victims in chosen for run in victims})


def clear_at(host: Host, shape: Shape, free_at: Callable[[Run], float]) -> tuple[float, float] | None:
    """When the host could have room, and the devices that must be cleared for it. None if it never could."""
    usable = host.usable(shape.where)
    if usable is None or not host.whole.fits(shape, usable):
        return None
    room, at, in_the_way = host.room.copy(), -math.inf, 0.0
    for run in sorted(host.runs, key=free_at):
        if room.fits(shape, usable):
            break
        room.add(run.job.shape, host.runs[run])
        at, in_the_way = free_at(run), in_the_way + len(host.runs[run]) * run.job.shape.share / WHOLE
    return at, in_the_way


def _victims_on(
    host: Host, shape: Shape, usable: Sequence[int], candidates: list[Run], cost: Callable[[Run], float]
) -> list[Run] | None:
    if not _without(host, candidates).fits(shape, usable):
        return None
    # Sparing the dearest first may leave many small ones where one large one would do, so try both ways.
    ways = (
        sorted(candidates, key=cost, reverse=True),
        sorted(candidates, key=lambda run: len(host.runs[run])),
    )
    best: list[Run] | None = None
    for spared_first in ways[: 1 + (len(candidates) > 2)]:
        room, victims = _without(host, candidates), []
        for run in spared_first:
            room.add(run.job.shape, host.runs[run], -1)
            if not room.fits(shape, usable):
                room.add(run.job.shape, host.runs[run])
                victims.append(run)
        if best is None or sum(map(cost, victims)) < sum(map(cost, best)):
            best = victims
    return best


def _without(host: Host, runs: Iterable[Run]) -> Room:
    room = host.room.copy()
    for run in runs:
        room.add(run.job.shape, host.runs[run])
    return room
