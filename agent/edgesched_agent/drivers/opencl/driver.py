"""The agent's side of a kernel. It must not import numpy or pyopencl."""

import os
from collections.abc import Collection
from signal import SIGSEGV

from edgesched._errors import TaskError
from edgesched._protocol.advert import Device
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.drivers.worker_driver import WorkerDriver


class OpenCLDriver(WorkerDriver):
    executor = "edgesched_agent.drivers.opencl.executor:OpenCLExecutor"
    fault = "an out-of-bounds write or read in the kernel; check global_size against the arguments' shapes"

    @classmethod
    def environment(cls, local: LocalDevice, every: Collection[LocalDevice]) -> dict[str, str]:
        if local.opencl is None:
            raise TaskError("unplaceable", f"device {local.device.id} has no OpenCL driver")
        return {
            "OPENBLAS_NUM_THREADS": "1",  # pyopencl imports numpy, which would start one for each core
            "PYOPENCL_NO_CACHE": "1",  # it saves nothing here, and fails where HOME cannot be written
            **local.opencl.environment,
            # PoCL aborts unless it finds `ld`, and a service's PATH may hold only a venv.
            "PATH": os.pathsep.join([*os.get_exec_path(), os.defpath]),
        }

    @classmethod
    def cause_of_death(cls, returncode: int, program: str, device: Device, *, was_running: bool) -> str:
        if device.type == "cpu":  # see `stack.exit_on_stray_access`
            if returncode == -SIGSEGV and was_running:
                return (
                    f"{program} overflowed the stack: on a CPU it holds the private variables of a whole "
                    "work group; give a smaller local_size, or move large private arrays to a __global buffer"
                )
            if returncode == SIGSEGV:
                returncode = -returncode
        return super().cause_of_death(returncode, program, device, was_running=was_running)


DRIVER = OpenCLDriver
