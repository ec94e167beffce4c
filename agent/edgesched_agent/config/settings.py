"""An agent's settings. Each field of `Settings` is also a flag, a variable and a key of the config file."""

# ruff: noqa: RUF009 - `_setting` returns a dataclass field

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from edgesched._security.token import Token
from edgesched_agent.config import values
from edgesched_agent.config.exits import Failed

DEFAULT_MESH = "default"
_LOG_LEVELS = ("debug", "info", "warning", "error")
# A field's key, where that is not its name. One whose name is the plural of its key may be repeated.
_KEYS = {
    **{key + "s": key for key in ("peer", "label", "device", "function")},
    "coordinate": "no_coordinate",
    "cache_bytes": "cache_size",
    "health_interval_s": "health_interval",
}


class Setting(NamedTuple):
    """How a user gives one field of `Settings`."""

    field: str
    key: str
    check: Callable[[object], object]
    metavar: str | None  # None: a switch
    help: str

    @property
    def repeats(self) -> bool:
        return self.field == self.key + "s"

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")

    @property
    def variable(self) -> str:
        return "EDGESCHED_" + self.key.upper()


def _setting(default: object, check: Callable[[object], object], metavar: str | None, help: str) -> Any:
    kind: Any = {"default_factory": dict} if default == {} else {"default": default}
    return field(**kind, metadata={"check": check, "metavar": metavar, "help": help})


def _file(help: str) -> Any:
    return _setting(None, values.as_path, "FILE", help)


def _port(default: int | None, use: str) -> Any:
    return _setting(default, values.as_port, "PORT", f"{use}; 0 picks one. Default: {default or 'off'}.")


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str | None = _setting(
        None, values.as_name, "NAME", "This node's name. Default: its last, or the host name."
    )
    state_dir: Path = _setting(
        MISSING, values.as_path, "DIR", "For the node's identity and data. Default: ~/.local/state/edgesched."
    )
    token: Token | None = _setting(
        None, values.as_token, "TOKEN", "The join token. With none, a new mesh is founded."
    )
    token_file: Path | None = _file("Read the token from a file, or from stdin for -.")
    mesh: str | None = _setting(None, values.as_name, "NAME", "The name of a new mesh. Default: default.")
    bind: str = _setting(
        "0.0.0.0", values.as_bind, "ADDRESS", "The address to listen on, mDNS too. Default: 0.0.0.0."
    )
    port: int = _port(7420, "The mesh's own port")
    mqtt_port: int = _port(1883, "The port for MQTT")
    http_port: int | None = _port(None, "The port for inference, metrics and the status page")
    peers: tuple[str, ...] = _setting((), values.as_peers, "HOST:PORT", "An agent that mDNS cannot find.")
    labels: dict[str, str] = _setting(
        {}, values.parse_labels, "K=V", "A label that tasks may need or prefer."
    )
    devices: tuple[tuple[str, int, str], ...] = _setting(
        (), values.as_devices, "TYPE:COUNT[:MODEL]", "Declare devices that the agent does not find by itself."
    )
    functions: dict[str, str] = _setting(
        {}, values.as_functions, "NAME=MODULE:CALLABLE", "A Python function that tasks may call by this name."
    )
    coordinate: bool = _setting(True, values.as_negated_switch, None, "Never become the coordinator.")
    cache_bytes: int = _setting(
        1 << 30, values.as_size, "SIZE", "Disk space for copies of other nodes' data. Default: 1GiB."
    )
    health_check: str | None = _setting(
        None, values.as_shell_command, "CMD", "A shell command. The node is drained while it fails."
    )
    health_interval_s: float = _setting(
        10.0, values.as_interval, "TIME", "The time between health checks. Default: 10s."
    )
    tls_cert: Path | None = _file("A PEM certificate, for TLS on MQTT and HTTP.")
    tls_key: Path | None = _file("The private key of --tls-cert.")
    broker: values.Server | None = _setting(
        None, values.as_broker, "URL", "Use your own MQTT broker: mqtts://user@host."
    )
    broker_ca: Path | None = _file("The CA that signed the broker's certificate.")
    broker_password_file: Path | None = _file("A file with the password for --broker.")
    broker_plaintext: bool = _setting(
        False, values.as_switch, None, "Send that password to another box without TLS."
    )
    trust_broker: bool = _setting(
        False, values.as_switch, None, "Let services on --broker send code and commands."
    )
    etcd: tuple[values.Server, ...] = _setting(
        (), values.as_etcd, "URL[,URL]", "Keep the election and the ledger in etcd."
    )
    etcd_ca: Path | None = _file("The CA that signed etcd's certificate.")
    etcd_cert: Path | None = _file("This node's certificate for etcd.")
    etcd_key: Path | None = _file("The private key of --etcd-cert.")
    log_format: str = _setting("text", values.one_of("text", "json"), "FORMAT", "text (default) or json.")
    log_level: str = _setting(
        "info", values.one_of(*_LOG_LEVELS), "LEVEL", "debug, info (default), warning or error."
    )
    config_file: str | None = field(
        default=None, compare=False
    )  # that they were read from; not itself a setting

    def secret_files(self) -> list[Path]:
        """All that they name, but for certificates."""
        named = {**vars(self), "config_file": self.config_file and Path(self.config_file)}
        return [
            path.absolute()
            for key, path in named.items()
            if isinstance(path, Path) and not key.endswith(("_ca", "_cert"))
        ]


SETTINGS = tuple(
    Setting(one.name, _KEYS.get(one.name, one.name), **one.metadata)
    for one in fields(Settings)
    if one.metadata
)


class AgentError(Failed):
    """The agent cannot start or go on."""
