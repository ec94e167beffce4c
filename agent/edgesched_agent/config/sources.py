"""Each setting of an agent, as a flag, a variable and a key of its config file. The first given wins.

To add one, give it a field in `Settings` and a row in `SETTINGS`.
"""

from collections.abc import Callable, Mapping
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from edgesched._security.token import Token
from edgesched._spec import documents, limits
from edgesched._state_dir import default_state_dir
from edgesched._text import quoted, suggestion
from edgesched_agent.config import values
from edgesched_agent.config.exits import BadInput
from edgesched_agent.config.settings import Settings

# Its field in Settings, where that is not its key. One whose field is its plural may be repeated.
_FIELDS = {
    **{key: key + "s" for key in ("peer", "label", "device", "function")},
    "no_coordinate": "coordinate",
    "cache_size": "cache_bytes",
    "health_interval": "health_interval_s",
}
# A setting that means nothing without another.
_NEEDS = {
    "tls_cert": "tls_key",
    "tls_key": "tls_cert",
    "broker_ca": "broker",
    "broker_password_file": "broker",
    "trust_broker": "broker",
    "etcd_ca": "etcd",
    "etcd_cert": "etcd_key",
    "etcd_key": "etcd_cert",
}


class Setting(NamedTuple):
    key: str
    check: Callable[[object], object]
    metavar: str | None  # None: a switch
    help: str

    @property
    def repeats(self) -> bool:
        return self.field == self.key + "s"

    @property
    def field(self) -> str:
        return _FIELDS.get(self.key, self.key)

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")

    @property
    def variable(self) -> str:
        return "EDGESCHED_" + self.key.upper()


SETTINGS = (
    Setting("name", values.as_name, "NAME", "This node's name. Default: its last, or the host name."),
    Setting(
        "state_dir",
        values.as_path,
        "DIR",
        "For the node's identity and data. Default: ~/.local/state/edgesched.",
    ),
    Setting("token", values.as_token, "TOKEN", "The join token. With none, a new mesh is founded."),
    Setting("token_file", values.as_path, "FILE", "Read the token from a file, or from stdin for -."),
    Setting("mesh", values.as_name, "NAME", "The name of a new mesh. Default: default."),
    Setting("bind", values.as_bind, "ADDRESS", "The address to listen on, mDNS too. Default: 0.0.0.0."),
    Setting("port", values.as_port, "PORT", "The mesh's own port; 0 picks one. Default: 7420."),
    Setting("mqtt_port", values.as_port, "PORT", "The port for MQTT; 0 picks one. Default: 1883."),
    Setting(
        "http_port",
        values.as_port,
        "PORT",
        "The port for inference, metrics and the status page; 0 picks one. Default: off.",
    ),
    Setting("peer", values.as_peers, "HOST:PORT", "An agent that mDNS cannot find."),
    Setting("label", values.parse_labels, "K=V", "A label that tasks may need or prefer."),
    Setting(
        "device",
        values.as_devices,
        "TYPE:COUNT[:MODEL]",
        "Declare devices that the agent does not find by itself.",
    ),
    Setting(
        "function",
        values.as_functions,
        "NAME=MODULE:CALLABLE",
        "A Python function that tasks may call by this name.",
    ),
    Setting("no_coordinate", values.as_negated_switch, None, "Never become the coordinator."),
    Setting(
        "cache_size", values.as_size, "SIZE", "Disk space for copies of other nodes' data. Default: 1GiB."
    ),
    Setting(
        "health_check", values.as_shell_command, "CMD", "A shell command. The node is drained while it fails."
    ),
    Setting("health_interval", values.as_interval, "TIME", "The time between health checks. Default: 10s."),
    Setting("tls_cert", values.as_path, "FILE", "A PEM certificate, for TLS on MQTT and HTTP."),
    Setting("tls_key", values.as_path, "FILE", "The private key of --tls-cert."),
    Setting("broker", values.as_broker, "URL", "Use your own MQTT broker: mqtts://user@host."),
    Setting("broker_ca", values.as_path, "FILE", "The CA that signed the broker's certificate."),
    Setting("broker_password_file", values.as_path, "FILE", "A file with the password for --broker."),
    Setting("trust_broker", values.as_switch, None, "Let services on --broker send code and commands."),
    Setting("etcd", values.as_etcd, "URL[,URL]", "Keep the election and the ledger in etcd."),
    Setting("etcd_ca", values.as_path, "FILE", "The CA that signed etcd's certificate."),
    Setting("etcd_cert", values.as_path, "FILE", "This node's certificate for etcd."),
    Setting("etcd_key", values.as_path, "FILE", "The private key of --etcd-cert."),
    Setting("log_format", values.one_of("text", "json"), "FORMAT", "text (default) or json."),
    Setting(
        "log_level",
        values.one_of("debug", "info", "warning", "error"),
        "LEVEL",
        "debug, info (default), warning or error.",
    ),
)


