"""What the mesh has had to share over the policy's window."""

from collections.abc import Iterable

from edgesched_coordinator.fairshare.engine.meter import Meter
from edgesched_coordinator.state.nodes import Node


def size_of(nodes: Iterable[Node]) -> tuple[int, int]:
    """In accelerators, and in cores."""
    sizes = [(len(node.accelerators), node.profile.cpus) for node in nodes]
    return sum(devices for devices, _ in sizes), sum(cores for _, cores in sizes)


class Supply:
    """Use is of the whole window, so it is set against this, and not against what is up at the moment.

    For the part of the window before it began to count, it takes the most that it has known the mesh to have.
    """

    def __init__(self, known: Iterable[Node], window_s: float, now: float) -> None:
        self.window_s = window_s
        self._since = now
        self._most = list(size_of(known))
        self._meters = (Meter(window_s, now), Meter(window_s, now))

    def note(self, size: tuple[int, int], now: float) -> None:
        self._most = list(map(max, self._most, size))
        for meter, amount in zip(self._meters, size, strict=True):
            meter.change(amount - meter.devices, now)

    def mean(self, now: float) -> tuple[float, float]:
        unseen_s = max(0.0, self._since + self.window_s - now)
        devices, cores = (
            (meter.used_s(now) + most * unseen_s) / self.window_s
            for meter, most in zip(self._meters, self._most, strict=True)
        )
        return devices, cores
