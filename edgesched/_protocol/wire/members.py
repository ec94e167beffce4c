"""The election, and a member and its coordinator: joining, attempts, the ledger, data and replicas."""

from msgspec import Struct, field

from edgesched._errors import Failure
from edgesched._protocol.advert import Advert, Warm
from edgesched._protocol.attempts import Voters
from edgesched._protocol.commands import Exit
from edgesched._protocol.data import Holding
from edgesched._protocol.kernels import Choice
from edgesched._protocol.records import Record
from edgesched._protocol.wire.base import Addresses, Message, Opening
from edgesched._protocol.wire.blobs import Holder, Source
from edgesched._protocol.wire.gangs import Launch
from edgesched._protocol.wire.ledger import Row
from edgesched._protocol.wire.votes import Claim
from edgesched._spec.models import Replica, Traffic, Version
from edgesched._spec.task import Output, Task, Timings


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
    vote_file: str = ""  # its id, if it can be read
    resident: tuple[Resident, ...] = ()
    replicas: tuple[Replica, ...] = ()
    members_digest: bytes | None = None  # in a large mesh, in place of the records of nodes
    holds: dict[str, Hold] = field(default_factory=dict)  # as in `Hosting`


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


class Terms(Struct, frozen=True, array_like=True, gc=False):
    """Whether an attempt has its devices within its account's budget, and how safe it is from preemption."""

    allocated: bool = True
    jumped: bool = False  # the queue, as debug work
    protected_s: float = 0.0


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
    waited_ms: float = 0.0  # so that every coordinator makes the same result of this attempt
    claim: Claim | None = None  # left out for a first attempt that needs no vote
    voters: Voters | None = None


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


class NotKept(Message, frozen=True):
    """Answers a `Keep` that failed. One that succeeds is answered by `StoreChanged`."""

    ref: str
    failure: Failure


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
    lacked_input: bool = False  # its holder could not be reached, and nothing ran


class Running(Message, frozen=True):
    """An attempt from before this connection: still running, or finished and not known to be recorded."""

    assign: Assign
    elapsed_ms: float
    finished: Finished | None


class Settled(Message, frozen=True):
    """The ends of these attempts are recorded."""

    attempts: tuple[int, ...]


class Used(Message, frozen=True):
    """This node's latest usage records. The ledger keeps them beside the tasks."""

    rows: tuple[Row, ...]


class WarmPrograms(Message, frozen=True, tag="Warmth"):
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
    version: int = 0  # a later one stays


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
    holds: dict[str, Hold] = field(default_factory=dict)  # by holder; a retired replica's until it stops


class Changed(Message, frozen=True):
    """The node's addresses or faults changed. That cannot wait for the broker."""

    advert: Advert


class Inspect(Opening, frozen=True):
    """Asks any agent for its own advert, which has its warnings. Answered by `Changed`."""
