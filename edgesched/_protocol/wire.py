"""Every message on the link, in sections by conversation.

Messages are arrays tagged with their class's name, so names and field order are the protocol: add fields
at the end, with defaults, or raise PROTOCOL.
"""

from collections.abc import Callable
from typing import Annotated, Any, Union

from msgspec import Meta, Raw, Struct, field, msgpack

from edgesched._errors import Failure
from edgesched._protocol.advert import Advert, Warm
from edgesched._protocol.commands import Exit
from edgesched._protocol.data import Holding, Purpose
from edgesched._protocol.kernels import Choice, Kernel
from edgesched._protocol.records import Record, Service
from edgesched._spec.models import Replica, Routing, Tensor, Traffic, Version
from edgesched._spec.policy import Policy
from edgesched._spec.task import Output, Report, Task, Timings

PROTOCOL = 2
Addresses = tuple[str, ...]
_Count = Annotated[int, Meta(ge=0, le=2**62)]
_Addend = Annotated[int, Meta(ge=0, le=2**31)]  # so that a sum of them still fits in a message


class _Tagged(Struct, frozen=True, array_like=True, tag=True):
    pass


class Message(_Tagged, frozen=True):
    """A frame of its own."""


class Opening(_Tagged, frozen=True):
    """Sent inside the `Hello` that opens a connection, to say what that is for."""


def _any_of(base: type) -> Any:
    """msgspec decodes by tag only into a union."""
    return Union[*base.__subclasses__()]


# Any connection


class Hello(Message, frozen=True):
    """This and `Refused` never change, so that any two releases can tell that they differ."""

    protocol: int
    version: str
    opening: Raw


class Refused(Message, frozen=True):
    failure: Failure


class Ping(Message, frozen=True):
    number: int


class Pong(Message, frozen=True):
    number: int


class Moved(Message, frozen=True):
    """This agent is not the coordinator. It is at these addresses, if any is known."""

    addresses: Addresses


# Election


class Leadership(Struct, frozen=True):
    since_epoch: int  # the epoch it was claimed in
    nodes: int


class PeerStatus(Opening, Message, frozen=True, tag="Standing"):
    """Opens a connection to ask for the peer's own, which is the answer."""

    boot: str
    started_at: float
    coordinates: bool
    addresses: Addresses
    epoch: int
    term: Leadership | None = None  # set on a coordinator
    leader: Addresses = ()  # set on a follower
    etcd: bool = False


# A member and its coordinator


class Seen(Struct, frozen=True):
    """The attempts that an agent has been sent since it started."""

    recent: frozenset[int]
    # For each coordinator, the highest that has dropped out of `recent`.
    forgotten_up_to: tuple[int, ...] = field(name="floors")


class Resident(Message, frozen=True):
    """Changes to the blobs in a device's own memory. Sent before the `Finished` that caused them."""

    device: str
    saved: tuple[str, ...] = ()  # digests; the node's disk has these too
    unsaved: tuple[str, ...] = ()  # to use these elsewhere, they must first be read back
    gone: tuple[str, ...] = ()


class Hold(Struct, frozen=True, array_like=True):
    """What a long-lived process, such as a replica, reserves on its node."""

    owner: str  # as messages name it: "the model detector"
    device: str
    device_memory_bytes: int
    memory_bytes: int
    stopping: bool = False  # it is about to be released


class Join(Opening, frozen=True):
    advert: Advert
    epoch: int
    records: tuple[Record, ...]
    holdings: tuple[Holding, ...]
    blobs: tuple[str, ...]
    warm: tuple[Warm, ...]
    running: int = 0  # this many `Running` follow at once
    seen: Seen | None = None
    resident: tuple[Resident, ...] = ()
    replicas: tuple[Replica, ...] = ()
    members_digest: bytes | None = None  # in a large mesh, in place of the records of nodes
    holds: dict[str, Hold] = {}  # as in `Hosting`


class Welcome(Message, frozen=True):
    """Also sent again when the epoch rises."""

    coordinator: str
    epoch: int


class Records(Message, frozen=True):
    """If a Join's digest differs, the first has every record, and the member sends any that it lacks."""

    records: tuple[Record, ...]


