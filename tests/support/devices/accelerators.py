"""Modelled boards and discrete GPUs, for tests and benchmarks: real PoCL devices under an OpenCL layer.

    box = Accelerators(tmp_path / "box", Cpu(), Gpu(memory_bytes=64 << 20), Board("alpha", reprogram_s=0.1))
    site.add("a", environment=box.environment)   # a/cpu0, a/gpu0 and a/fpga0, and no other OpenCL device
    cpu, gpu, board = box.probe("a")             # or LocalDevices, for a WorkerPool in this process
    image = pocl_binary(source)                  # bytes that a Board loads
    box.count(2, "reprogramming"), box.bytes(1, "write"), box.events(1, "run")   # by place in the box
    box.change(2, hangs=True); box.change(1, slowdown=5)                         # takes effect at once

Kernels really compute. The product is not told: it sees only what the OpenCL API says. Give each node a box
of its own, as the processes of one box share its devices' memory and its boards.

A Board refuses source, gives no argument information, and refuses a program while any living process holds
another, a kernel of it, or a buffer, as an Alveo card does. Copies and launches stay asynchronous, so two
queues can overlap.
"""

import dataclasses
import functools
import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import uvloop
from msgspec import structs

from edgesched_agent.capacity.probe import probe_devices

_POCL = "/etc/OpenCL/vendors/pocl.icd"
_MODEL = struct.Struct("lllddd80s")  # `struct model` in accelerators.c
_STATE_BYTES = 32 * 1024
_MAX_DEVICES = 8
_BUILD = """
import sys, pyopencl as cl
device = cl.get_platforms()[0].get_devices()[0]
program = cl._cl._Program(cl.Context([device]), sys.stdin.read())
try:
    program._build(options=b"", devices=None)
except cl.Error:
    sys.exit(program.get_build_info(device, cl.program_build_info.LOG))
open(sys.argv[1], "wb").write(program.get_info(cl.program_info.BINARIES)[0])
"""


@dataclasses.dataclass(frozen=True)
class Cpu:
    name: str = "modelled CPU"  # devices of one name share their learned costs
    slowdown: float = 1.0  # kernels take this many times as long; at least 1

    def pack(self):
        return _MODEL.pack(0, 0, 0, 0, 0, self.slowdown, self.name.encode())


@dataclasses.dataclass(frozen=True)
class Gpu:
    name: str = "modelled GPU"
    memory_bytes: int = 512 << 20  # a buffer that would pass it is refused
    bytes_per_s: float = 0.0  # of the bus; 0: no delay
    slowdown: float = 1.0

    def pack(self):
        return _MODEL.pack(1, 0, self.memory_bytes, 0, self.bytes_per_s, self.slowdown, self.name.encode())


@dataclasses.dataclass(frozen=True)
class Board:
    board: str = "modelled"  # becomes Device.board
    reprogram_s: float = 0.0
    hangs: bool = False  # a reprogramming that starts now never ends
    memory_bytes: int = 512 << 20
    bytes_per_s: float = 0.0
    slowdown: float = 1.0

    def pack(self):
        name = f"{self.board} : modelled FPGA".encode()  # as Intel's boards name themselves
        times = (self.reprogram_s, self.bytes_per_s, self.slowdown)
        return _MODEL.pack(2, self.hangs, self.memory_bytes, *times, name)


class Event(NamedTuple):
    """`what` is "reprogramming", "hang", "write" (to the device), "read", "run" (a kernel), "refusal" (of
    source, or of a second program) or "full" (a refused buffer). Times are those of time.monotonic(); a copy
    lasts only on a bus that has a speed."""

    device: int
    what: str
    size_bytes: int
    start: float
    end: float
    pid: int


class Accelerators:
    def __init__(self, folder, *models):
        assert 1 <= len(models) <= _MAX_DEVICES
        folder = Path(folder).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        self.models = list(models)
        self._state, self._log = folder / "accelerators.state", folder / "accelerators.log"
        self._state.write_bytes(b"".join(model.pack() for model in models).ljust(_STATE_BYTES, b"\0"))
        self._log.write_bytes(b"")
        self.environment = {
            "OCL_ICD_VENDORS": _POCL,
            "POCL_DEVICES": " ".join(["pthread"] * len(models)),
            "OPENCL_LAYERS": str(_layer()),
            "ACCELERATORS_STATE": str(self._state),
            "ACCELERATORS_LOG": str(self._log),
        }

    def probe(self, node="a"):
        """A LocalDevice for each model, in their order."""
        found = probe_under(self.environment, node)
        assert len(found) == len(self.models), found
        return found

    def change(self, device, **fields):
        self.models[device] = dataclasses.replace(self.models[device], **fields)
        with self._state.open("r+b") as file:
            file.seek(device * _MODEL.size)
            file.write(self.models[device].pack())

    def events(self, device=None, what=None):
        """The driver's own record, in the order in which things ended."""
        kinds = (int, str, int, float, float, int)
        events = [
            Event(*(kind(word) for kind, word in zip(kinds, line.split(), strict=True)))
            for line in self._log.read_text().split("\n")[:-1]
        ]
        return [event for event in events if device in (None, event.device) and what in (None, event.what)]

    def count(self, device, what):
        return len(self.events(device, what))

    def bytes(self, device, what):
        return sum(event.size_bytes for event in self.events(device, what))


def probe_under(environment, node="a"):
    """The OpenCL devices that an agent with these variables finds. Their workers get the variables too."""
    with mock.patch.dict(os.environ, environment):
        devices, warnings = uvloop.run(probe_devices(node, []))
    assert not warnings, warnings
    return [
        structs.replace(
            local, opencl=structs.replace(local.opencl, environment=environment | local.opencl.environment)
        )
        for local in devices
        if local.opencl
    ]


@functools.cache
def pocl_binary(source):
    """PoCL's program binary of the source, for this machine's CPU."""
    return program_binary(source, {"OCL_ICD_VENDORS": _POCL, "POCL_DEVICES": "pthread"})


def program_binary(source, environment):
    """What the first device under these variables compiles the source to, in a process of its own."""
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-c", _BUILD, file.name]
        subprocess.run(
            command, input=source, text=True, env=os.environ | environment, check=True, timeout=100
        )
        return file.read()


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="accelerators-")  # removed when this process ends


@functools.cache
def _layer():
    library = Path(_scratch().name) / "layer.so"
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "-Wall", "-o", library, source], check=True)
    return library
