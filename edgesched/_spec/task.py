"""A task and its outcome, as they travel inside the mesh. schema.py makes these from what users write."""

import hashlib
from typing import Annotated, Literal

from msgspec import Meta, Struct

from edgesched._errors import Failure
from edgesched._spec import limits
from edgesched._spec.kinds import KINDS, Kind, Traits

Mode = Literal["in", "out", "inout", "value", "local"]
State = Literal["accepted", "running", "succeeded", "failed", "cancelled", "rejected"]
_Short = Annotated[str, Meta(max_length=255)]
Labels = Annotated[dict[_Short, _Short], Meta(max_length=limits.LABELS)]
_Bytes = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Arg(Struct, frozen=True, array_like=True, gc=False):
    """One argument. With a `ref`, dtype and shape may be None until the coordinator binds it."""

    mode: Mode
    dtype: str | None  # a key of dtypes.ITEM_BYTES
    shape: tuple[int, ...] | None  # () for a scalar; (length,) for `bytes` and for `json` text
    data: bytes | None = None  # little endian, C order
    ref: str | None = None
    keep: bool = False


class Input(Struct, frozen=True, array_like=True, gc=False):
    """Names one of a model task's arguments. A dtype or shape here is the tensor's, where that is raw."""

    name: str
    dtype: str | None = None  # of dtypes.DTYPES
    shape: tuple[int, ...] | None = None


class Needs(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    device_type: _Short | None = None
    device_id: _Short | None = None
    count: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    device_memory_bytes: _Bytes = 0
    memory_bytes: _Bytes = 0
    cpus: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    node: _Short | None = None
    labels: Labels = {}
    device_model: Annotated[str, Meta(min_length=1, max_length=255)] | None = None


NO_NEEDS = Needs()


class Task(Struct, frozen=True, omit_defaults=True):
    id: str
    kind: Kind
    entry: str  # the name of the kernel, function or model; or the program
    source: str | None = None  # None: the library's kernel
    options: tuple[str, ...] = ()
    global_size: tuple[int, ...] | None = None  # None: a library kernel works it out
    local_size: tuple[int, ...] | None = None
    args: tuple[Arg, ...] = ()
    needs: Needs = NO_NEEDS
    prefer: dict[str, str] = {}
    avoid: dict[str, str] = {}
    near: str | None = None
    after: tuple[str, ...] = ()
    timeout_s: float = limits.DEFAULT_TIMEOUT_S
    deadline_ms: float | None = None
    retries: int = limits.DEFAULT_RETRIES
    durable: bool = True
    account: str | None = None
    priority: int = 0
    inputs: tuple[Input, ...] = ()  # of a model task: one for each argument
    min_runtime_s: float = limits.DEFAULT_MIN_RUNTIME_S  # 0 asks for unallocated time
    defer_s: float = 0.0
    debug: bool = False
    argv: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str | None = None
    gang_size: int = 1
    requeue: bool = True  # after a preemption

    @property
    def traits(self) -> Traits:
        return KINDS[self.kind]

    @property
    def starts_once(self) -> bool:
        """Whether it is promised to, once accepted, unless it is preempted."""
        return self.retries == 0 and self.durable


def program_key(task: Task) -> str:
    """Names what a worker must build or import before it can run the task."""
    if task.source is None and not task.options:
        return f"{task.kind}:{task.entry}"
    text = "\0".join((task.source or task.entry, *task.options))
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


class Output(Struct, frozen=True, array_like=True, gc=False):
    """Inline `data`, or the `ref` of a blob: one that the task kept, or one too large to inline."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes | None = None
    ref: str | None = None
    kept: bool = False
    name: str | None = None  # a model's
    tensor: tuple[str, tuple[int, ...]] | None = None  # dtype and shape, of one held as `json` or `bytes`


class Timings(Struct, frozen=True, gc=False):
    """Milliseconds."""

    queue: float = 0.0
    transfer: float = 0.0
    warmup: float = 0.0
    run: float = 0.0


REPEATED = "this id was sent before, so nothing was run for it now; to run it again, give it a new id"


class Report(Struct, frozen=True, array_like=True):
    """A task's state, as its service is told."""

    id: str | None
    state: State
    node: str | None = None
    device: str | None = None
    attempts: int = 0
    outputs: tuple[Output, ...] = ()
    timings_ms: Timings | None = None
    error: Failure | None = None
    reason: str | None = None
    copies: int = 0
    version: int | None = None  # of the model that answered
    exit_code: int | None = None
    repeated: bool = False  # it answers a submission of an id that was known, which started nothing

    @property
    def final(self) -> bool:
        return self.state not in ("accepted", "running")
