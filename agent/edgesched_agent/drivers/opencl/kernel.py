"""One built kernel: plans each new shape of call once, then launches it with the least work."""

import errno
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from time import perf_counter, sleep
from typing import Any, NamedTuple, Protocol

import pyopencl as cl

from edgesched._errors import TaskError
from edgesched._spec.task import Arg, Task
from edgesched_agent.child import inputs
from edgesched_agent.child.executor import NoRoom, Warmup, WorkerBroken
from edgesched_agent.child.job import Job, Outcome, Produced
from edgesched_agent.child.outputs import Content, produce
from edgesched_agent.drivers.opencl import checks
from edgesched_agent.drivers.opencl.buffers import Port
from edgesched_agent.drivers.opencl.compiler import Compiler
from edgesched_agent.drivers.opencl.device import OpenCLDevice
from edgesched_agent.drivers.opencl.signature import Parameter

_MAX_PLANS = 256
_PROMPT_START_S = 0.02  # a launch that takes longer to start is being compiled
_STATUS = cl.status_code
_OUT_OF_MEMORY = (
    _STATUS.MEM_OBJECT_ALLOCATION_FAILURE,
    _STATUS.OUT_OF_HOST_MEMORY,
    _STATUS.INVALID_BUFFER_SIZE,
)
_BAD_SIZES = (
    _STATUS.INVALID_WORK_GROUP_SIZE,
    _STATUS.INVALID_WORK_ITEM_SIZE,
    _STATUS.INVALID_GLOBAL_WORK_SIZE,
)


class Memory(Protocol):
    """The buffers of one job at a time."""

    queue: cl.CommandQueue
    to_device_bytes: int
    from_device_bytes: int

    def stage(self, job: Job, arg: Arg, size_bytes: int, is_const: bool, port: Port | None) -> cl.Buffer:
        """A buffer with the argument's content, or with zeros for an `out`."""

    def finish(self, launch: cl.Event | None, launched_at: float) -> tuple[Sequence[Content | str], float]:
        """Waits. Gives the outputs, which last until `release`, and the kernel's own time in seconds."""

    def retain(self, produced: Sequence[Produced]) -> None:
        """Keeps the blobs that the job read and made, for later jobs."""

    def release(self) -> None: ...

    def recover(self) -> bool:
        """After a failed allocation. Returns whether the worker holds data, and can go on."""


@dataclass
class Workspace:
    """What all the kernels of one worker run on."""

    driver: OpenCLDevice
    memory: Memory
    warmup: Warmup
    keeps_data: bool
    is_tainted: bool = False  # it holds a program's variables, which only a new process starts afresh


class _Plan(NamedTuple):
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None
    sizes_bytes: list[int]  # of each argument, as the kernel gets it


