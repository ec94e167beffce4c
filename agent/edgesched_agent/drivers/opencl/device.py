"""One open OpenCL device, its compiler and its loader."""

import gc
import os
import re
from collections.abc import Sequence

import pyopencl as cl
from pyopencl import _cl

from edgesched._errors import TaskError
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.child.executor import WorkerBroken

_LOG_CHARACTERS = 8000
_STATUS = cl.status_code
_BAD_BINARY = (_STATUS.INVALID_BINARY, _STATUS.BUILD_PROGRAM_FAILURE)
_VERSION_2 = re.compile(r"-cl-std=CL2\S*", re.IGNORECASE)
_TEMPORARY_SOURCE = re.compile(r"/[^\s:'\"<=]*/(?:tempfile_\w+|program|OCL\w+|CompileSource)(?:\.cl)?(?=:)")


class OpenCLDevice:
    def __init__(self, local: LocalDevice) -> None:
        assert local.opencl is not None
        self.name = local.device.id
        self.board = local.device.board
        self.is_board = local.device.is_board
        try:
            platform = cl.get_platforms()[local.opencl.platform]
            self.device = platform.get_devices()[local.opencl.device]
            self.context = cl.Context([self.device])
        except (cl.Error, IndexError) as error:
            # What NVIDIA's driver says when it is the card that has no room for another context.
            full = isinstance(error, cl.Error) and error.code == cl.status_code.OUT_OF_HOST_MEMORY
            hint = "; other processes may have filled the device's memory" if full else ""
            raise WorkerBroken("crashed", f"cannot open {self.name} through OpenCL: {error}{hint}") from error
        self._is_pocl = platform.name == "Portable Computing Language"
        # PoCL generates machine code at a kernel's first launch with each work-group size.
        self.compiles_at_launch = self._is_pocl
        self.cache_sees_headers = self._is_pocl  # its key is the preprocessed source

    def build(self, source: str, options: Sequence[str]) -> _cl._Program:
        """Bypasses pyopencl's cache, whose binaries lose the arguments' types. Drivers have their own."""
        if self.is_board:
            raise TaskError(
                "invalid",
                f"{self.name} is an FPGA board, which runs no source; build the kernel with the vendor's "
                "compiler, and add the binary with `edgesched kernel add`",
            )
        program = _cl._Program(self.context, source or "\n")
        try:
            flags = " ".join((*options, "-cl-kernel-arg-info")).encode()
            program._build(options=flags, devices=None)
        except cl.Error as error:
            log = self._build_log(program) or str(error)
            raise TaskError("build_failed", f"the source does not build for {self.name}:\n{log}") from error
        return program

    def build_afresh(self, source: str, options: Sequence[str]) -> _cl._Program:
        """Misses the driver's cache too."""
        return self.build(source, (*options, f"-DEDGESCHED_BUILD_{os.urandom(8).hex()}"))

    def reports_variables(self, program: _cl._Program) -> bool:
        """Whether the program has variables that outlive a launch. A new build starts them afresh."""
        try:
            return bool(program.get_build_info(self.device, cl.program_build_info.GLOBAL_VARIABLE_TOTAL_SIZE))
        except cl.Error:  # before OpenCL 2.0, which brought them
            return False

    def hides_variables(self, source: str, options: Sequence[str]) -> bool:
        """PoCL 3 builds such variables as OpenCL C 2.0, reports none, and keeps them from build to build.

        As OpenCL C 3.0 it refuses them, which shows that they are there. Those that are `const` are
        made constants first, since they cannot change.
        """
        flags = " ".join(options)
        if not (self._is_pocl and _VERSION_2.search(flags)):
            return False
        program = _cl._Program(self.context, "#define const __constant\n" + source.removeprefix("\ufeff"))
        try:
            program._build(options=_VERSION_2.sub("-cl-std=CL3.0", flags).encode(), devices=None)
        except cl.Error:
            log = str(program.get_build_info(self.device, cl.program_build_info.LOG))
            return "must reside in constant address space" in log
        return False

    def load(self, binary: bytes, file: str) -> _cl._Program:
        """On a board this is the reprogramming. A driver may die of a binary that nobody has checked."""
        if self.is_board:
            # It is refused while the last program or a kernel of it lives, as one may in a cycle.
            gc.collect()
        try:
            program = _cl._Program(self.context, [self.device], [binary])
            program._build(options=b"", devices=None)
        except cl.Error as error:
            if error.code in _BAD_BINARY:
                problem = f"the driver of {self.name} refuses {file} ({error})"
                raise TaskError("build_failed", f"{problem}; build it for this device and driver") from error
            hint = "; another process may hold the board" if self.is_board else ""
            raise WorkerBroken("crashed", f"{self.name} could not load {file} ({error}){hint}") from error
        return program

    def _build_log(self, program: _cl._Program) -> str:
        try:
            log = str(program.get_build_info(self.device, cl.program_build_info.LOG))
        except (cl.Error, UnicodeError):
            return ""
        log = _TEMPORARY_SOURCE.sub("source", log).strip()
        return log if len(log) <= _LOG_CHARACTERS else log[:_LOG_CHARACTERS] + "\n(the rest is left out)"
