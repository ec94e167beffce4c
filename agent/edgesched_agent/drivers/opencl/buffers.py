"""Makes buffers in a device's own memory, which on a board takes more than asking for one."""

from typing import NamedTuple

import pyopencl as cl


class Port(NamedTuple):
    """A pointer parameter of a kernel on a board. The design wires each to a memory bank."""

    kernel: cl.Kernel
    position: int


def new_buffer(queue: cl.CommandQueue, capacity: int, port: Port | None) -> cl.Buffer:
    """On a board, it may be passed to that port only. It can still be copied to any other buffer."""
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, capacity)
    if port is not None:
        # XRT learns a buffer's bank from its first parameter, and cannot write to it before then.
        port.kernel.set_arg(port.position, buffer)
        # Until a buffer has migrated, XRT writes to the host's side of it, yet copies from the card's.
        cl.enqueue_migrate_mem_objects(queue, [buffer], cl.mem_migration_flags.CONTENT_UNDEFINED)
    return buffer
