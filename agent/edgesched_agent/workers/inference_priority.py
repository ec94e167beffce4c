"""Inference goes ahead of tasks on the same device."""

import asyncio
import contextlib
from collections.abc import Callable, Collection

LAUNCH_WAIT_S = 0.25


class InferencePriority:
    """A CPU's scheduler can preempt a task. Another device's cannot, so there a launch waits for a gap."""

    def __init__(self, cpus: Collection[str], on_cpus_change: Callable[[], None]) -> None:
        self.hosting_cpus: frozenset[str] = frozenset()
        self.gates: dict[str, Gate] = {}  # of the other devices that have replicas
        self._cpus = frozenset(cpus)
        self._on_cpus_change = on_cpus_change

    def set_hosts(self, devices: set[str]) -> None:
        """Says which devices have replicas."""
        self.gates = {device: self.gates.get(device) or Gate() for device in devices - self._cpus}
        if self._cpus & devices != self.hosting_cpus:
            self.hosting_cpus = self._cpus & devices
            self._on_cpus_change()

    def set_busy(self, device: str, replica: str, is_busy: bool) -> None:
        if gate := self.gates.get(device):
            gate.set_busy(replica, is_busy)


class Gate:
    """Holds a launch back, for a while at most, until no replica on its device is busy."""

    def __init__(self) -> None:
        self._busy: set[str] = set()
        self._free = asyncio.Event()

    def set_busy(self, replica: str, is_busy: bool) -> None:
        (self._busy.add if is_busy else self._busy.discard)(replica)
        (self._free.clear if self._busy else self._free.set)()

    async def passed(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAUNCH_WAIT_S):
                while self._busy:
                    await self._free.wait()
