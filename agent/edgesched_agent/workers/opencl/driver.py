"""One open OpenCL device, and its compiler."""

import os
import re
from collections.abc import Sequence

import pyopencl as cl
from pyopencl import _cl

from edgesched._errors import TaskError
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.workers.executors import Spoiled

_LOG_CHARACTERS = 8000
_TEMPORARY_SOURCE = re.compile(r"/[^\s:'\"<=]*/(?:tempfile_\w+|program|OCL\w+|CompileSource)(?:\.cl)?(?=:)")


class Driver:
    def __init__(self, local: LocalDevice) -> None:
        assert local.opencl is not None
        self.name = local.device.id
        try:
            platform = cl.get_platforms()[local.opencl.platform]
            self.device = platform.get_devices()[local.opencl.device]
            self.context = cl.Context([self.device])
        except (cl.Error, IndexError) as error:
            # What NVIDIA's driver says when it is the card that has no room for another context.
            full = isinstance(error, cl.Error) and error.code == cl.status_code.OUT_OF_HOST_MEMORY
            hint = "; other processes may have filled the device's memory" if full else ""
            raise Spoiled("crashed", f"cannot open {self.name} through OpenCL: {error}{hint}") from error
        # PoCL generates machine code at a kernel's first launch with each work-group size.
        self.compiles_at_launch = platform.name == "Portable Computing Language"

    def build(self, source: str, options: Sequence[str]) -> _cl._Program:
        """Bypasses pyopencl's cache, whose binaries lose the arguments' types. Drivers have their own."""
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

    def _build_log(self, program: _cl._Program) -> str:
        try:
            log = str(program.get_build_info(self.device, cl.program_build_info.LOG))
        except (cl.Error, UnicodeError):
            return ""
        log = _TEMPORARY_SOURCE.sub("source", log).strip()
        return log if len(log) <= _LOG_CHARACTERS else log[:_LOG_CHARACTERS] + "\n(the rest is left out)"
