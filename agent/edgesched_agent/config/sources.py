"""Each setting of an agent, as a flag, a variable and a key of its config file. The first given wins."""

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
    field: str  # of Settings
    check: Callable[[object], object]
    metavar: str | None  # None: a switch
    help: str
    repeats: bool = False

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")

    @property
    def variable(self) -> str:
        return "EDGESCHED_" + self.key.upper()


SETTINGS = (
    Setting("name", "name", values.as_name, "NAME", "This node's name. Default: its last, or the host name."),
    Setting("state_dir", "state_dir", values.as_path, "DIR", "Where the node keeps its identity and data."),
    Setting("token", "token", values.as_token, "TOKEN", "The join token. With none, a new mesh is founded."),
    Setting("token_file", "token_file", values.as_path, "FILE", "Holds the token, out of process lists."),
    Setting("mesh", "mesh", values.as_name, "NAME", "The name of a new mesh. Default: default."),
    Setting(
        "bind", "bind", values.as_bind, "ADDRESS", "The address to listen on, mDNS too. Default: 0.0.0.0."
    ),
    Setting("port", "port", values.as_port, "PORT", "For agents and the SDK; 0 picks one. Default: 7420."),
    Setting(
        "mqtt_port", "mqtt_port", values.as_port, "PORT", "For MQTT services; 0 picks one. Default: 1883."
    ),
    Setting(
        "http_port",
        "http_port",
        values.as_port,
        "PORT",
        "For inference, metrics and the status page; 0 picks one. Default: off.",
    ),
    Setting("peer", "peers", values.as_peers, "HOST:PORT", "An agent that mDNS cannot find.", repeats=True),
    Setting(
        "label", "labels", values.parse_labels, "K=V", "A label that tasks may need or prefer.", repeats=True
    ),
    Setting(
        "device",
        "devices",
        values.as_devices,
        "TYPE:COUNT[:MODEL]",
        "Devices that no probe finds.",
        repeats=True,
    ),
    Setting(
        "function",
        "functions",
        values.as_functions,
        "NAME=MODULE:CALLABLE",
        "For tasks to call.",
        repeats=True,
    ),
    Setting("no_coordinate", "coordinate", values.as_negated_switch, None, "Never become the coordinator."),
    Setting(
        "cache_size", "cache_bytes", values.as_size, "SIZE", "For copies of others' data. Default: 1GiB."
    ),
    Setting(
        "health_check", "health_check", values.as_shell_command, "CMD", "Drain the node while this fails."
    ),
    Setting(
        "health_interval", "health_interval_s", values.as_interval, "TIME", "Between checks. Default: 10s."
    ),
    Setting("tls_cert", "tls_cert", values.as_path, "FILE", "A certificate, for TLS on MQTT and HTTP."),
    Setting("tls_key", "tls_key", values.as_path, "FILE", "Its private key."),
    Setting("broker", "broker", values.as_broker, "URL", "The site's own broker: mqtts://user@host."),
    Setting("broker_ca", "broker_ca", values.as_path, "FILE", "The authority that signed its certificate."),
    Setting(
        "broker_password_file", "broker_password_file", values.as_path, "FILE", "Holds that user's password."
    ),
    Setting("trust_broker", "trust_broker", values.as_switch, None, "Take code from services on it."),
    Setting("etcd", "etcd", values.as_etcd, "URL[,URL]", "Keep the election and the ledger in etcd."),
    Setting("etcd_ca", "etcd_ca", values.as_path, "FILE", "The authority that signed its certificate."),
    Setting("etcd_cert", "etcd_cert", values.as_path, "FILE", "This node's certificate for etcd."),
    Setting("etcd_key", "etcd_key", values.as_path, "FILE", "Its private key."),
    Setting("log_format", "log_format", values.as_log_format, "FORMAT", "text (default) or json."),
    Setting(
        "log_level", "log_level", values.as_log_level, "LEVEL", "debug, info (default), warning or error."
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
