"""All that can happen to the scheduler. Each event goes to `Scheduler.handle`, with the time."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct

from edgesched._protocol.advert import Advert
from edgesched._protocol.kernels import Kernel
from edgesched._protocol.records import Drain, Holders, Learned, Member, OnlyCopies, Rules, Service
from edgesched._protocol.wire import Join, Message, Outcomes, Running
from edgesched._spec.models import Model
from edgesched._spec.task import Report, Task

T = TypeVar("T")
Deployable = TypeVar("Deployable", Kernel, Model)
Key = tuple[str, str]  # of a task: its service's name, and its id


# From the mesh


class NodeJoined(Struct, frozen=True):
    join: Join
    running: Sequence[Running] = ()


class NodeLeft(Struct, frozen=True):
    node: str


class Received(Struct, frozen=True):
    """A member has sent a message; or etcd has, where it holds the ledger."""

    node: str
    message: Message


class Advertised(Struct, frozen=True):
    """A node has published its load on MQTT."""

    advert: Advert


class Pinged(Struct, frozen=True):
    node: str
    rtt_ms: float


class CallsEnded(Struct, frozen=True):
    """A caller says how its requests to a model went. They did not pass through the coordinator."""

    outcomes: Outcomes


class ResultsRead(Struct, frozen=True):
    """A service says that it has these tasks' results."""

    service: str
    ids: Sequence[str]


class Recorded(Struct, frozen=True):
    """The records that every node holds now say this."""

    value: Member | Holders | Kernel | Model | Learned | Rules | Drain | OnlyCopies


# From the clock


class Tick(Struct, frozen=True):
    """The heartbeat, a few times a second."""

    wall_s: float  # the date, for records of usage


class Wake(Struct, frozen=True):
    """The time `Scheduler.wake_at` has come."""


# From clients, once the scheduler is open


class Request(Struct, Generic[T], frozen=True, eq=False):
    """An event that gets one `Answer`, now or later: a T, or the reason why it is refused."""


class Release(Struct, frozen=True):
    """Whoever made the request no longer waits for its answer, or needs what it staged."""

    request: Request[Any]


class Submitted(Struct, frozen=True):
    key: Key  # to watch. It is not the one that was sent if the task has been renamed
    fingerprint: bytes
    repeated: bool = False  # the id was known
    known: Report | None = None  # as `Watch` answers
    prerequisites: dict[str, bytes] = {}  # for the client to give if it sends the task again


class Submit(Request[Submitted], frozen=True):
    """A service's are answered in order, each ahead of all that is `Announce`d of its task."""

    service: Service
    spec: Task
    client_node: str | None = None
    is_fresh: bool = False  # its id is random and was never sent before, so no disk need be asked
    resumes: Key | None = None  # the failed command whose checkpoints it begins with
    prerequisites: dict[str, bytes] = {}  # from `Submitted`, if it is sent again

    @property
    def key(self) -> Key:
        return self.service.name, self.spec.id


class Watch(Request[Report | None], frozen=True):
    """Answered by its first effect, with the task's state if the ledger has it. The rest is `Announce`d."""

    key: Key


class Cancel(Request[Report | None], frozen=True):
    """Answered as `Watch` is."""

    key: Key


class DeleteData(Request[None], frozen=True):
    """Answered once the deletion would outlast a failover, and the return of a holder."""

    service: Service
    ref: str


class AwaitCopies(Request[list[str]], frozen=True):
    """Answered with its holders, once this version of the data may be acknowledged."""

    service: Service
    ref: str
    version: int


class FindTask(Request[Key], frozen=True):
    """Brings the task into memory, where it stays for a moment, for `Watch`, `Cancel` and the queries.

    Refused as `not_found` only once no holder of the ledger may still bring it.
    """

    service: Service
    task_id: str
    accepted_as: bytes = b""  # its fingerprint. Then it is not refused while any node is away


class FindLatest(Request[None], frozen=True):
    """Brings into memory the newest results that the service may see, as `FindTask` does."""

    service: Service
    limit: int


class AwaitNodes(Request[object], frozen=True):
    """Waits for the nodes that were up a moment ago, for as long as they may take to return."""


class AwaitMembers(Request[object], frozen=True):
    """Waits as `AwaitNodes` does, but only just after an election, when a listing would miss them."""


class AwaitData(Request[object], frozen=True):
    """Waits until some node holds each ref, for as long as one that may hold it is given to return."""

    refs: Sequence[str]


class AwaitHandover(Request[None], frozen=True):
    """Waits until the node is drained, or drains with no other node ready to take anything."""

    node: str


class AwaitUsage(Request[None], frozen=True):
    """Waits until the nodes have had time to report all that was used so far."""


class SaveUsage(Request[None], frozen=True):
    """Writes usage to the ledger now, and waits briefly for that to be safe."""


class Stage(Request[Deployable], frozen=True):
    """Readies a kernel or model: stores its files on two nodes, and starts a model's replicas.

    Answered with the record to publish. Publish it, and then `Release` this request.
    """

    value: Deployable


Event = (
    NodeJoined
    | NodeLeft
    | Received
    | Advertised
    | Pinged
    | CallsEnded
    | ResultsRead
    | Recorded
    | Tick
    | Wake
    | Request[Any]
    | Release
)
