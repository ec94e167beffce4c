"""One job in the pool, from its start to its outcome."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from edgesched._errors import Failure
from edgesched_agent.child.job import Job, Outcome
from edgesched_agent.workers.inference_priority import Gate

if TYPE_CHECKING:
    from edgesched_agent.workers.worker import Worker

STOPPED = Failure("cancelled", "the attempt was stopped")


class Group(NamedTuple):
    """What a worker is tied to for life."""

    account: str
    kind: str
    device: str


class Staging(Protocol):
    """For a job whose inputs may be in a worker already."""

    def held_bytes(self, worker: "Worker") -> int: ...

    async def prepare(self, worker: "Worker") -> Job:
        """The job as this worker, which waits meanwhile, is to get it. Raises TaskError."""


@dataclass(slots=True, eq=False)
class Run:
    job: Job
    group: Group
    done: Callable[[Outcome], None]
    staging: Staging | None
    gate: Gate | None  # if its device has replicas
    halt: Callable[[], object] | None = None  # set by whoever has the run, until it ends
    failure: Failure | None = None
    building_since: float | None = None
    launched: bool = False
    no_room: bool = False
    warmup_s: float = 0.0

    async def prepare(self, worker: "Worker") -> Job:
        job = await self.staging.prepare(worker) if self.staging else self.job
        if self.gate:
            await self.gate.passed()
        return job

    def stop(self, failure: Failure = STOPPED) -> None:
        """Kills the worker if the job has reached it; `done` then gets the failure. Safe after the end."""
        if self.halt is not None and self.failure is None:
            self.failure = failure
            self.halt()
