"""Hosts grouped by device models and free room, so that a seat is chosen among a few of each group."""

from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from operator import itemgetter

from edgesched._device_models import matches_model
from edgesched_coordinator.sharing.jobs import Host, Shape

_State = tuple[Hashable, ...]
_by_order = itemgetter(0)


@lru_cache(4096)
def _of_model(wanted: str, models: tuple[str, ...]) -> Sequence[int]:
    return [index for index, model in enumerate(models) if matches_model(wanted, model)]


class Alike:
    def __init__(self) -> None:
        self._groups: dict[_State, list[tuple[int, Host]]] = {}
        self._places: dict[Host, tuple[_State, int]] = {}
        self._count = 0

    def file(self, host: Host) -> None:
        """Call whenever its room changes. Hosts keep the order in which they were first filed."""
        self._count += 1
        order, room = self._places[host][1] if host in self._places else self._count, host.room
        self.drop(host)
        state = (host.models, room.millicpus, room.memory_bytes, *room.shares)
        self._places[host] = state, order
        insort(self._groups.setdefault(state, []), (order, host), key=_by_order)

    def drop(self, host: Host) -> None:
        if place := self._places.pop(host, None):
            state, order = place
            group = self._groups[state]
            del group[bisect_left(group, order, key=_by_order)]
            if not group:
                del self._groups[state]

    def shortlist(self, shape: Shape, admits: Callable[[Host], bool]) -> list[Host]:
        """In order. A host is left out only if enough earlier ones would seat the shape as well."""
        found, where = [], shape.where
        for group in self._groups.values():
            first = group[0][1]
            room = first.room
            suiting = _of_model(shape.model, first.models) if shape.model else range(len(room.shares))
            if not room.fits(shape, suiting):
                continue
            wanted = shape.members
            for order, host in group:
                if admits(host) and (usable := host.usable(where)) is not None:
                    found.append((order, host))
                    suits = not shape.devices or len(usable) == len(suiting)
                    wanted -= suits and not (host.dislike_ms and host.dislike_ms(where))
                    if not wanted:
                        break
        return [host for _, host in sorted(found, key=_by_order)]
