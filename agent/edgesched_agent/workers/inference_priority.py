"""Inference goes ahead of tasks on the same device."""

import asyncio
import contextlib
from collections.abc import Callable, Collection

from edgesched_agent.child.job import Job
from edgesched_agent.workers.run import Staging
from edgesched_agent.workers.worker import Worker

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


class Gated:
    """A job's staging, and then its wait at the gate."""

    def __init__(self, job: Job, staging: Staging | None, gate: Gate) -> None:
        self._job = job
        self._staging = staging
        self._gate = gate

    def held_bytes(self, worker: Worker) -> int:
        return self._staging.held_bytes(worker) if self._staging else 0

    async def prepare(self, worker: Worker) -> Job:
        job = await self._staging.prepare(worker) if self._staging else self._job
        await self._gate.passed()
        return job
