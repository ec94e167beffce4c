"""A node's advert: its devices, its load and its warnings, as it reports them to the coordinator."""

from msgspec import Struct

from edgesched._keys import Keys


class Device(Struct, frozen=True):
    id: str  # "a/gpu0"
    type: str  # "cpu", "gpu", "fpga", "accelerator", or whatever --device declared
    name: str  # its driver's; devices of one name share their learned run times
    memory_bytes: int  # 0: unknown, as for a declared device
    max_buffer_bytes: int = 0
    opencl: bool = False
    shares_host_memory: bool = False
    board: str = ""  # what a binary must have been built for
    vendor: str = ""  # of a GPU: "nvidia", "amd" or "intel", if it is known to be one of them
    model: str = ""  # as it is sold, where `name` may be its chip's: "AMD Instinct MI210" for "gfx90a"
    identity: str = ""  # NVIDIA's "GPU-..." or "MIG-...", or else its PCI address

    @property
    def is_integrated(self) -> bool:
        """A processor's own graphics. NVIDIA's, as in a Jetson, runs CUDA as a card does."""
        return self.type == "gpu" and self.shares_host_memory and self.vendor != "nvidia"

    @property
    def is_board(self) -> bool:
        """It runs binaries only, holds one at a time, and serves one task at a time."""
        return self.opencl and self.type == "fpga"


class Profile(Struct, frozen=True, kw_only=True):
    """What does not change while an agent runs, except for its addresses."""

    name: str
    boot: str  # drawn at each start: tells a restart from a second box with the same name
    started_at: float  # by the node's own clock, which may be wrong: it only breaks ties
    version: str
    addresses: tuple[str, ...]  # "host:port" of the link
    mqtt_port: int
    coordinates: bool
    cpus: int
    memory_bytes: int
    devices: tuple[Device, ...]  # always at least one of type "cpu"
    labels: dict[str, str] = {}
    functions: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    providers: tuple[str, ...] = ()  # of onnxruntime, such as "CUDA" and "CPU"; none without it
    http_port: int | None = None
    tls: bool = False  # its MQTT and HTTP ports have the site's certificate, and speak only TLS
    broker: str = ""  # "host:port" of the site's, if it uses that; its `mqtt_port` is then 0
    etcd: bool = False
    confines_by: tuple[str, ...] = ()  # "namespaces" and "landlock", as far as its kernel has them
    cannot_confine: str = ""  # why it refuses the code that services send, if it does
    keys: Keys | None = None  # these change with the token


class DeviceLoad(Struct, frozen=True):
    """None where the device does not tell."""

    load_percent: float | None = None
    memory_used_bytes: int | None = None
    temperature_c: float | None = None


class Load(Struct, frozen=True):
    cpu_percent: float = 0.0
    memory_used_bytes: int = 0
    temperature_c: float | None = None
    disk_free_bytes: int = 0
    devices: dict[str, DeviceLoad] = {}  # by device id


LEAVING = "its agent is stopping"  # as a fault: the drain that it starts waits for no minimum runtime


class DeviceState(Struct, frozen=True, omit_defaults=True):
    """What the agent has put on a device. The totals count from its start."""

    image: str | None = None  # the digest of the binary that a board holds
    reprogrammings: int = 0
    resident_bytes: int = 0
    to_device_bytes: int = 0
    from_device_bytes: int = 0


class Advert(Struct, frozen=True):
    profile: Profile
    load: Load
    sequence: int = 0  # rises within one boot
    warnings: tuple[str, ...] = ()
    states: dict[str, DeviceState] = {}  # by device id
    faults: tuple[str, ...] = ()  # the health checks that it fails; with any, it is drained


class Warm(Struct, frozen=True, array_like=True):
    """A program that a live worker holds, ready to run."""

    device: str
    account: str
    program: str  # `program_key` of a task, or Variant.program
