"""Chooses the hosts and devices that leave the most room for the jobs to come.

This is fragmentation gradient descent (Weng et al., USENIX ATC 2023): a host's free devices are wasted for
a job that cannot use them, and the best place adds the least waste, on average over the jobs seen so far.
Their measure asks only whether one more job would fit. This one also sees CPUs and memory run short early.
A device is wasted, too, for a job that asks for another model.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from heapq import nsmallest
from operator import itemgetter

from edgesched._spec.device_models import matches_model
from edgesched._spec.policy import HOUR_S
from edgesched_coordinator.fairshare.engine.jobs import Allocation, Host, Room, Shape
from edgesched_coordinator.state.tariffs import Tariffs

_KINDS = 64  # of shapes, the commonest
_STRANDED = 0.2  # how much devices count as wasted that suit one job, but that too few CPUs are left to fill
_MOST_SEEN = 4096
_MOST_CACHED = 200_000
_FORGET_AFTER = 4096  # jobs; then those seen so far count half
_State = tuple[
    tuple[str, ...], tuple[int, ...], int, int
]  # models, and the free shares, millicpus and memory
_Kind = tuple[int, int, int, int, str | None]  # devices, share, millicpus, memory, model
_Demand = list[tuple[int, int, int, int, float]]  # kinds, each with its weight in place of its model
_Choice = tuple[tuple[float, ...], tuple[int, ...]]  # a rank, the lower the better, and the devices


class Packer:
    def __init__(self, tariffs: Tariffs) -> None:
        self._tariffs = tariffs
        self._seen: Counter[_Kind] = Counter()
        self._count = 0
        self._review_at = 1
        self._mix: dict[str | None, _Demand] = {}  # by the model asked for
        self._wastes: dict[_State, float] = {}
        self._choices: dict[Shape, dict[Hashable, _Choice | None]] = {}  # by what is free and usable
        self._cached = 0

    @property
    def weighs_power(self) -> bool:
        return self._tariffs.is_weighed

    def note(self, shape: Shape) -> None:
        """A job of this shape was submitted."""
        self._seen[shape.devices, shape.share, shape.millicpus, shape.memory_bytes, shape.model] += 1
        self._count += 1
        if self._count >= self._review_at:
            self._review_at = self._count + min(self._count, _FORGET_AFTER)
            common = self._seen.most_common(_KINDS)
            total = sum(count for _, count in common)
            self._mix, self._wastes = {}, {}
            for kind, count in common:
                self._mix.setdefault(kind[4], []).append((*kind[:4], count / total))
            self._choices, self._cached = {}, 0
            if self._count > _FORGET_AFTER:
                self._seen = Counter({kind: (n + 1) // 2 for kind, n in self._seen.most_common(_MOST_SEEN)})

    def place(self, shape: Shape, hosts: Iterable[Host], now: float) -> tuple[Allocation, ...] | None:
        """One for each member, on a host each. Preferences come first, and then power, if it is weighed."""
        if self._cached >= _MOST_CACHED:
            self._choices, self._cached = {}, 0
        found, choices, where = [], self._choices.setdefault(shape, {}), shape.where
        is_weighed = self._tariffs.is_weighed
        for host in hosts:
            room, usable = host.room, host.usable(where)
            if usable is None:
                continue
            if shape.device_bytes:  # which the key leaves out
                usable = tuple(room.able(shape, usable))
            try:
                choice = choices[
                    key := (room.millicpus, room.memory_bytes, usable, host.models, *room.shares)
                ]
            except KeyError:
                fits = room.fits(shape, usable)
                choice = choices[key] = self.best_on(room, host.models, shape, usable) if fits else None
                self._cached += 1
            if choice:
                rank = choice[0]
                if is_weighed or host.dislike_ms:
                    dislike_ms = host.dislike_ms(where) if host.dislike_ms else 0.0
                    rank = (dislike_ms, self._worth_ms(host, now) if is_weighed else 0.0, *rank)
                found.append((rank, choice[1], host))
        if len(found) < shape.members:
            return None
        return tuple(
            Allocation(host, devices) for _, devices, host in nsmallest(shape.members, found, itemgetter(0))
        )

    def best_on(self, room: Room, models: tuple[str, ...], shape: Shape, usable: Sequence[int]) -> _Choice:
        """The shape must fit."""
        shares = room.shares
        if not any(self._mix):  # no job has asked for a model
            models = ()
        able = sorted(room.able(shape, usable), key=shares.__getitem__)
        choices: list[tuple[int, ...]]
        if shape.devices == 1:
            unlike = {(shares[index], models and models[index]): index for index in reversed(able)}
            choices = [(index,) for index in unlike.values()]
        else:
            choices = [tuple(able[: shape.devices])]
        before = self._waste(_state(models, shares, room.millicpus, room.memory_bytes))
        millicpus, memory_bytes = room.millicpus - shape.millicpus, room.memory_bytes - shape.memory_bytes
        options = []
        for devices in choices:
            left = shares[:]
            for index in devices:
                left[index] -= shape.share
            waste = self._waste(_state(models, left, millicpus, memory_bytes))
            # Of equals, the tightest fit: that keeps devices and hosts whole.
            options.append(
                ((round(waste - before), sum(left), sum(left[i] for i in devices), millicpus), devices)
            )
        return min(options)

    def _worth_ms(self, host: Host, now: float) -> float:
        """Of a device's next hour."""
        tariffs = self._tariffs
        return tariffs.worth_ms(tariffs.bill(tariffs.of(host.name), now, now + HOUR_S))

    def _waste(self, state: _State) -> float:
        if (waste := self._wastes.get(state)) is None:
            models, shares, millicpus, memory_bytes = state
            waste = float(sum(shares))
            for wanted, demand in self._mix.items():
                theirs: Sequence[int] = shares
                if wanted and models:
                    theirs = [
                        s for s, model in zip(shares, models, strict=True) if matches_model(wanted, model)
                    ]
                waste -= _usable(demand, theirs, millicpus, memory_bytes) if theirs else 0.0
            if len(self._wastes) >= _MOST_CACHED:
                self._wastes.clear()
            self._wastes[state] = waste
        return waste


def _state(models: tuple[str, ...], shares: Sequence[int], millicpus: int, memory_bytes: int) -> _State:
    """Of the devices that have room, the fullest first."""
    if not models:
        return (), tuple(sorted([share for share in shares if share > 0])), millicpus, memory_bytes
    free = sorted([pair for pair in zip(shares, models, strict=True) if pair[0] > 0])
    return tuple([model for _, model in free]), tuple([share for share, _ in free]), millicpus, memory_bytes


def _usable(demand: _Demand, shares: Sequence[int], millicpus: int, memory_bytes: int) -> float:
    """How much of these shares those jobs could use, by their weights."""
    total = 0.0
    for devices, share, their_millicpus, their_bytes, weight in demand:
        able = shares[bisect_left(shares, share) :]
        if 0 < devices <= len(able) and their_millicpus <= millicpus and their_bytes <= memory_bytes:
            jobs = min(
                millicpus / their_millicpus if their_millicpus else math.inf,
                memory_bytes / their_bytes if their_bytes else math.inf,
            )
            usable = sum(able)
            total += weight * (usable - _STRANDED * max(0.0, usable - jobs * devices * share))
    return total
