"""What the pool and a worker say to each other: msgpack, each message behind its length.

The pool sends one Setup, then a Request at a time. A warm worker answers with a Reply and nothing else.
"""

import struct

from msgspec import Struct, msgpack

from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.workers.job import Job, Outcome

LENGTH = struct.Struct("<I")
_encode_into = msgpack.Encoder().encode_into


class Setup(Struct, frozen=True):
    kind: str
    device: LocalDevice
    functions: dict[str, str]
    working_directory: str
    spool_prefix: str  # the start of the path of every file that this worker writes
    max_programs: int


class Request(Struct, array_like=True, gc=False):
    job: Job
    serial: int


class Building(Struct, array_like=True, tag=0):
    """Time from here on is warm-up, and does not count against the task's timeout."""

    launched: bool = False  # the task's code may start before Built is sent, so a crash may be its own


class Built(Struct, array_like=True, tag=1):
    """The task's own time starts now."""


class Reply(Struct, array_like=True, tag=2, gc=False):
    outcome: Outcome
    programs: frozenset[str] | None = None  # all that the worker holds, if that has changed
    spoiled: bool = False  # the worker must run nothing more


def frame(message: Struct) -> bytearray:
    data = bytearray(256)
    _encode_into(message, data, LENGTH.size)
    LENGTH.pack_into(data, 0, len(data) - LENGTH.size)
    return data


def job_prefix(spool_prefix: str, serial: int) -> str:
    """Both sides know a job's file names, so the pool can clean up after a worker that it killed."""
    return f"{spool_prefix}-{serial}-"
