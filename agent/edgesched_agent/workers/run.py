"""One job in the pool, from its start to its outcome."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from edgesched._errors import Failure
from edgesched_agent.child.job import Job, Outcome

if TYPE_CHECKING:
    from edgesched_agent.workers.worker import Worker

Group = tuple[str, str, str]  # account, kind, device id: what a worker is tied to


class Staging(Protocol):
    """For a job whose inputs may be in a worker already."""

    def held_bytes(self, worker: "Worker") -> int: ...

    async def prepare(self, worker: "Worker") -> Job:
        """The job as this worker, which waits meanwhile, is to get it. Raises TaskError."""


class Run:
    __slots__ = (
        "building_since",
        "done",
        "failure",
        "group",
        "halt",
        "job",
        "launched",
        "no_room",
        "staging",
        "warmup_s",
    )

    def __init__(
        self, job: Job, group: Group, done: Callable[[Outcome], None], staging: Staging | None
    ) -> None:
        self.job = job
        self.group = group
        self.done = done
        self.staging = staging
        self.halt: Callable[[], object] | None = None  # set by whoever has the run, until it ends
        self.failure: Failure | None = None
        self.building_since: float | None = None
        self.launched = self.no_room = False
        self.warmup_s = 0.0

    def stop(self, failure: Failure) -> None:
        """Kills the worker if the job has reached it; `done` then gets the failure. Safe after the end."""
        if self.halt is not None and self.failure is None:
            self.failure = failure
            self.halt()
