"""What the coordinator reports about the mesh. The field names are public: `--json` prints these."""

from typing import Literal

from msgspec import Struct

from edgesched._spec.models import Port


class DeviceView(Struct, kw_only=True):
    id: str
    type: str
    name: str
    memory_bytes: int  # 0: unknown
    opencl: bool
    reserved: float  # the share that running tasks hold, 0 to 1
    running: int  # tasks that hold it; one with several devices counts on each
    queued: int  # tasks that wait for this device in particular
    load_percent: float | None
    memory_used_bytes: int | None
    temperature_c: float | None
    board: str | None = None  # of an FPGA
    image: str | None = None  # the SHA-256 of the binary that a board holds
    image_kernels: list[str] = []  # the library's kernels in that binary
    reprogrammings: int = 0  # this and the totals of bytes count from the agent's start
    resident_bytes: int = 0
    to_device_bytes: int = 0
    from_device_bytes: int = 0
    vendor: str = ""  # these three are empty where they are not known
    model: str = ""
    identity: str = ""  # a UUID, or a PCI address
    cpus_reserved: float = 0.0  # on a node's first CPU: the cores that its tasks hold, wherever they run
    replicas: list[str] = []  # the models that are loaded on it
    held_bytes: int = 0  # of its memory, by replicas; on a node's first CPU, of the node's memory


class DrainView(Struct, kw_only=True):
    """Any service may read this, so it names no task and no data."""

    by_operator: bool
    faults: list[str]  # the health checks that the node fails
    waiting_for: list[str]  # none once it is drained
    protected_s: float  # until the last of its tasks is preempted, or times out
    left_behind: list[str]  # what the mesh would be without, if the node stopped


class NodeView(Struct, kw_only=True):
    """The load of a node that is down is None."""

    name: str
    state: Literal["ready", "draining", "drained", "down"]
    version: str
    address: str
    mqtt_port: int  # 0 with the site's broker
    http_port: int | None = None
    tls: bool = False  # those two ports have the site's certificate, and speak only TLS
    providers: list[str] = []  # of onnxruntime
    labels: dict[str, str]
    functions: list[str]
    cpus: int
    memory_bytes: int
    cpu_percent: float | None
    memory_used_bytes: int | None
    temperature_c: float | None
    rtt_ms: float | None  # to the coordinator
    stored_bytes: int
    devices: list[DeviceView]
    drain: DrainView | None = None  # also of a node that is down, and will be draining when it returns


class LinkView(Struct, kw_only=True):
    nodes: tuple[str, str]
    rtt_ms: float
    bytes_per_s: float | None  # None until a transfer or a probe has measured it


class QueueView(Struct, kw_only=True):
    """The finished are counted since this coordinator took over."""

    waiting: int
    running: int
    succeeded: int
    failed: int
    cancelled: int
    counted_s: float | None = None  # since it took over


class _Requests(Struct, kw_only=True):
    """The counts are since this coordinator took over. Times are from arrival at a replica's agent.

    A model counts each request once, as its caller saw it end. A replica counts the tries that reached it.
    """

    rate_per_s: float  # of the last ten seconds
    p50_ms: float | None  # of the last minute
    p99_ms: float | None
    answered: int
    missed: int
    failed: int


class ReplicaView(_Requests, kw_only=True):
    node: str
    device: str
    state: str
    provider: str | None
    threads: int | None
    run_ms: float | None
    largest_batch: int
    cannot_move: str | None = None  # why it stays on a node that is draining


class ModelView(_Requests, kw_only=True):
    name: str
    version: int
    earlier_versions: list[int]  # that `rollback` would go through
    size_bytes: int
    pre: str | None
    post: str | None
    inputs: list[Port]
    outputs: list[Port]
    replicas_wanted: int
    replicas: list[ReplicaView]
    problem: str | None  # why it has fewer
    counted_s: float | None = None  # since this coordinator took over
    batch: bool = False
    warnings: list[str] = []  # where it serves, but not as was meant


class ChangeView(Struct, kw_only=True):
    id: str  # for `edgesched resolve`
    node: str  # the coordinator that made it
    summary: str


class ConflictView(Struct, kw_only=True):
    """Changes of one thing that were made on nodes that were apart."""

    kind: str  # model, kernel, policy, service or drain
    name: str
    in_force: str
    changes: list[ChangeView]


class ShortageView(Struct, kw_only=True):
    """Data of one kind that has fewer copies than it should."""

    kind: str  # "stored", "result", "input", "deployed" or "checkpoint"
    copies: int  # on nodes that are up
    copies_wanted: int
    count: int
    size_bytes: int
    refs: list[str]  # a few of them
    down: list[str]  # the nodes that have, or had, its other copies


class LossView(Struct, kw_only=True):
    """What no other node holds."""

    is_known: bool  # False if the node has not been up under this coordinator, and this is as last recorded
    count: int
    size_bytes: int
    data: list[dict[str, str | int]]  # ref, kind, account and size_bytes, of the first thousand


class StatusView(Struct, kw_only=True):
    mesh: str
    coordinator: str
    epoch: int
    broker: str  # "mosquitto", "amqtt", or the URL of the site's
    nodes: list[NodeView]
    links: list[LinkView]
    queue: QueueView
    models: list[ModelView] = []
    ledger: list[str] = []  # the nodes that hold it
    copying_results: list[str] = []  # those of them that are yet to have every result
    conflicts: list[ConflictView] = []
    short_of_copies: list[ShortageView] = []
    warnings: list[str]


class TaskView(Struct, kw_only=True):
    id: str
    service: str
    account: str
    kind: str
    name: str  # of the kernel or function
    state: str
    node: str | None
    device: str | None
    attempts: int
    age_s: float
    run_ms: float | None
    reason: str | None  # why it waits
    error: dict[str, str | bool] | None  # code, message, retryable
    exit_code: int | None = None
    allocated: bool | None = None  # while it runs
    preemptions: int = 0
    devices: list[str] = []  # all that it holds or held, by rank; `device` is the first
    share: float = 1.0  # of each


class CandidateView(Struct, kw_only=True):
    node: str
    device: str
    chosen: bool
    score_ms: float
    terms_ms: dict[str, float]  # queue, transfer, warmup, run, reply, penalty


class Exclusion(Struct, kw_only=True):
    device: str
    why: str


class Explanation(Struct, kw_only=True):
    task: TaskView
    summary: str  # one or two plain sentences
    candidates: list[CandidateView]  # the best first
    excluded: list[Exclusion]


class DataView(Struct, kw_only=True):
    ref: str
    account: str
    size_bytes: int
    dtype: str
    shape: list[int]
    sha256: str | None  # None while a kept output has not left its device
    nodes: list[str]  # that hold it
    cached_on: list[str]  # that have a copy for now
    ttl_s: float | None
    copies_wanted: int = 1


class ServiceView(Struct, kw_only=True):
    name: str
    account: str
    allow: list[str]
    revoked: bool


class VariantView(Struct, kw_only=True):
    device_type: str | None  # None: any that compiles source
    boards: list[str]
    binary: bool
    size_bytes: int
    sha256: str
    nodes: list[str]  # that hold it
    cached_on: list[str]
    devices: list[str]  # that would run it, on nodes that are up


class KernelView(Struct, kw_only=True):
    name: str
    version: int
    summary: str
    shipped: bool
    variants: list[VariantView]  # none for a shipped kernel, which every node has
    devices: list[str]


class ForecastView(Struct):
    """For the SDK alone."""

    device: str
    needs: dict[str, str]  # what ties a task to it
    total_ms: float
    measured: bool
