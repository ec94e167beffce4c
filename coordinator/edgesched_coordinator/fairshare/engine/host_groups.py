"""Hosts grouped by device models and free room, so that the packer looks at only a few of each group."""

from bisect import bisect_left, insort
from collections.abc import Callable
from operator import itemgetter

from edgesched._spec.device_models import matches_model
from edgesched_coordinator.fairshare.engine.jobs import Host, Shape

_State = tuple[int, ...]
_Groups = dict[_State, list[tuple[int, Host]]]
_by_order = itemgetter(0)


class HostGroups:
    def __init__(self) -> None:
        self._groups: dict[tuple[str, ...], _Groups] = {}  # by the models of their devices
        self._places: dict[Host, tuple[_State, int]] = {}
        self._count = 0

    def file(self, host: Host) -> None:
        """Call whenever its room changes. Hosts keep the order in which they were first filed."""
        self._count += 1
        order, room = self._places[host][1] if host in self._places else self._count, host.room
        self.drop(host)
        state = (room.millicpus, room.memory_bytes, *room.shares, *room.device_bytes)
        self._places[host] = state, order
        insort(self._groups.setdefault(host.models, {}).setdefault(state, []), (order, host), key=_by_order)

    def drop(self, host: Host) -> None:
        if place := self._places.pop(host, None):
            state, order = place
            groups = self._groups[host.models]
            del groups[state][bisect_left(groups[state], order, key=_by_order)]
            if not groups[state]:
                del groups[state]

    def shortlist(self, shape: Shape, admits: Callable[[Host], bool]) -> list[Host]:
        """In order. A host is left out only if enough earlier ones would fit the shape as well."""
        found, where = [], shape.where
        for models, groups in self._groups.items():
            named = [i for i, model in enumerate(models) if shape.model and matches_model(shape.model, model)]
            if shape.model and not named:
                continue
            for group in groups.values():
                room = group[0][1].room
                if not room.fits(shape, suiting := named or range(len(room.shares))):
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
