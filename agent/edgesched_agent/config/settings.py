"""How an agent is set up, once flags, variables and the config file are read and checked."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from edgesched._security.token import Token
from edgesched_agent.config.exits import Failed

DEFAULT_MESH = "default"


class Server(NamedTuple):
    """One of the site's own."""

    host: str
    port: int
    tls: bool
    user: str | None = None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, kw_only=True)
class Settings:
    state_dir: Path
    name: str | None = None  # None: the state folder's, or else the host name
    token: Token | None = None  # None: the state folder's, or else a new mesh is founded
    mesh: str | None = None  # None: the token's
    bind: str = "0.0.0.0"  # an IPv4 address
    port: int = 7420
    mqtt_port: int = 1883
    http_port: int | None = None  # None: no HTTP
    peers: tuple[str, ...] = ()  # "host:port"
    labels: dict[str, str] = field(default_factory=dict)
    devices: tuple[tuple[str, int, str], ...] = ()  # declared: (type in lower case, count, model)
    functions: dict[str, str] = field(default_factory=dict)  # name to "module:callable"
    coordinate: bool = True
    cache_bytes: int = 1 << 30
    health_check: str | None = None  # a shell command
    health_interval_s: float = 10.0
    log_format: str = "text"
    tls_cert: Path | None = None  # for the MQTT port and HTTP
    tls_key: Path | None = None
    broker: Server | None = None  # None: the coordinator runs one
    broker_ca: Path | None = None
    broker_password_file: Path | None = None
    trust_broker: bool = False
    etcd: tuple[Server, ...] = ()  # none: the built-in election and ledger
    etcd_ca: Path | None = None
    etcd_cert: Path | None = None
    etcd_key: Path | None = None


class AgentError(Failed):
    """The agent cannot start or go on."""
