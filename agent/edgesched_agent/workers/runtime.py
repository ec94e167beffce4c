"""What the pool must be told of a kind of task, to start and reuse its workers."""

from collections.abc import Collection, Mapping

from edgesched._protocol.advert import Device
from edgesched._spec.task import Task
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.capacity.visibility import device_variables
from edgesched_agent.process.worker_process import describe_exit


class Runtime:
    executor: str  # "module:class" of an `Executor`, which only workers import
    fault = "an out-of-bounds write or read in native code"  # the likely cause of a bad memory access

    @classmethod
    def environment(cls, local: LocalDevice, every: Collection[LocalDevice]) -> dict[str, str]:
        """The variables of a worker, which serves this one device all its life. Raises TaskError."""
        return device_variables([local] if local.device.type != "cpu" else [], every)

    @classmethod
    def module_of(cls, task: Task, functions: Mapping[str, str]) -> str | None:
        """Tasks share a worker only if this is the same."""
        return None

    @classmethod
    def cause_of_death(cls, returncode: int, program: str, device: Device, *, was_running: bool) -> str:
        if was_running:
            return describe_exit(returncode, cls.fault)
        how = describe_exit(returncode, "a fault in the compiler, the driver or an imported module")
        return f"while loading {program}, {how}"
