"""What an agent and a replica's worker say to each other, framed as in `child.messages`.

The agent sends a `Load`, and then one request at a time. Each has one answer.
"""

from msgspec import Struct

from edgesched._errors import Failure
from edgesched._protocol.advert import Device
from edgesched._spec.models import Signature, Tensor


class Load(Struct, frozen=True, tag=True, kw_only=True):
    """Answered by `Loaded`, or by `NotLoaded`. First comes a `Warming` for each provider that warms up."""

    model: str
    path: str  # of the graph; its external weights lie beside it as it names them
    device: Device  # if it is a GPU, the only one that the worker is shown
    providers: tuple[str, ...]  # to try, in this order
    cache: str  # a folder for what providers compile, which only this replica's workers use
    threads: int
    pre: str | None  # "module:callable"
    post: str | None
    batch: bool = False
    warm_up: bool = True


class Warming(Struct, frozen=True, tag=True):
    """The model has loaded. Made-up inputs, or the provider, may now crash or hang the worker."""

    provider: str


class Loaded(Struct, frozen=True, tag=True):
    signature: Signature
    provider: str
    run_ms: float | None  # on made-up inputs; None if the model refused those
    memory_bytes: int | None = None  # that it now takes of its node, and of its GPU if that is known
    device_memory_bytes: int | None = None


class NotLoaded(Struct, frozen=True, tag=True):
    failure: Failure


class Work(Struct, frozen=True, array_like=True, gc=False):
    """One request: tensors, or `raw` bytes for `pre` and `post`."""

    inputs: tuple[Tensor, ...]
    raw: bytes | None = None
    outputs: tuple[str, ...] = ()  # none: all


class Run(Struct, frozen=True, array_like=True, tag=True, gc=False):
    """A batch is joined along the first axis. If that fails, its works run singly, as any others do."""

    works: tuple[Work, ...]
    is_batch: bool = False


class Done(Struct, frozen=True, array_like=True, gc=False):
    outputs: tuple[Tensor, ...] = ()
    raw: bytes | None = None
    failure: Failure | None = None


class Ran(Struct, frozen=True, array_like=True, tag=True, gc=False):
    results: tuple[Done, ...]
    run_ms: float  # for them all
    was_joined: bool = False
    unbatchable: str | None = None  # why the worker will join no more