def resolve(
    flags: Mapping[str, object], variables: Mapping[str, str], config: str | None
) -> tuple[Settings, str]:
    """The settings, and the log level. A flag that was not given is None."""
    table = read_config(config) if config else {}
    fields: dict[str, Any] = {one.field: one.check(table[one.key]) for one in SETTINGS if one.key in table}
    for setting in SETTINGS:
        if (given := flags.get(setting.key)) is not None:
            fields[setting.field] = _checked(setting, given, setting.flag)
        elif given := variables.get(setting.variable):
            fields[setting.field] = _checked(setting, given, setting.variable)
    for field, needed in _NEEDS.items():
        if fields.get(field) and not fields.get(needed):
            raise BadInput(f"--{field} needs --{needed} too".replace("_", "-"))
    if (token_file := fields.pop("token_file", None)) and "token" not in fields:
        fields["token"] = _read_token(token_file)
    log_level = fields.pop("log_level", "info")
    fields["state_dir"] = (fields.get("state_dir") or default_state_dir()).absolute()
    settings = Settings(**fields)
    ports = {"--port": settings.port, "--mqtt-port": settings.mqtt_port, "--http-port": settings.http_port}
    for one, other in combinations(ports, 2):
        if ports[one] and ports[one] == ports[other]:
            raise BadInput(f"{one} and {other} are both {ports[one]}; each needs its own")
    if settings.token and settings.mesh not in (None, settings.token.mesh):
        raise BadInput(f"the token is for the mesh {settings.token.mesh!r}, not {settings.mesh!r}")
    return settings, log_level


def _checked(setting: Setting, value: object, where: str) -> Any:
    try:
        return setting.check(value)
    except ValueError as error:
        raise BadInput(f"{where}: {error}") from None


def _read_token(path: Path) -> Token:
    try:
        return values.as_token(documents.read_text(str(path), 4 * limits.KIB))
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None


def read_config(name: str, beside: Path | None = None) -> dict[str, Any]:
    """The values as written, once checked, by key. Paths start from the file's folder, or `beside`."""
    try:
        table = documents.with_plain_keys(documents.parse_toml(documents.read_text(name, limits.MIB)))
    except ValueError as error:
        raise BadInput(f"{name}: {error}") from None
    known = {setting.key: setting for setting in SETTINGS}
    plurals = {setting.key + "s": setting for setting in SETTINGS if setting.repeats}
    written = {}
    for key, value in table.items():
        if (setting := known.get(key) or plurals.get(key)) is None:
            raise BadInput(f"{name}: unknown key {quoted(key)}{suggestion(key, known)}")
        if setting.key in written:
            raise BadInput(f"{name}: give either {setting.key} or {setting.key}s, not both")
        written[setting.key] = value
        if isinstance(path := _checked(setting, value, f"{name}: {key}"), Path):
            written[setting.key] = str((beside or Path(name).parent) / path)  # the agent may start anywhere
    return written