class Demand(Struct, frozen=True, array_like=True, gc=False):
    """What one attempt takes from its node."""

    count: float  # of one device; 0 for a function that asks for none
    device_memory_bytes: int
    cpus: float
    memory_bytes: int
    places: int = 0  # of those for model tasks, which take nothing else
    others: tuple[str, ...] = ()  # further devices that a command holds, each of them whole
    exclusive: bool = False  # nothing bounds its use of its devices' memory, so it shares none with a `Hold`


class Holder(Struct, frozen=True, array_like=True):
    node: str
    addresses: Addresses


class Source(Struct, frozen=True, array_like=True):
    digest: str
    size_bytes: int
    holders: tuple[Holder, ...]  # the nearest first


class Terms(Struct, frozen=True, array_like=True, gc=False):
    """Whether an attempt has its devices within its account's budget, and how safe it is from preemption."""

    allocated: bool = True
    jumped: bool = False  # the queue, as debug work
    protected_s: float = 0.0


class Launch(Struct, frozen=True):
    """One member's part in a command. All members have one attempt number, and only rank 0 reports."""

    rank: int
    members: tuple[Holder, ...]  # by rank
    ordinal: int  # of the attempt, from 1
    checkpoint: Source | None = None


class Assign(Message, frozen=True):
    attempt: int
    service: str
    account: str
    device: str
    demand: Demand
    program: str
    task: Task  # with its arguments bound: each has data, or a ref that is a key of sources
    sources: dict[str, Source]
    # What a coordinator that never heard of the task needs, to adopt it.
    service_account: str
    fingerprint: bytes
    dispatches: int
    attempts: int
    kernel: Choice | None = None  # for a kernel that an operator added
    budget_ms: float | None = None  # what is left of a model task's deadline
    terms: Terms = Terms()
    launch: Launch | None = None


class Prefetch(Message, frozen=True):
    """A hint: the device's next task will probably read these, so move them while it is busy."""

    device: str
    account: str
    inputs: dict[str, Source]  # by ref
    files: tuple[Source, ...] = ()  # needed on the node, but not on the device


class Needed(Message, frozen=True):
    """All the evictable blobs of this node that waiting tasks name. It replaces the last such list."""

    digests: tuple[str, ...]


class Keep(Message, frozen=True):
    """Fetch this blob, and hold it."""

    holding: Holding
    source: Source


class Stop(Message, frozen=True):
    attempt: int


class Preempt(Message, frozen=True):
    """Stop, to be run again. A command is sent SIGTERM; anything else may finish within the grace time."""

    attempt: int
    grace_s: float
    protected: bool = False  # a command first has its whole minimum runtime, from when it really began


class Served(Struct, frozen=True, array_like=True):
    """The replica that answered a model task."""

    node: str
    device: str
    version: int


class Finished(Message, frozen=True):
    attempt: int
    outputs: tuple[Output, ...]
    failure: Failure | None
    timings: Timings
    refused: bool = False  # the agent had no room, and nothing ran
    bus_bytes: int = 0  # moved between host and device, either way
    bus_ms: float = 0.0  # the part of timings.transfer that this took
    served: Served | None = None
    preempted: bool = False
    exit: Exit | None = None  # of a command


class Running(Message, frozen=True):
    """An attempt from before this connection: still running, or finished and not known to be recorded."""

    assign: Assign
    elapsed_ms: float
    finished: Finished | None


class Settled(Message, frozen=True):
    """The ends of these attempts are recorded."""

    attempts: tuple[int, ...]


class Row(Struct, frozen=True, array_like=True, gc=False):
    """One task in the ledger. Of two rows of a task, the one with the greater rank wins."""

    service: str
    id: str
    rank: Annotated[bytes, Meta(min_length=1)]
    age_s: float  # since it ended, or else since it was submitted: clocks differ, durations do not
    body: bytes


class Offer(Message, frozen=True):
    """Part of a node's ledger. A node offers all of it on every connection, a part for each `More`."""

    rows: tuple[Row, ...]
    last: bool


class More(Message, frozen=True):
    """Asks for the next `Offer`."""


class Commit(Message, frozen=True):
    number: int
    rows: tuple[Row, ...]
    drops: tuple[tuple[str, str], ...]  # (service, id)


class Committed(Message, frozen=True):
    """Sent once the commit is synced to disk, or has failed."""

    number: int
    problem: str | None = None


