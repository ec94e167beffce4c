"""The agent's side of a function."""

from collections.abc import Mapping

from edgesched._spec.task import Task
from edgesched_agent.drivers.worker_driver import WorkerDriver


class FunctionDriver(WorkerDriver):
    executor = "edgesched_agent.drivers.function.executor:FunctionExecutor"
    fault = "an out-of-bounds write or read in native code that the function calls"

    @classmethod
    def module_of(cls, task: Task, functions: Mapping[str, str]) -> str:
        """Functions share a process only if they share a module, so none can patch another's libraries."""
        return functions.get(task.entry, "").partition(":")[0]


DRIVER = FunctionDriver
