"""What a router is asked, and what it answers."""

import time
from collections.abc import Iterable

from msgspec import Struct

from edgesched._errors import TaskError
from edgesched._spec.models import Tensor


class Request(Struct, frozen=True, gc=False):
    model: str
    inputs: tuple[Tensor, ...] = ()
    raw: bytes | None = None  # in place of inputs: for the model's `pre`
    outputs: tuple[str, ...] = ()  # none: all
    deadline_ms: float | None = None
    service: str = ""  # for whom a node asks
    version: int | None = None  # only this version
    node: str | None = None  # only this node's replicas
    account: str = ""  # who pays, if not the service's account
    devices: frozenset[str] | None = None  # only the replicas on these


class Answer(Struct, frozen=True, gc=False):
    outputs: tuple[Tensor, ...]
    raw: bytes | None
    version: int
    node: str
    device: str
    queue_ms: float
    run_ms: float


def payload_bytes(tensors: Iterable[Tensor], raw: bytes | None) -> int:
    size_bytes = len(raw) if raw else 0
    for tensor in tensors:
        size_bytes += len(tensor.data)
    return size_bytes


def now_ms() -> float:
    return time.monotonic() * 1000


def missed(request: Request, why: str = "") -> TaskError:
    message = f"model {request.model!r} gave no answer within {request.deadline_ms:g} ms"
    return TaskError("deadline_missed", f"{message}: {why}" if why else message)