class Release(Message, frozen=True):
    """The holders have all that this node offered, so it may empty its ledger."""


class Used(Message, frozen=True):
    """This node's latest usage records. The ledger keeps them beside the tasks."""

    rows: tuple[Row, ...]


class Warmth(Message, frozen=True):
    warm: tuple[Warm, ...]


class StoreChanged(Message, frozen=True, tag="Stocked"):
    """Changes to a node's store. Sent before any message that names one of its new refs."""

    holdings: tuple[Holding, ...] = ()
    blobs: tuple[str, ...] = ()
    gone_refs: tuple[str, ...] = ()
    gone_blobs: tuple[str, ...] = ()


class Discard(Message, frozen=True):
    ref: str
    digest: str


class Measure(Message, frozen=True):
    peer: Holder
    bandwidth: bool


class Measured(Message, frozen=True):
    peer: str
    rtt_ms: float | None
    bytes_per_ms: float | None


class Host(Message, frozen=True):
    """Start this replica. It serves until it is retired, with a coordinator or without."""

    replica: str
    model: str
    version: Version
    device: str
    sources: tuple[Source, ...]  # of the version's files, in their order


class Retire(Message, frozen=True):
    """No route leads to it any more. It answers those who have not heard yet, and then stops."""

    replica: str


class Hosting(Message, frozen=True):
    """All of a node's replicas that are not retired. Sent on each change, and each second with traffic."""

    replicas: tuple[Replica, ...]
    traffic: tuple[Traffic, ...] = ()
    holds: dict[str, Hold] = {}  # all of the node's, by their holder's id; a retired replica's until it stops


class Routes(Message, frozen=True):
    """Every deployed model. Sent to members and clients as they connect, and on each change."""

    models: tuple[Routing, ...]


class Changed(Message, frozen=True):
    """The node's addresses or faults changed. That cannot wait for the broker."""

    advert: Advert


# A client and the coordinator. Each request has a number, which its answer repeats.


class Attach(Opening, frozen=True):
    node: str | None  # the node that the client runs on, if it knows


class Attached(Message, frozen=True):
    peers: tuple[Addresses, ...]  # where to look after a failover


class Submit(Message, frozen=True):
    number: int
    id: str  # used if the body has none
    body: bytes
    is_first: bool = False  # the client has not sent this request before, so a known id is an earlier task's


class Repeated(Message, frozen=True):
    """Follows a first `Submit` at once if its id was known. `Ended` will be that of the earlier task."""

    number: int


class Watch(Message, frozen=True):
    number: int
    id: str


class Ended(Message, frozen=True):
    number: int
    report: Report


class GetStatus(_Tagged, frozen=True):
    """Answered with a `StatusView`."""


class GetOverview(_Tagged, frozen=True):
    """From an agent, for its status page or its metrics."""

    viewer: str  # the service that it will be shown to
    reporter: str | None = None  # answer None, unless this node is the one to give the mesh's metrics
    filter: str = ""  # also give the tasks that have this text


class ListTasks(_Tagged, frozen=True):
    limit: _Count
    live_only: bool = False


class Describe(_Tagged, frozen=True):
    id: str


class Explain(_Tagged, frozen=True):
    id: str


class Cancel(_Tagged, frozen=True):
    id: str


class ChooseHolders(_Tagged, frozen=True):
    node: str | None
    copies: int
    size_bytes: _Count
    or_fewer: bool = False


class Locate(_Tagged, frozen=True):
    ref: str


class Located(Struct, frozen=True):
    holding: Holding
    holders: tuple[Holder, ...]

    @property
    def source(self) -> Source:
        return Source(self.holding.digest, self.holding.size_bytes, self.holders)


class ListData(_Tagged, frozen=True):
    """Answered with `DataView`s."""


class DeleteData(_Tagged, frozen=True):
    ref: str


class AddService(_Tagged, frozen=True):
    service: Service


class RevokeService(_Tagged, frozen=True):
    name: str


class ListServices(_Tagged, frozen=True):
    """Answered with `ServiceView`s."""


class ForgetNode(_Tagged, frozen=True):
    name: str


class AddKernel(_Tagged, frozen=True):
    """Its files must be in the mesh already, under any ref."""

    kernel: Kernel


class RemoveKernel(_Tagged, frozen=True):
    name: str