class Kernel:
    def __init__(
        self, workspace: Workspace, kernel: cl.Kernel, parameters: list[Parameter], compiler: Compiler | None
    ) -> None:
        """A binary's has no `compiler` to ask about its structs."""
        self._driver = driver = workspace.driver
        self._memory = workspace.memory
        self._warmup = workspace.warmup
        self._kernel = kernel
        self._parameters = parameters
        self._compiler = compiler
        # Read now: later, these would count the `local` arguments of the last launch.
        info = cl.kernel_work_group_info
        self._own_local_bytes = kernel.get_work_group_info(info.LOCAL_MEM_SIZE, driver.device)
        self.max_group_items = kernel.get_work_group_info(info.WORK_GROUP_SIZE, driver.device)
        self._plans: dict[Hashable, _Plan] = {}

    def run(self, job: Job, task: Task, spool_prefix: str) -> Outcome:
        """`task` is the job's, with whatever the library filled in."""
        key = (task.global_size, task.local_size, *[(arg.mode, arg.dtype, arg.shape) for arg in task.args])
        known = self._plans.get(key)
        plan = known or self._plan(task)
        try:
            started = perf_counter()
            self._set_arguments(job, task, plan)
            staged = launched = perf_counter()
            launch = self._launch(task, plan)
            if known is None:
                if launch is not None and self._driver.compiles_at_launch:
                    self._await_compiler(launch, task.timeout_s)
                    launched = perf_counter()
                self._remember(key, plan)
            contents, run_s = self._memory.finish(launch, launched)
            transfer_s = staged - started + max(0.0, perf_counter() - launched - run_s)
            args = [arg for arg in task.args if arg.mode in ("out", "inout")]
            outputs = [
                (arg.dtype or "bytes", arg.shape or (), content, arg.keep)
                for arg, content in zip(args, contents, strict=True)
            ]
            produced, memory = produce(outputs, spool_prefix), self._memory
            moved = memory.to_device_bytes, memory.from_device_bytes
            outcome = Outcome(produced, None, 0.0, transfer_s * 1e3, run_s * 1e3, *moved)
            if job.residence is not None:
                memory.retain(produced)
        except cl.Error as error:
            raise self._driver_failure(task, error) from error
        except TaskError as error:
            if not isinstance(error, WorkerBroken):
                self._memory.release()
            raise
        self._memory.release()
        return outcome

    def _plan(self, task: Task) -> _Plan:
        assert task.global_size is not None  # a task with source has one, and the library works it out
        work_items = math.prod(task.global_size)
        checks.check_arguments(task.entry, self._parameters, task.args, self._compiler, work_items)
        checks.check_memory(self._driver, task.entry, self._parameters, task.args, self._own_local_bytes)
        local_size = checks.check_sizes(self._driver, self._kernel, task.global_size, task.local_size)
        sizes_bytes = [
            (arg.mode == "value" and parameter.size_bytes) or inputs.size_bytes(arg)
            for parameter, arg in zip(self._parameters, task.args, strict=True)
        ]
        return _Plan(task.global_size, local_size, sizes_bytes)

    def _remember(self, key: Hashable, plan: _Plan) -> None:
        if len(self._plans) == _MAX_PLANS:
            del self._plans[next(iter(self._plans))]
        self._plans[key] = plan

    def _set_arguments(self, job: Job, task: Task, plan: _Plan) -> None:
        kernel: Any = self._kernel  # the stubs lack two of the calls below
        for index, arg in enumerate(task.args):
            size_bytes = plan.sizes_bytes[index]
            try:
                if arg.mode == "value":
                    # set_arg tries the other kinds of argument first, which takes 20 microseconds.
                    kernel._set_arg_buf(index, inputs.read(job, arg).ljust(size_bytes, b"\0"))
                elif arg.mode == "local":
                    kernel.set_arg(index, cl.LocalMemory(size_bytes))
                else:
                    port = Port(kernel, index) if self._driver.is_board else None
                    buffer = self._memory.stage(job, arg, size_bytes, self._parameters[index].is_const, port)
                    kernel.set_arg(index, buffer)
            except cl.Error as error:
                if error.code not in (_STATUS.INVALID_ARG_SIZE, _STATUS.INVALID_ARG_VALUE):
                    raise
                raise TaskError(
                    "invalid",
                    f"args[{index}] of {task.entry} is `{self._parameters[index].declaration()}`, "
                    f"for which the driver refuses {size_bytes} bytes: {error}",
                ) from error
            except OSError as error:
                if error.errno != errno.ENOMEM:
                    raise
                raise TaskError(
                    "too_large",
                    f"the node has no memory for args[{index}] of {task.entry}: {size_bytes} bytes",
                ) from error

    def _launch(self, task: Task, plan: _Plan) -> cl.Event | None:
        if 0 in plan.global_size:
            return None
        try:
            return cl.enqueue_nd_range_kernel(
                self._memory.queue, self._kernel, plan.global_size, plan.local_size
            )
        except cl.Error as error:
            if error.code not in (*_BAD_SIZES, _STATUS.OUT_OF_RESOURCES):
                raise
            # Lack of resources is how drivers refuse a large group, and also how they report being broken.
            kind = WorkerBroken if error.code == _STATUS.OUT_OF_RESOURCES else TaskError
            raise kind(
                "invalid",
                f"{self._driver.name} cannot launch {task.entry} with global_size {list(plan.global_size)} "
                f"and local_size {plan.local_size and list(plan.local_size)} ({error}); "
                f"try groups of at most {self.max_group_items} work items, or less local memory",
            ) from error

    def _await_compiler(self, launch: cl.Event, timeout_s: float) -> None:
        """Keeps a driver's late compilation out of the task's time."""
        self._memory.queue.flush()
        # A kernel's first launch nearly always compiles; a later one only if its groups are of a new size.
        prompt_until = perf_counter() + (min(_PROMPT_START_S, timeout_s / 4) if self._plans else 0.0)
        while _is_waiting(launch) and perf_counter() < prompt_until:
            sleep(0.00002)
        if _is_waiting(launch):
            with self._warmup(launched=True):
                while _is_waiting(launch):  # the pool kills a worker that builds for too long
                    sleep(0.001)

    def _driver_failure(self, task: Task, error: cl.Error) -> TaskError:
        """After a kernel's fault, a GPU's context fails every later call, so the worker must go."""
        if error.code in _OUT_OF_MEMORY:
            problem = f"{self._driver.name} has no free memory for {task.entry}: {error}"
            return NoRoom(problem, is_broken=not self._memory.recover())
        return WorkerBroken(
            "crashed",
            f"{self._driver.name} failed while running {task.entry} ({error}); the likely cause is an "
            "out-of-bounds write or read in the kernel; check global_size against the arguments' shapes",
        )


def _is_waiting(event: cl.Event) -> bool:
    return event.command_execution_status > cl.command_execution_status.RUNNING
