"""Deployed models, their replicas, and the tensors that go in and out."""

import math
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from edgesched._errors import Failure
from edgesched._spec.task import NO_NEEDS, Needs

Outcome = Literal["answered", "missed", "failed"]


class Tensor(Struct, frozen=True, array_like=True, gc=False):
    """`data` is little endian, in C order. dtypes.py has the dtypes, and how each lies."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: bytes


class Port(Struct, frozen=True):
    """An input or output of a model."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None  # a name or None where it varies; None if the rank does too
    optional: bool = False


class Signature(Struct, frozen=True):
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()


class ModelFile(Struct, frozen=True):
    path: str  # relative to the graph's folder, as the graph names it
    digest: str
    size_bytes: int


class Version(Struct, frozen=True, kw_only=True):
    token: str  # drawn by whoever deploys it, so that a request that is sent again deploys once
    number: int = 0  # given by the coordinator
    files: tuple[ModelFile, ...]  # the graph, then its external weights
    replicas: int | None = None  # None: two, or one where only one node can run it
    pre: str | None = None  # names of registered functions
    post: str | None = None
    needs: Needs = NO_NEEDS
    batch: bool = False  # whoever deployed it says that its rows are independent
    near: str | None = None  # the node that it was deployed from
    signature: Signature = Signature()  # as the first replica found it


class Model(Struct, frozen=True, tag="model"):
    """A record."""

    name: str
    versions: tuple[Version, ...]  # the one that serves, then those to roll back to; none once removed
    last_number: int
    last_change: str  # the token of the request that made this record


class Replica(Struct, frozen=True, kw_only=True):
    """One worker with one version loaded, as its agent reports it."""

    id: str
    model: str
    token: str  # of its version
    device: str
    state: Literal["loading", "ready", "failed"]
    failure: Failure | None = None
    signature: Signature | None = None  # until it has been ready, None
    provider: str = ""
    threads: int = 0
    run_ms: float | None = None  # typical, of one request
    largest_batch: int = 1  # that it has run
    unbatchable: str | None = None  # why it stopped joining requests
    refused: bool = False  # it failed only because its agent had no room for it at that moment


class Traffic(Struct, frozen=True, kw_only=True):
    """What a replica has done since its last report. A request may be tried at several, or at none."""

    replica: str
    answered: int = 0
    missed: int = 0  # refused as `deadline_missed`, or answered late
    failed: int = 0
    latencies: dict[int, int] = {}  # of the answers, from arrival at the agent: counts by `latency_bucket`
    callers: dict[str, int] = {}  # requests by the caller's node, where it has one


class Route(Struct, frozen=True):
    replica: str
    node: str
    device: str
    addresses: tuple[str, ...]
    run_ms: float | None


class Routing(Struct, frozen=True):
    """Where a model is served. With no routes, as just after a failover, the last ones are worth trying."""

    model: str
    version: int
    routes: tuple[Route, ...]


def usable_routings(told: Iterable[Routing], before: Iterable[Routing]) -> dict[str, Routing]:
    """By model. The last routes of another version lead to answers that callers must no longer get."""
    last = {(one.model, one.version): one for one in before}
    return {one.model: one if one.routes else last.get((one.model, one.version), one) for one in told}


def outcome_of(code: str | None) -> Outcome:
    """Of a request that ended with this error, or with none. `lost`: it found no replica that answered."""
    return "answered" if code is None else "missed" if code in ("deadline_missed", "lost") else "failed"


def latency_bucket(ms: float) -> int:
    """Sixteen to a doubling, from 0.01 ms."""
    return round(16 * math.log2(max(ms, 0.01) / 0.01))


def bucket_ms(bucket: int) -> float:
    return 0.01 * math.pow(2, bucket / 16)


def is_inside(path: str) -> bool:
    """Whether a model's file stays within its folder."""
    return "\0" not in path and len(path) <= 1024 and {"", ".", ".."}.isdisjoint(path.split("/"))
