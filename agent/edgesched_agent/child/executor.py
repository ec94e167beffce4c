"""What a kind of task implements inside a worker: an `Executor` loads a `Program`, which runs jobs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from edgesched._errors import Failure, TaskError
from edgesched_agent.child.job import Job, Outcome
from edgesched_agent.child.messages import DataReply, DataRequest, Setup


class Warmup(Protocol):
    def __call__(self, *, launched: bool = False) -> AbstractContextManager[None]:
        """Time spent inside is not the task's own. With `launched`, its code may start at any moment."""


class WorkerBroken(TaskError):
    """A failure after which the worker cannot be trusted with another job."""


class NoRoom(TaskError):
    """The device had too little free memory. The job may succeed once resident data has made way."""

    def __init__(self, message: str, *, is_broken: bool) -> None:
        super().__init__("too_large", message)
        self.is_broken = is_broken


# Is given a job, and the start of the path of any file that it writes. Raises TaskError.
Program = Callable[[Job, str], Outcome]


class Executor(ABC):
    """There is one in each worker, made for its first job."""

    def __init__(self, setup: Setup, warmup: Warmup) -> None:
        self.setup = setup
        self.warmup = warmup

    @abstractmethod
    def load(self, job: Job) -> Program:
        """Builds or imports what the job runs. A board's last program has been dropped. Raises TaskError."""

    def restore(self) -> None:  # noqa: B027
        """Undoes what a job did to the process, once its reply is on its way."""

    def is_current(self) -> bool:
        """Whether a job would go as it would in a new worker. If not, it gets one."""
        return True

    def move_data(self, request: DataRequest) -> DataReply:
        """Called on a second thread, and only for a kind with the trait `on_device`."""
        return DataReply(Failure("invalid", "this kind of task keeps no data on its device"))
