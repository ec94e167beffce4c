"""Turns a task's source, or its name in the library, into something that runs."""

from collections.abc import Hashable, Sequence

import pyopencl as cl
from msgspec import structs
from pyopencl import _cl

from edgesched._errors import TaskError
from edgesched._text import quoted, suggestion
from edgesched_agent.workers import inputs
from edgesched_agent.workers.executors import Program, Warmup
from edgesched_agent.workers.job import Job, Outcome
from edgesched_agent.workers.messages import Setup
from edgesched_agent.workers.opencl import signature
from edgesched_agent.workers.opencl.device_memory import DeviceMemory
from edgesched_agent.workers.opencl.driver import Driver
from edgesched_agent.workers.opencl.host_memory import HostMemory
from edgesched_agent.workers.opencl.kernel import Kernel, Memory
from edgesched_bitstreams import library
from edgesched_bitstreams.call import Call, check_call
from edgesched_bitstreams.manifest import Manifest

_MAX_CALLS = 256


class OpenCLExecutor:
    def __init__(self, setup: Setup, warmup: Warmup) -> None:
        self._driver = Driver(setup.device)
        self._warmup = warmup
        host = HostMemory(self._driver.context) if setup.device.device.type == "cpu" else None
        self._memory: Memory = host if host and host.works_in_place() else DeviceMemory(self._driver.context)

    def load(self, job: Job) -> Program:
        task = job.task
        if task.source is not None:
            return _SourceProgram(self._driver, self._memory, self._warmup, task.source, task.options)
        if task.options:
            # A macro can replace any word of the source, which would be sending code without the right to.
            raise TaskError("invalid", f"the library's kernel {quoted(task.entry)} takes no build options")
        manifest, _, source = library.load(task.entry)
        program = _SourceProgram(self._driver, self._memory, self._warmup, source, ())
        return _LibraryProgram(manifest, program.kernel(task.entry))


def _kernel_names(program: _cl._Program) -> list[str]:
    # NVIDIA's driver crashes when asked for the names in a program that has no kernel.
    if not program.get_info(cl.program_info.NUM_KERNELS):
        return []
    return [name for name in str(program.get_info(cl.program_info.KERNEL_NAMES)).split(";") if name]


class _SourceProgram:
    def __init__(
        self, driver: Driver, memory: Memory, warmup: Warmup, source: str, options: Sequence[str]
    ) -> None:
        self._driver = driver
        self._memory = memory
        self._warmup = warmup
        self._source = source
        self._options = options
        self._program = driver.build(source, options)
        self._names = _kernel_names(self._program)
        self._kernels: dict[str, Kernel] = {}

    def run(self, job: Job, spool_prefix: str) -> Outcome:
        task = job.task
        return (self._kernels.get(task.entry) or self.kernel(task.entry)).run(job, task, spool_prefix)

    def kernel(self, name: str) -> Kernel:
        if name not in self._names:
            hint = suggestion(name, self._names) or "; it has no __kernel function at all"
            raise TaskError("invalid", f"the source has no kernel {quoted(name)}{hint}")
        kernel = cl.Kernel(self._program, name)
        try:
            parameters = signature.read_parameters(kernel)
        except cl.Error:  # a driver's cache may lose them, as pyopencl's does
            with self._warmup():
                self._program = self._driver.build_afresh(self._source, self._options)
            kernel = cl.Kernel(self._program, name)
            parameters = signature.read_parameters(kernel)
        if any(map(signature.is_unresolved, parameters)):
            with self._warmup():
                parameters = signature.resolve(self._driver, self._source, self._options, parameters)
        self._kernels[name] = Kernel(self._driver, self._memory, self._warmup, kernel, parameters)
        return self._kernels[name]


class _LibraryProgram:
    def __init__(self, manifest: Manifest, kernel: Kernel) -> None:
        self._manifest = manifest
        self._kernel = kernel
        self._calls: dict[Hashable, Call] = {}

    def run(self, job: Job, spool_prefix: str) -> Outcome:
        task = job.task
        args = [
            structs.replace(arg, data=inputs.read(job, arg)) if arg.mode == "value" and arg.ref else arg
            for arg in task.args
        ]
        key = (task.local_size, *[(a.mode, a.dtype, a.shape, a.mode == "value" and a.data) for a in args])
        if (call := self._calls.get(key)) is None:
            call = check_call(self._manifest, 0, args, task.local_size, self._kernel.max_group_items)
            if len(self._calls) == _MAX_CALLS:
                del self._calls[next(iter(self._calls))]
            self._calls[key] = call
        complete = structs.replace(
            task,
            args=call.arguments(args),
            global_size=call.global_size,
            local_size=call.local_size,
        )
        return self._kernel.run(job, complete, spool_prefix)
