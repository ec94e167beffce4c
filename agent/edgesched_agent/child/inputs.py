"""The content of arguments, whether it came inline or lies in a file."""

import mmap
import os
from io import FileIO

from edgesched._errors import TaskError
from edgesched._spec import dtypes, limits
from edgesched._spec.task import Arg
from edgesched_agent.child.files import FILES
from edgesched_agent.child.job import Job

MAP_FROM_BYTES = 256 * limits.KIB  # a smaller file is quicker to copy than to map


def size_bytes(arg: Arg) -> int:
    assert arg.dtype is not None and arg.shape is not None
    return dtypes.size_bytes(arg.dtype, arg.shape)


def open_ref(job: Job, arg: Arg) -> FileIO:
    assert arg.ref is not None
    try:
        file = FileIO(job.paths[arg.ref], opener=FILES.opener)
    except OSError as error:
        raise TaskError("data_lost", f"cannot read {arg.ref} on this node: {error.strerror}") from error
    # Touching a mapping beyond its file's end would kill the worker.
    if (found := os.fstat(file.fileno()).st_size) != size_bytes(arg):
        file.close()
        raise TaskError(
            "data_lost", f"this node's copy of {arg.ref} has {found} bytes, not {size_bytes(arg)}"
        )
    return file


def read(job: Job, arg: Arg) -> bytes:
    if arg.data is not None:
        return arg.data
    with open_ref(job, arg) as file:
        return file.readall()


def view(job: Job, arg: Arg) -> bytes | mmap.mmap:
    """The content without a copy, where that is quicker. Writes to a mapping never reach its file."""
    if arg.data is not None or size_bytes(arg) < MAP_FROM_BYTES:
        return read(job, arg)
    with open_ref(job, arg) as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
