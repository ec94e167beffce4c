"""What the pool and a worker say to each other: msgpack, each message behind its length.

The pool sends one Setup, then a Request at a time. A warm worker answers with a Reply and nothing else.
On a second socket, a worker that keeps data on its device answers each DataRequest with a DataReply.
"""

from typing import Annotated

from msgspec import Meta, Struct, msgpack

from edgesched._errors import Failure
from edgesched._protocol.advert import Device
from edgesched._transport.framing import LENGTH
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.child.job import Job, Outcome
from edgesched_agent.process.confinement import Confinement

_encode_into = msgpack.Encoder().encode_into


def keeps_data(device: Device) -> bool:
    """Whether blobs stay in its memory between jobs. A CPU's are mapped from their files."""
    return device.opencl and device.type != "cpu"


class Setup(Struct, frozen=True):
    executor: str  # "module:class"
    on_device: bool  # the kind's trait
    device: LocalDevice
    functions: dict[str, str]
    max_programs: int
    user: str | None = None  # the policy's run_as
    confinement: Confinement | None = None

    @property
    def has_fd_broker(self) -> bool:
        """Then its last socket leads to that."""
        return bool(self.user or self.confinement)

    @property
    def drives_board(self) -> bool:
        return self.on_device and self.device.device.is_board

    @property
    def keeps_data(self) -> bool:
        return self.on_device and keeps_data(self.device.device)


class Request(Struct, array_like=True, gc=False):
    job: Job
    spool_prefix: str  # starts the path of each file that it writes, so the pool can clean up after a kill


class Building(Struct, array_like=True, tag=0):
    """Time from here on is warm-up, and does not count against the task's timeout."""

    launched: bool = False  # the task's code may start before Built is sent, so a crash may be its own


class Built(Struct, array_like=True, tag=1):
    """The task's own time starts now."""

    programs: frozenset[str]  # all that the worker holds


class Reply(Struct, array_like=True, tag=2, gc=False):
    outcome: Outcome
    is_broken: bool = False  # the worker must run nothing more
    is_stale: bool = False  # and it has not run this job, which needs a new worker


class Load(Struct, array_like=True, tag=0):
    """Copy this file to the device."""

    digest: str
    path: str


class Save(Struct, array_like=True, tag=1):
    """Copy this blob from the device to a new file."""

    digest: str
    path: str


class Drop(Struct, array_like=True, tag=2):
    digests: tuple[str, ...]


DataRequest = Load | Save | Drop


class DataReply(Struct, array_like=True):
    failure: Failure | None = None
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{0,64}\Z")] = ""  # of what was saved


def frame(message: Struct) -> bytearray:
    data = bytearray(256)
    _encode_into(message, data, LENGTH.size)
    LENGTH.pack_into(data, 0, len(data) - LENGTH.size)
    return data
