"""What the agent asks of a worker, and what comes back."""

from msgspec import Struct

from edgesched._errors import Failure
from edgesched._protocol.kernels import Choice
from edgesched._spec import limits
from edgesched._spec.task import Task


def can_stay_unsaved(keep: bool, size_bytes: int) -> bool:
    return keep and size_bytes > limits.INLINE_BYTES


class Residence(Struct, frozen=True, array_like=True):
    """If the job succeeds, these inputs stay on the device, and so does every output that has a digest."""

    digests: dict[str, str]  # by ref. One that the worker holds may have no path
    names: tuple[str, ...] = ()  # for the outputs that can stay unsaved, in their order; none: read back all


class Job(Struct, frozen=True, array_like=True):
    """Every argument has its dtype and shape, and any content is `data` or a file of exactly that size.

    Only a function's `out` arguments may lack a dtype and shape: they say which outputs to keep.
    """

    task: Task
    program: str  # task.program_key, or Variant.program
    paths: dict[str, str] = {}  # an argument's ref to the file that holds it; never written to
    kernel: Choice | None = None  # its file is paths[kernel.digest]
    residence: Residence | None = None


class Produced(Struct, frozen=True, array_like=True):
    """One output: `data`, or for a kept or large one a new file in the spool folder, with its SHA-256.

    One that stayed unsaved on the device has only its name, as `digest`.
    """

    dtype: str
    shape: tuple[int, ...]
    data: bytes | None = None
    path: str | None = None
    digest: str | None = None
    keep: bool = False


class Outcome(Struct, frozen=True, array_like=True):
    outputs: tuple[Produced, ...] = ()
    failure: Failure | None = None
    warmup_ms: float = 0.0  # starting the worker and building or importing; exactly 0 when warm
    transfer_ms: float = 0.0  # between host and device
    run_ms: float = 0.0
    to_device_bytes: int = 0
    from_device_bytes: int = 0
    no_room: bool = False  # it failed for want of free device memory
