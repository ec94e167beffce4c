"""A caller and the agent of a replica. Requests are not recorded anywhere."""

from typing import Annotated

from msgspec import Meta

from edgesched._errors import Failure
from edgesched._protocol.wire.base import Message, Opening
from edgesched._spec.models import Routing, Tensor

_Addend = Annotated[int, Meta(ge=0, le=2**31)]  # so that a sum of them still fits in a message


class Inference(Opening, frozen=True):
    """Opens a connection for `Infer`s. Answered by `Ready`."""

    node: str | None  # that the caller runs on, if it knows


class Infer(Message, frozen=True, gc=False):
    number: int
    replica: str
    budget_ms: float | None  # from its arrival until the answer must leave
    inputs: tuple[Tensor, ...] = ()
    raw: bytes | None = None  # in place of inputs: for the model's `pre`, and answered by its `post`
    outputs: tuple[str, ...] = ()  # none: all
    service: str = ""  # for whom a node asks; a service is known by its certificate
    account: str = ""  # who pays, if not that service's account; only a node may say
    alone: bool = False  # it was running when a worker crashed, so it must share its run with no other


class Inferred(Message, frozen=True, gc=False):
    number: int
    version: int
    outputs: tuple[Tensor, ...] = ()
    raw: bytes | None = None
    failure: Failure | None = None  # `lost`: this agent has no such replica ready, and nothing ran
    queue_ms: float = 0.0
    run_ms: float = 0.0
    backlog_ms: float = 0.0  # the work that the replica had left as this was sent
    short_ms: float = 0.0  # if refused for a full queue: a like request needs a deadline this much later


class Withdraw(Message, frozen=True):
    """The caller no longer wants that answer. If its request has not started, none is sent."""

    number: int


class Outcomes(Message, frozen=True):
    """From a caller to the coordinator: how its requests have ended since it last said."""

    model: str
    missed: _Addend
    answered: _Addend = 0
    failed: _Addend = 0


class Routes(Message, frozen=True):
    """Every deployed model. Sent to members and clients as they connect, and on each change."""

    models: tuple[Routing, ...]
