"""Turns a task's source, or its kernel in the library, into something that runs."""

import contextlib
import hashlib
from collections.abc import Hashable

from msgspec import structs

from edgesched._errors import TaskError
from edgesched._protocol.kernels import Choice
from edgesched._spec.documents import decode_text
from edgesched._spec.task import Arg
from edgesched._text import quoted
from edgesched_agent.child import inputs
from edgesched_agent.child.executor import Executor, Program, Warmup
from edgesched_agent.child.files import FILES
from edgesched_agent.child.job import Job, Outcome
from edgesched_agent.child.messages import DataReply, DataRequest, Setup
from edgesched_agent.drivers.opencl import stack
from edgesched_agent.drivers.opencl.device import OpenCLDevice
from edgesched_agent.drivers.opencl.device_memory import DeviceMemory
from edgesched_agent.drivers.opencl.host_memory import HostMemory
from edgesched_agent.drivers.opencl.kernel import Memory, Workspace
from edgesched_agent.drivers.opencl.programs import BinaryProgram, SourceProgram
from edgesched_bitstreams import library
from edgesched_bitstreams.binaries import check_variant
from edgesched_bitstreams.call import Call, check_call, size_dtype
from edgesched_bitstreams.manifest import Manifest, from_json

_MAX_CALLS = 256
_MAX_KERNELS = 64  # of one file, counting each version of a manifest


class OpenCLExecutor(Executor):
    def __init__(self, setup: Setup, warmup: Warmup) -> None:
        super().__init__(setup, warmup)
        is_cpu = setup.device.device.type == "cpu"
        with stack.large_stacks() if is_cpu else contextlib.nullcontext():
            self._driver = OpenCLDevice(setup.device)
        if is_cpu:
            stack.exit_on_stray_access()
        context, is_board = self._driver.context, self._driver.is_board
        host = HostMemory(context) if is_cpu else None
        self._memory: Memory = host if host and host.works_in_place() else DeviceMemory(context, is_board)
        self._workspace = Workspace(self._driver, self._memory, warmup, setup.keeps_data)

    def is_current(self) -> bool:
        return not self._workspace.is_tainted

    def move_data(self, request: DataRequest) -> DataReply:
        assert isinstance(self._memory, DeviceMemory)
        return self._memory.resident.do(request)

    def load(self, job: Job) -> Program:
        (built, run), has_run = self._build(job), False

        def run_up_to_date(job: Job, spool_prefix: str) -> Outcome:
            nonlocal built, run, has_run
            if has_run and built.is_outdated():
                with self.warmup():
                    built, run = self._build(job)
            has_run = True
            return run(job, spool_prefix)

        return run_up_to_date

    def _build(self, job: Job) -> tuple[SourceProgram | BinaryProgram, Program]:
        task = job.task
        if self._driver.is_board and isinstance(self._memory, DeviceMemory):
            self._memory.forget_image()
        if task.source is not None:
            built = SourceProgram(self._workspace, task.source, task.options)
            return built, built.run
        _refuse_options(job)
        if job.kernel is not None:
            file = _AddedFile(self._workspace, job, job.kernel)
            return file.program, file.run
        manifest, variant_index, source = library.load(task.entry)
        built = SourceProgram(self._workspace, source)
        return built, _LibraryKernel(built, manifest, variant_index).run


def _refuse_options(job: Job) -> None:
    # A macro can replace any word of the source, which would be sending code without the right to.
    if job.task.options:
        raise TaskError("invalid", f"the library's kernel {quoted(job.task.entry)} takes no build options")


class _AddedFile:
    """One file of the library, which serves every kernel in it, each by its job's manifest."""

    def __init__(self, workspace: Workspace, job: Job, choice: Choice) -> None:
        self._board = workspace.driver.board
        self._kernels: dict[Choice, _LibraryKernel] = {}
        content = _read_whole(job, choice)
        self._first = choice, self._checked_manifest(job, choice)
        variant = self._first[1].variants[choice.variant]
        self.program = (
            BinaryProgram(workspace, content, variant.file)
            if variant.binary
            else SourceProgram(workspace, decode_text(content))
        )

    def run(self, job: Job, spool_prefix: str) -> Outcome:
        _refuse_options(job)
        choice = job.kernel
        assert choice is not None
        if (kernel := self._kernels.get(choice)) is None:
            manifest = self._first[1] if choice == self._first[0] else self._checked_manifest(job, choice)
            if len(self._kernels) == _MAX_KERNELS:
                del self._kernels[next(iter(self._kernels))]
            kernel = self._kernels[choice] = _LibraryKernel(self.program, manifest, choice.variant)
        return kernel.run(job, spool_prefix)

    def _checked_manifest(self, job: Job, choice: Choice) -> Manifest:
        manifest = from_json(choice.manifest)
        with FILES.path_to(job.paths[choice.digest]) as path:
            check_variant(manifest, choice.variant, path, self._board)
        return manifest


def _read_whole(job: Job, choice: Choice) -> bytes:
    copy = f"this node's copy of the file of {job.task.entry}"
    try:
        with open(job.paths[choice.digest], "rb", opener=FILES.opener) as file:
            content = file.read()
    except OSError as error:
        raise TaskError("data_lost", f"cannot read {copy}: {error.strerror}") from error
    if hashlib.sha256(content).hexdigest() != choice.digest:
        raise TaskError("data_lost", f"{copy} is damaged: its SHA-256 is not {choice.digest}")
    return content


class _LibraryKernel:
    """Holds each call to the manifest, which also gives the sizes that the call leaves out."""

    def __init__(
        self, program: SourceProgram | BinaryProgram, manifest: Manifest, variant_index: int
    ) -> None:
        self._manifest = manifest
        self._variant_index = variant_index
        variant = manifest.variants[variant_index]
        args = {array.name: Arg(array.mode, array.dtype, (0,)) for array in manifest.arrays}
        args |= {value.name: Arg("value", value.dtype, ()) for value in manifest.values}
        args |= {name: Arg("value", size_dtype(variant, name), ()) for name in manifest.sizes}
        passed = {name: args[name] for name in manifest.order(variant)}
        self._kernel = program.library_kernel(manifest.entry(variant_index), variant.file, passed)
        self._calls: dict[Hashable, Call] = {}

    def run(self, job: Job, spool_prefix: str) -> Outcome:
        task = job.task
        args = [
            structs.replace(arg, data=inputs.read(job, arg)) if arg.mode == "value" and arg.ref else arg
            for arg in task.args
        ]
        key = (task.local_size, *[(a.mode, a.dtype, a.shape, a.mode == "value" and a.data) for a in args])
        if (call := self._calls.get(key)) is None:
            max_group_items = self._kernel.max_group_items
            call = check_call(self._manifest, self._variant_index, args, task.local_size, max_group_items)
            if len(self._calls) == _MAX_CALLS:
                del self._calls[next(iter(self._calls))]
            self._calls[key] = call
        complete = structs.replace(
            task, args=call.arguments(args), global_size=call.global_size, local_size=call.local_size
        )
        return self._kernel.run(job, complete, spool_prefix)
