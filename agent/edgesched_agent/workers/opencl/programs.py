"""A program that the driver has built or loaded, and the kernels in it."""

from collections.abc import Sequence
from typing import NamedTuple

import pyopencl as cl
from pyopencl import _cl

from edgesched._errors import TaskError
from edgesched._text import quoted, suggestion
from edgesched_agent.workers.executors import Warmup
from edgesched_agent.workers.job import Job, Outcome
from edgesched_agent.workers.opencl import checks, signature
from edgesched_agent.workers.opencl.driver import Driver
from edgesched_agent.workers.opencl.kernel import Kernel, Memory
from edgesched_agent.workers.opencl.signature import Parameter
from edgesched_bitstreams.manifest import Manifest


class Bench(NamedTuple):
    """What all the kernels of one worker run on."""

    driver: Driver
    memory: Memory
    warmup: Warmup

    def mount(self, kernel: cl.Kernel, parameters: list[Parameter]) -> Kernel:
        return Kernel(self.driver, self.memory, self.warmup, kernel, parameters)


class SourceProgram:
    def __init__(self, bench: Bench, source: str, options: Sequence[str] = ()) -> None:
        self._bench = bench
        self._source = source
        self._options = options
        self._program = bench.driver.build(source, options)
        self._kernels: dict[str, Kernel] = {}

    def run(self, job: Job, spool_prefix: str) -> Outcome:
        task = job.task
        if (kernel := self._kernels.get(task.entry)) is None:
            kernel = self._kernels[task.entry] = self._bench.mount(*self._open(task.entry, "the source"))
        return kernel.run(job, task, spool_prefix)

    def kernel_for(self, manifest: Manifest, variant_index: int) -> Kernel:
        entry, file = manifest.entry(variant_index), manifest.variants[variant_index].file
        kernel, parameters = self._open(entry, file)
        passed = signature.passed_by(manifest, variant_index)
        checks.check_manifest(entry, parameters, list(passed.values()), file)
        return self._bench.mount(kernel, parameters)

    def _open(self, name: str, file: str) -> tuple[cl.Kernel, list[Parameter]]:
        driver, _, warmup = self._bench
        kernel = _create_kernel(self._program, name, file)
        try:
            parameters = signature.read_parameters(kernel)
        except cl.Error:  # a driver's cache may lose them, as pyopencl's does
            with warmup():
                self._program = driver.build_afresh(self._source, self._options)
            kernel = cl.Kernel(self._program, name)
            parameters = signature.read_parameters(kernel)
        if any(map(signature.is_unresolved, parameters)):
            with warmup():
                parameters = signature.resolve(driver, self._source, self._options, parameters)
        return kernel, parameters


class BinaryProgram:
    def __init__(self, bench: Bench, binary: bytes, file: str) -> None:
        self._bench = bench
        self._program = bench.driver.load(binary, file)

    def kernel_for(self, manifest: Manifest, variant_index: int) -> Kernel:
        entry, file = manifest.entry(variant_index), manifest.variants[variant_index].file
        kernel = _create_kernel(self._program, entry, file)
        passed = signature.passed_by(manifest, variant_index)
        if kernel.num_args != len(passed):
            raise TaskError(
                "invalid",
                f"the manifest disagrees with {file}: {entry} takes {kernel.num_args} arguments, "
                f"but the manifest passes {len(passed)} ({', '.join(passed)})",
            )
        return self._bench.mount(kernel, signature.assumed_parameters(passed))


def _create_kernel(program: _cl._Program, name: str, file: str) -> cl.Kernel:
    # NVIDIA's driver crashes when asked for the names in a program that has no kernel.
    any_at_all = program.get_info(cl.program_info.NUM_KERNELS)
    listed = str(program.get_info(cl.program_info.KERNEL_NAMES)) if any_at_all else ""
    if name not in (names := [known for known in listed.split(";") if known]):
        hint = suggestion(name, names) or "; it has no __kernel function at all"
        raise TaskError("invalid", f"{file} has no kernel {quoted(name)}{hint}")
    return cl.Kernel(program, name)
