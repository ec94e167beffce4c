"""Chooses the seats that leave the most room for the jobs to come.

This is fragmentation gradient descent (Weng et al., USENIX ATC 2023): a host's free devices are wasted for
a job that cannot use them, and the best seat adds the least waste, on average over the jobs seen so far.
Their measure asks only whether one more job would fit. This one also sees CPUs and memory run short early.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from heapq import nsmallest
from operator import itemgetter

from edgesched._policy import HOUR_S
from edgesched_coordinator.sharing.jobs import WHOLE, Host, Room, Seat, Shape
from edgesched_coordinator.sharing.tariffs import Tariffs

_KINDS = 64  # of shapes, the commonest
_STRANDED = 0.2  # how much devices count as wasted that suit one job, but that too few CPUs are left to fill
_MOST_SEEN = 4096
_MOST_CACHED = 200_000
_FORGET_AFTER = 4096  # jobs; then those seen so far count half
_State = tuple[tuple[int, ...], int, int]
_Kind = tuple[int, int, int, int]  # devices, share, millicpus, memory
_Choice = tuple[tuple[float, ...], tuple[int, ...]]  # a rank, the lower the better, and the devices


class Packer:
    def __init__(self, tariffs: Tariffs) -> None:
        self._tariffs = tariffs
        self._seen: Counter[_Kind] = Counter()
        self._count = 0
        self._review_at = 1
        self._mix: list[tuple[int, int, int, int, float]] = []
        self._wastes: dict[_State, float] = {}
        self._choices: dict[Shape, dict[Hashable, _Choice | None]] = {}  # by what is free and usable
        self._cached = 0

    @property
    def weighs_power(self) -> bool:
        return self._tariffs.is_weighed

    def note(self, shape: Shape) -> None:
        """A job of this shape was submitted."""
        self._seen[shape.devices, shape.share, shape.millicpus, shape.memory_bytes] += 1
        self._count += 1
        if self._count >= self._review_at:
            self._review_at = self._count + min(self._count, _FORGET_AFTER)
            common = self._seen.most_common(_KINDS)
            total = sum(count for _, count in common)
            self._mix, self._wastes = [(*kind, count / total) for kind, count in common], {}
            self._choices, self._cached = {}, 0
            if self._count > _FORGET_AFTER:
                self._seen = Counter({kind: (n + 1) // 2 for kind, n in self._seen.most_common(_MOST_SEEN)})

    def seats(self, shape: Shape, hosts: Iterable[Host], now: float) -> tuple[Seat, ...] | None:
        """One for each member, on a host each. Preferences come first, and then power, if it is weighed."""
        if self._cached >= _MOST_CACHED:
            self._choices, self._cached = {}, 0
        found, choices, where = [], self._choices.setdefault(shape, {}), shape.where
        is_weighed = self._tariffs.is_weighed
        for host in hosts:
            room, usable = host.room, host.usable(where)
            try:
                choice = choices[key := (room.millicpus, room.memory_bytes, usable, *room.shares)]
            except KeyError:
                choice = choices[key] = (
                    self.best_on(room, shape, usable)
                    if usable is not None and room.fits(shape, usable)
                    else None
                )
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
            Seat(host, devices) for _, devices, host in nsmallest(shape.members, found, itemgetter(0))
        )

    def best_on(self, room: Room, shape: Shape, usable: Sequence[int]) -> _Choice:
        """The shape must fit."""
        shares = room.shares
        able = sorted((index for index in usable if shares[index] >= shape.share), key=shares.__getitem__)
        choices: list[tuple[int, ...]]
        if shape.devices == 1 and shape.share < WHOLE:
            choices = [(index,) for index in {shares[index]: index for index in reversed(able)}.values()]
        else:
            choices = [tuple(able[: shape.devices])]
        before = self._waste((tuple(sorted(shares)), room.millicpus, room.memory_bytes))
        options = []
        for devices in choices:
            left = shares[:]
            for index in devices:
                left[index] -= shape.share
            state = (
                tuple(sorted(left)),
                room.millicpus - shape.millicpus,
                room.memory_bytes - shape.memory_bytes,
            )
            # Of equals, the tightest fit: that keeps devices and hosts whole.
            rank = (round(self._waste(state) - before), sum(left), sum(left[i] for i in devices), state[1])
            options.append((rank, devices))
        return min(options)

    def _worth_ms(self, host: Host, now: float) -> float:
        """Of a device's next hour."""
        tariffs = self._tariffs
        return tariffs.worth_ms(tariffs.bill(tariffs.of(host.name), now, now + HOUR_S))

    def _waste(self, state: _State) -> float:
        if (waste := self._wastes.get(state)) is None:
            shares, millicpus, memory_bytes = state
            shares = shares[bisect_left(shares, 1) :]
            waste = float(sum(shares))
            for devices, share, their_millicpus, their_bytes, weight in self._mix if shares else ():
                able = shares[bisect_left(shares, share) :]
                if 0 < devices <= len(able) and their_millicpus <= millicpus and their_bytes <= memory_bytes:
                    jobs = min(
                        millicpus / their_millicpus if their_millicpus else math.inf,
                        memory_bytes / their_bytes if their_bytes else math.inf,
                    )
                    usable = sum(able)
                    waste -= weight * (usable - _STRANDED * max(0.0, usable - jobs * devices * share))
            if len(self._wastes) >= _MOST_CACHED:
                self._wastes.clear()
            self._wastes[state] = waste
        return waste
