"""The table of task kinds, and what a worker needs from each."""

from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, runtime_checkable

from edgesched._errors import TaskError
from edgesched_agent.child.job import Job, Outcome
from edgesched_agent.child.messages import Setup


class Row(NamedTuple):
    path: str  # "module:class", an Executor. Only workers import it
    needs_opencl: bool
    fault: str  # what most likely made the worker touch memory that is not its own


EXECUTORS = {
    "opencl": Row(
        "edgesched_agent.drivers.opencl.executor:OpenCLExecutor",
        needs_opencl=True,
        fault="an out-of-bounds write or read in the kernel; check global_size against the arguments' shapes",
    ),
    "function": Row(
        "edgesched_agent.drivers.function.executor:FunctionExecutor",
        needs_opencl=False,
        fault="an out-of-bounds write or read in native code that the function calls",
    ),
}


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


class Program(Protocol):
    def run(self, job: Job, spool_prefix: str) -> Outcome:
        """Raises TaskError."""


@runtime_checkable
class RunsInProcess(Protocol):
    """An executor whose programs share the worker's interpreter, and so can change it."""

    def restore(self) -> None:
        """Called once a job's reply is on its way."""

    def is_current(self) -> bool:
        """Whether a job would go as it would in a new worker."""


class Executor(Protocol):
    def __init__(self, setup: Setup, warmup: Warmup) -> None: ...

    def load(self, job: Job) -> Program:
        """Builds or imports what the job runs. A board's last program has been dropped. Raises TaskError."""
