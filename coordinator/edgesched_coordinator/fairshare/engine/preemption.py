"""Which runs to stop, so that a job can start: the fewest, and of those the cheapest."""

import math
from bisect import insort
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

from edgesched_coordinator.fairshare.engine.accounts import Branch
from edgesched_coordinator.fairshare.engine.jobs import Allocation, Host, Room, Run, Shape
from edgesched_coordinator.fairshare.engine.packing import Packer


class Eviction(NamedTuple):
    allocations: tuple[Allocation, ...]
    victims: set[Run]  # some may be stopping already


def cost_of(run: Run, now: float) -> float:
    """A stop is 1. More for time that its account is owed, idled devices, paid time and work at risk."""
    if run.stopping:
        return 0.0
    hours = (now - (run.started_at or 0.0)) / 3600
    owed = 8 * max(0.0, 1 - run.branch.usage(now).received)
    return 1 + owed + run.job.shape.size / 2 + 0.5 * run.allocated + 0.1 * hours / (hours + 1)


def cheapest_eviction(
    shape: Shape, candidates: Mapping[Host, list[Run]], packer: Packer, now: float
) -> Eviction | None:
    """Hosts are searched from the least that each could cost, until none could beat those found."""
    if len(candidates) < shape.members:
        return None
    costs = {run: cost_of(run, now) for runs in candidates.values() for run in runs}
    cost = costs.__getitem__
    bounds = [
        (0.0 if _may_fit(host, shape) else min(map(cost, runs), default=math.inf), host)
        for host, runs in candidates.items()
    ]
    chosen: list[tuple[float, Host, Sequence[int], list[Run]]] = []
    for least, host in sorted(bounds, key=itemgetter(0)):
        if len(chosen) == shape.members and least >= chosen[-1][0]:
            break
        if (usable := host.usable(shape.where)) is None:
            continue
        if (victims := _victims_on(host, shape, usable, candidates[host], cost)) is not None:
            insort(chosen, (sum(map(cost, victims)), host, usable, victims), key=itemgetter(0))
            del chosen[shape.members :]
    if len(chosen) < shape.members:
        return None
    allocations = tuple(
        Allocation(host, packer.best_on(_without(host, victims), host.models, shape, usable)[1])
        for _, host, usable, victims in chosen
    )
    return Eviction(allocations, {run for *_, victims in chosen for run in victims})


def under_caps(
    size: float, branch: Branch, victims: set[Run], candidates: Sequence[Run], now: float
) -> set[Run] | None:
    """The victims, with as many more as bring the account under its caps on devices."""
    victims = set(victims)
    for capped in reversed(branch.capped):
        excess = capped.excess(size) - sum(run.job.shape.size for run in victims if capped in run.branch.path)
        own = [run for run in candidates if capped in run.branch.path and run not in victims]
        while excess > 0:
            if not own:
                return None
            _, index = min(
                (cost_of(run, now) / min(excess, run.job.shape.size), index) for index, run in enumerate(own)
            )
            victims.add(run := own.pop(index))
            excess -= run.job.shape.size
    return victims


def clear_at(host: Host, shape: Shape, free_at: Callable[[Run], float]) -> tuple[float, list[Run]]:
    """When a host that could fit the shape has room for it, and the runs that must go first."""
    usable, room, at, in_the_way = host.usable(shape.where) or (), host.room.copy(), -math.inf, []
    for free, run in sorted([(free_at(run), run) for run in host.runs], key=itemgetter(0)):
        if room.fits(shape, usable):
            break
        room.add(run.job.shape, host.runs[run])
        at = free
        in_the_way.append(run)
    return at, in_the_way


def _may_fit(host: Host, shape: Shape) -> bool:
    return not shape.devices or max(host.room.shares) >= shape.share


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
