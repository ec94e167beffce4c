"""A program that the driver has built or loaded, and the kernels in it."""

import os
from collections.abc import Mapping, Sequence

import pyopencl as cl
from pyopencl import _cl

from edgesched._errors import TaskError
from edgesched._spec.task import Arg
from edgesched._text import quoted, suggestion
from edgesched_agent.child.job import Job, Outcome
from edgesched_agent.drivers.opencl import checks, signature
from edgesched_agent.drivers.opencl.compiler import Compiler
from edgesched_agent.drivers.opencl.headers import Headers
from edgesched_agent.drivers.opencl.kernel import Kernel, Workspace
from edgesched_agent.drivers.opencl.signature import Parameter

_KEEP_CONST = """#pragma clang diagnostic error "-Wcast-qual"
#pragma clang diagnostic error "-Wincompatible-pointer-types"
#line 1
"""


class SourceProgram:
    def __init__(self, workspace: Workspace, source: str, options: Sequence[str] = ()) -> None:
        self._workspace = workspace
        self._source = source
        self._headers = Headers(source, options)
        self._options = (*options, *self._cache_key())
        text = self._headers.with_source()
        self._compiler = Compiler(workspace.driver, workspace.warmup, source, self._options, text)
        strict = self._build_strictly() if workspace.keeps_data and b"const" in text else None
        self._keeps_const = strict is not None
        self._program = strict or workspace.driver.build(source, self._options)
        self._has_variables = workspace.driver.reports_variables(self._program)
        workspace.is_tainted |= not self._has_variables and workspace.driver.hides_variables(
            source, self._options
        )
        self._kernels: dict[str, Kernel] = {}

    def is_outdated(self) -> bool:
        """Once it has run: whether a new build could give another answer."""
        return self._has_variables or self._headers.have_changed()

    def run(self, job: Job, spool_prefix: str) -> Outcome:
        task = job.task
        if (kernel := self._kernels.get(task.entry)) is None:
            opened = self._open(task.entry, "the source")
            kernel = self._kernels[task.entry] = Kernel(self._workspace, *opened, self._compiler)
        return kernel.run(job, task, spool_prefix)

    def library_kernel(self, entry: str, file: str, passed: Mapping[str, Arg]) -> Kernel:
        """`passed` has the mode and dtype of each argument that its manifest gives it."""
        kernel, parameters = self._open(entry, file)
        checks.check_manifest(entry, parameters, list(passed.values()), file)
        return Kernel(self._workspace, kernel, parameters, self._compiler)

    def _cache_key(self) -> tuple[str, ...]:
        """An option that keeps a driver's cache from giving a build of other headers."""
        if self._workspace.driver.cache_sees_headers:
            return ()
        digest = self._headers.digest() if self._headers.are_known else os.urandom(16).hex()
        return (f"-DEDGESCHED_HEADERS_{digest}",) if digest else ()

    def _build_strictly(self) -> _cl._Program | None:
        """None unless the source never drops a `const`, so that resident data is safe behind one."""
        if "-w" in " ".join(self._options).split():  # which would silence the errors
            return None
        try:
            return self._workspace.driver.build(_KEEP_CONST + self._source, self._options)
        except TaskError:
            return None

    def _open(self, name: str, file: str) -> tuple[cl.Kernel, list[Parameter]]:
        kernel = _create_kernel(self._program, name, file)
        try:
            parameters = signature.read_parameters(kernel, self._keeps_const)
        except cl.Error:  # a driver's cache may lose them, as pyopencl's does
            with self._workspace.warmup():
                self._program = self._workspace.driver.build_afresh(self._source, self._options)
            kernel = cl.Kernel(self._program, name)
            parameters = signature.read_parameters(kernel, self._keeps_const)
        return kernel, signature.resolve(self._compiler, parameters)


class BinaryProgram:
    def __init__(self, workspace: Workspace, binary: bytes, file: str) -> None:
        self._workspace = workspace
        self._program = workspace.driver.load(binary, file)

    def is_outdated(self) -> bool:
        return False

    def library_kernel(self, entry: str, file: str, passed: Mapping[str, Arg]) -> Kernel:
        """Of a binary's kernel, a driver may know no more than the number of arguments."""
        kernel = _create_kernel(self._program, entry, file)
        if kernel.num_args != len(passed):
            raise TaskError(
                "invalid",
                f"the manifest disagrees with {file}: {entry} takes {kernel.num_args} arguments, "
                f"but the manifest passes {len(passed)} ({', '.join(passed)})",
            )
        parameters = [
            Parameter(name, "private" if arg.mode == "value" else "global", arg.dtype or "", arg.dtype)
            for name, arg in passed.items()
        ]
        return Kernel(self._workspace, kernel, parameters, None)


def _create_kernel(program: _cl._Program, name: str, file: str) -> cl.Kernel:
    # NVIDIA's driver crashes when asked for the names in a program that has no kernel.
    any_at_all = program.get_info(cl.program_info.NUM_KERNELS)
    listed = str(program.get_info(cl.program_info.KERNEL_NAMES)) if any_at_all else ""
    if name not in (names := [known for known in listed.split(";") if known]):
        hint = suggestion(name, names) or "; it has no __kernel function at all"
        raise TaskError("invalid", f"{file} has no kernel {quoted(name)}{hint}")
    return cl.Kernel(program, name)