class ListKernels(_Tagged, frozen=True):
    """Answered with `KernelView`s."""


class Forecast(_Tagged, frozen=True):
    """How long would each device take? The task's arrays have shapes and no content."""

    body: bytes


class DeployModel(_Tagged, frozen=True):
    """Its files must be in the mesh already, under any ref."""

    name: str
    version: Version


class RollBackModel(_Tagged, frozen=True):
    name: str
    token: str


class RemoveModel(_Tagged, frozen=True):
    name: str
    token: str


class ListModels(_Tagged, frozen=True):
    """Answered with `ModelView`s."""


class LocateLogs(_Tagged, frozen=True):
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


class ApplyPolicy(_Tagged, frozen=True):
    policy: Policy


class GetPolicy(_Tagged, frozen=True):
    """Answered with a `PolicyView`."""


class GetUsage(_Tagged, frozen=True):
    """Periods lie between these times of the wall clock. With none, there is one: the policy's window."""

    edges_s: Annotated[tuple[float, ...], Meta(max_length=1024)] = ()
    account: str | None = None  # only this one, and those within it


class SetDrain(_Tagged, frozen=True):
    node: str
    draining: bool


# Sent inside a `Call`. A union, so that mypy checks that the coordinator answers each.
Request = (
    GetStatus
    | ListTasks
    | Describe
    | Explain
    | Cancel
    | ChooseHolders
    | Locate
    | ListData
    | DeleteData
    | AddService
    | RevokeService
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
    | ApplyPolicy
    | GetPolicy
    | GetUsage
    | SetDrain
    | GetOverview
)


class Call(Message, frozen=True):
    number: int
    request: Request


class Reply(Message, frozen=True):
    number: int
    value: Any = None
    failure: Failure | None = None


# A caller and the agent of a replica. Requests are not recorded anywhere.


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


# Streams, each on a connection of its own


class Inspect(Opening, frozen=True):
    """Asks any agent for its own advert, which has its warnings. Answered by `Changed`."""


class Tunnel(Opening, frozen=True):
    """Opens a connection from a node's MQTT port to the broker: `Ready`, then `Chunk`s both ways."""


class Download(Opening, frozen=True):
    """Answered by `Ready`, `Chunk`s and `End`. A service must give a ref that its account holds."""

    digest: str
    ref: str | None = None


class Upload(Opening, frozen=True):
    """Answered by `Ready`; then `Chunk`s and `End`, answered by `Stored`."""

    size_bytes: _Count
    dtype: str
    shape: Annotated[tuple[_Count, ...], Meta(max_length=64)]
    purpose: Purpose
    ttl_s: Annotated[float, Meta(gt=0, le=1e12)] | None
    salt: str = ""


class Sample(Opening, frozen=True):
    """Like a download, of zeros, to measure the link."""

    size_bytes: _Count


class ReadLog(Opening, frozen=True):
    """Answered by `Ready`, `Printed`s and `End`. With `follow`, the end is that of the attempt."""

    service: str
    id: str
    attempt: int
    offset: _Count = 0  # as the last `Printed` gave it
    follow: bool = False


class Printed(Message, frozen=True):
    stream: int  # 1: stdout, 2: stderr
    data: bytes
    offset: int  # from which to go on


class JoinGang(Opening, frozen=True, tag="Muster"):
    """A member of a gang reports to rank 0, and says `Ready` when it is. `Begin` comes once all are.

    Rank 0 may send `Stop`, and the member says `Finished` when its processes have ended. If the gang is to
    run again, rank 0 then says `Ready`, for a second `Finished` with the checkpoint. `Preempt` is a `Stop`
    with a grace time of its own. If the link ends, both stop.
    """

    attempt: int
    rank: int


class Begin(Message, frozen=True):
    master_address: str
    master_port: int


class Ready(Message, frozen=True):
    """The other side may go on."""


class Preparing(Message, frozen=True):
    """Sent now and then before a download's `Ready`, while the blob is read back or made again."""


class Chunk(Message, frozen=True):
    data: bytes


class End(Message, frozen=True):
    digest: str


class Stored(Message, frozen=True):
    holding: Holding


decode_message: Callable[[Any], Message] = msgpack.Decoder(_any_of(Message)).decode
decode_opening: Callable[[Any], Opening] = msgpack.Decoder(_any_of(Opening)).decode
