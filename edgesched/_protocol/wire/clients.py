"""A client and the coordinator. Each request has a number, which its answer repeats."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from edgesched._errors import Failure
from edgesched._protocol.data import Holding
from edgesched._protocol.kernels import Kernel
from edgesched._protocol.records import Right, Service
from edgesched._protocol.wire.base import Addresses, Count, Message, Opening, Tagged
from edgesched._protocol.wire.blobs import Holder, Source
from edgesched._spec.models import Version
from edgesched._spec.policy import Policy
from edgesched._spec.task import Report


class Attach(Opening, frozen=True):
    node: str | None  # the node that the client runs on, if it knows


class Attached(Message, frozen=True):
    peers: tuple[Addresses, ...]  # where to look after a failover


class Submit(Message, frozen=True):
    number: int
    id: str  # used if the body has none
    body: bytes
    is_first: bool = False  # the client has not sent this request before, so a known id is an earlier task's
    is_fresh: bool = False  # nor any other with this id, which it has just drawn
    prerequisites: dict[str, bytes] | None = None  # from `Resolved`


class Repeated(Message, frozen=True):
    """Follows a first `Submit` at once if its id was known. `Ended` will be that of the earlier task."""

    number: int


class Resolved(Message, frozen=True):
    """Follows a `Submit` that names tasks whose ids others may be given across a split."""

    number: int
    prerequisites: dict[str, bytes]  # by id: how their fingerprints begin


class Accepted(Message, frozen=True):
    """Says so of a durable task with no retries. It must not be sent again, since it could start twice."""

    number: int
    fingerprint: bytes  # of its body, which tells it from another task that is given its id across a split


class Watch(Message, frozen=True):
    number: int
    id: str
    accepted_as: bytes = b""  # from `Accepted`. A coordinator that lacks it waits for the nodes that are away


class Ended(Message, frozen=True):
    number: int
    report: Report


class HaveRead(Message, frozen=True):
    """The program has taken these tasks' results, so their large outputs may make room for others."""

    ids: tuple[str, ...]


class GetStatus(Tagged, frozen=True):
    """Answered with a `StatusView`."""


class GetOverview(Tagged, frozen=True):
    """From an agent, for its status page or its metrics."""

    viewer: str  # the service that it will be shown to
    reporter: str | None = None  # answer None, unless this node is the one to give the mesh's metrics
    filter: str = ""  # also give the tasks that have this text


class ListTasks(Tagged, frozen=True):
    limit: Count
    live_only: bool = False


class Describe(Tagged, frozen=True):
    id: str


class Explain(Tagged, frozen=True):
    id: str


class Cancel(Tagged, frozen=True):
    id: str


class ChooseHolders(Tagged, frozen=True):
    node: str | None
    copies: int
    size_bytes: Count
    or_fewer: bool = False
    ref: str | None = None  # on a second try, what the data turned out to be


class UploadTo(Struct, frozen=True):
    """The answer to `ChooseHolders`. The mesh makes the other copies."""

    holder: Holder
    version: int


class AwaitCopies(Tagged, frozen=True):
    """Answered with the names of the holders, once what was uploaded has its copies."""

    ref: str
    version: int


class ListLosses(Tagged, frozen=True):
    """Answered with a `LossView`: the data that the mesh has only on this node."""

    node: str


class Locate(Tagged, frozen=True):
    ref: str


class Located(Struct, frozen=True):
    holding: Holding
    holders: tuple[Holder, ...]

    @property
    def source(self) -> Source:
        return Source(self.holding.digest, self.holding.size_bytes, self.holders)


class ListData(Tagged, frozen=True):
    """Answered with `DataView`s."""


class DeleteData(Tagged, frozen=True):
    ref: str


class AddService(Tagged, frozen=True):
    service: Service


class RevokeService(Tagged, frozen=True):
    name: str


class ChangeRights(Tagged, frozen=True):
    name: str
    allow: tuple[Right, ...] = ()
    deny: tuple[Right, ...] = ()


class GetAuthority(Tagged, frozen=True):
    """Answered with the PEM certificate that MQTT and HTTPS clients trust."""


class ListServices(Tagged, frozen=True):
    """Answered with `ServiceView`s."""


class ForgetNode(Tagged, frozen=True):
    name: str


class AddKernel(Tagged, frozen=True):
    """Its files must be in the mesh already, under any ref."""

    kernel: Kernel


class RemoveKernel(Tagged, frozen=True):
    name: str


class ListKernels(Tagged, frozen=True):
    """Answered with `KernelView`s."""


class Forecast(Tagged, frozen=True):
    """How long would each device take? The task's arrays have shapes and no content."""

    body: bytes


class DeployModel(Tagged, frozen=True):
    """Its files must be in the mesh already, under any ref."""

    name: str
    version: Version


class RollBackModel(Tagged, frozen=True):
    name: str
    token: str


class RemoveModel(Tagged, frozen=True):
    name: str
    token: str


class ListModels(Tagged, frozen=True):
    """Answered with `ModelView`s."""


class Retry(Tagged, frozen=True):
    """Answered with the `Report` of the new task."""

    id: str
    new_id: str | None = None
    node: str | None = None  # in place of its `needs.node`


class LocateLogs(Tagged, frozen=True):
    id: str


class LogPlace(Struct, frozen=True):
    attempt: int
    members: tuple[Holder, ...]  # by rank; one that is down has no addresses


class LogPlaces(Struct, frozen=True):
    service: str
    report: Report  # the task's state, which is final only once its service may be told so
    gang_size: int
    attempts: tuple[LogPlace, ...]  # the latest last
    preemptions: int = 0
    copies: dict[str, tuple[Holder, ...]] = {}  # by node: where else to look for its logs


class ResolveConflict(Tagged, frozen=True):
    """Answered with the `ConflictView` of what is then in force."""

    change: str


class ApplyPolicy(Tagged, frozen=True):
    policy: Policy


class GetPolicy(Tagged, frozen=True):
    """Answered with a `PolicyView`."""


class GetUsage(Tagged, frozen=True):
    """Periods lie between these times of the wall clock. With none, there is one: the policy's window."""

    edges_s: Annotated[tuple[float, ...], Meta(max_length=1024)] = ()
    account: str | None = None  # only this one, and those within it


class SetDrain(Tagged, frozen=True):
    node: str
    draining: bool


class AwaitHandover(Tagged, frozen=True):
    """Answered with a `StatusView`, once nothing more can move off this draining node."""

    node: str


# Sent inside a `Call`. A union, so that mypy checks that the coordinator answers each.
Request = (
    GetStatus
    | ListTasks
    | Describe
    | Explain
    | Cancel
    | ChooseHolders
    | AwaitCopies
    | ListLosses
    | Locate
    | ListData
    | DeleteData
    | AddService
    | RevokeService
    | ChangeRights
    | GetAuthority
    | ListServices
    | ForgetNode
    | AddKernel
    | RemoveKernel
    | ListKernels
    | Forecast
    | DeployModel
    | RollBackModel
    | RemoveModel
    | ListModels
    | LocateLogs
    | Retry
    | ResolveConflict
    | ApplyPolicy
    | GetPolicy
    | GetUsage
    | SetDrain
    | AwaitHandover
    | GetOverview
)


class Call(Message, frozen=True):
    number: int
    request: Request


class Reply(Message, frozen=True):
    number: int
    value: Any = None
    failure: Failure | None = None
