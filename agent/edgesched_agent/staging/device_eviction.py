"""Which blobs stay in one device's memory, over all its workers. It only decides."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

from edgesched._protocol.advert import Device

_Worker = TypeVar("_Worker", bound=Hashable)
MAX_BLOBS = 4096


def limit_bytes(device: Device) -> int:
    """The rest is for drivers, programs and spare buffers, or for the host whose memory it is."""
    memory_bytes = device.memory_bytes
    return memory_bytes // 4 if device.shares_host_memory else memory_bytes - memory_bytes // 8


class DeviceEviction(Generic[_Worker]):
    """A copy is one blob in one worker. One that a job uses is part of what that job reserved."""

    def __init__(self, limit_bytes: int) -> None:
        self.total_bytes = 0
        self._limit_bytes = limit_bytes
        self._copies: dict[tuple[_Worker, str], int] = {}  # the least recently used first
        self._holders: dict[str, list[_Worker]] = {}
        self._in_use: Counter[tuple[_Worker, str]] = Counter()

    def size_bytes(self, worker: _Worker, digest: str) -> int:
        """0 if it is not there."""
        return self._copies.get((worker, digest), 0)

    def holders(self, digest: str) -> tuple[_Worker, ...]:
        return tuple(self._holders.get(digest, ()))

    def digests(self, worker: _Worker | None = None) -> list[str]:
        if worker is None:
            return list(self._holders)
        return [digest for holder, digest in self._copies if holder == worker]

    def is_in_use(self, worker: _Worker, digest: str) -> bool:
        return (worker, digest) in self._in_use

    def touch(self, worker: _Worker, digest: str, size_bytes: int) -> bool:
        """Makes it the most recently used. Returns whether it is new."""
        if is_new := self._copies.pop((worker, digest), None) is None:
            self._holders.setdefault(digest, []).append(worker)
            self.total_bytes += size_bytes
        self._copies[worker, digest] = size_bytes
        return is_new

    def remove(self, worker: _Worker, digest: str) -> None:
        if (size_bytes := self._copies.pop((worker, digest), None)) is not None:
            self.total_bytes -= size_bytes
            self._holders[digest].remove(worker)
            if not self._holders[digest]:
                del self._holders[digest]

    def use(self, worker: _Worker, digests: Iterable[str]) -> None:
        self._in_use.update((worker, digest) for digest in digests)

    def release(self, worker: _Worker, digests: Iterable[str]) -> None:
        self._in_use -= Counter((worker, digest) for digest in digests)

    def could_fit(self, wanted_bytes: float) -> bool:
        return wanted_bytes <= self._limit_bytes

    def has_room(self, wanted_bytes: float) -> bool:
        """Whether running tasks can have this much beside the copies that none of them uses."""
        idle_bytes = self.total_bytes - sum(self._copies.get(copy, 0) for copy in self._in_use)
        return self.could_fit(idle_bytes + wanted_bytes) and len(self._copies) <= MAX_BLOBS

    def victim(
        self, wanted_bytes: float, may_go: Callable[[str], bool] = lambda digest: True
    ) -> tuple[_Worker, str] | None:
        """The copy to evict next. None once there is room, or no way to make more."""
        if self.has_room(wanted_bytes):
            return None
        return next((copy for copy in self._copies if copy not in self._in_use and may_go(copy[1])), None)
