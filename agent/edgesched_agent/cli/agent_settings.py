"""Each setting of an agent, as a flag, a variable and a key of its config file. The first given wins."""

import ipaddress
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from edgesched import _limits
from edgesched._addresses import join_address, split_address
from edgesched._state import default_state_dir
from edgesched._text import NAME_RULE, is_name, once_each, quoted, suggestion
from edgesched._token import Token, parse_token
from edgesched_agent.cli.exits import BadInput
from edgesched_agent.cli.quantities import parse_duration, parse_size
from edgesched_agent.settings import Settings

_LOG_LEVELS = ("debug", "info", "warning", "error")
_SWITCH = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}
_DECLARED_DEVICES = 1024
_LABEL_LENGTH = 255
_HEALTH_INTERVALS_S = (0.1, 86400)


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int):
        kind = {list: "a list", dict: "a table", float: "a fraction"}.get(type(value), "a date or time")
        raise ValueError(f"expected text in quotes or a whole number, not {kind}")
    return str(value).strip()


def _items(value: object, joint: str) -> list[str]:
    """Repeated flags, a list, a table, or one text with commas."""
    if isinstance(value, dict):
        return [f"{key}{joint}{_text(item)}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_text(item) for item in value]
    return [item.strip() for item in _text(value).split(",") if item.strip()]


def _pairs(value: object, joint: str, form: str) -> Iterable[tuple[str, str]]:
    for item in _items(value, joint):
        key, found, rest = item.partition(joint)
        if not found or not key.strip():
            raise ValueError(f"{quoted(item)} must be {form}")
        yield key.strip(), rest.strip()


def _name(value: object) -> str:
    if not is_name(text := _text(value)):
        raise ValueError(f"{quoted(text)} must be {NAME_RULE}")
    return text


def _folder(value: object) -> Path:
    if not (text := _text(value)) or "\0" in text:
        raise ValueError(f"{quoted(text)} is not the path of a folder")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ValueError(f"{quoted(text)} starts with the home of an unknown user") from None


def _token(value: object) -> Token:
    return parse_token(_text(value))


def _bind(value: object) -> str:
    text = _text(value)
    try:
        return str(ipaddress.IPv4Address("127.0.0.1" if text.lower() == "localhost" else text))
    except ValueError:
        raise ValueError(f"{quoted(text)} must be an IPv4 address, such as 0.0.0.0 or 127.0.0.1") from None


def _port(value: object) -> int:
    if not re.fullmatch("[0-9]{1,5}", text := _text(value)) or int(text) > 65535:
        raise ValueError(f"{quoted(text)} must be a port from 1 to 65535, or 0 for any free one")
    return int(text)


def _peers(value: object) -> tuple[str, ...]:
    written = [peer for item in _items(value, ":") for peer in item.replace(",", " ").split()]
    return tuple(dict.fromkeys(join_address(*split_address(peer)) for peer in written))


def parse_labels(value: object) -> dict[str, str]:
    labels = once_each(_pairs(value, "=", "KEY=VALUE, such as zone=north"))
    if len(labels) > _limits.LABELS:
        raise ValueError(f"a node may have {_limits.LABELS} labels, not {len(labels)}")
    for text in (*labels, *labels.values()):
        if len(text) > _LABEL_LENGTH:
            raise ValueError(f"{quoted(text)} is longer than {_LABEL_LENGTH} characters")
        if re.search(r"[\ud800-\udfff]", text):
            raise ValueError(f"{quoted(text)} is not UTF-8 text")
    return labels


def _devices(value: object) -> tuple[tuple[str, int], ...]:
    pairs = _pairs(value, ":", "TYPE:COUNT, such as gpu:2")
    counts = once_each((_name(kind).lower(), count) for kind, count in pairs)
    for kind, count in counts.items():
        if not re.fullmatch("[0-9]{1,4}", count) or not 1 <= int(count) <= _DECLARED_DEVICES:
            raise ValueError(f"the count of {kind} must be 1 to {_DECLARED_DEVICES}, not {quoted(count)}")
    return tuple((kind, int(count)) for kind, count in counts.items())


def _functions(value: object) -> dict[str, str]:
    functions = once_each(_pairs(value, "=", "NAME=module:callable"))
    for name, target in functions.items():
        _name(name)
        module, _, attribute = target.partition(":")
        if not all(part.isidentifier() for part in f"{module}.{attribute}".split(".")):
            raise ValueError(f"{quoted(target)} must be module:callable, such as filters.blur:apply")
    return functions


def _negated_switch(value: object) -> bool:
    if (text := _text(value).lower()) not in _SWITCH:
        raise ValueError(f"{quoted(text)} must be true or false")
    return not _SWITCH[text]


def _size(value: object) -> int:
    return parse_size(_text(value))


def _shell_command(value: object) -> str:
    if not (text := _text(value)) or "\0" in text:
        raise ValueError(f"{quoted(text)} is not a command")
    return text


def _interval(value: object) -> float:
    shortest_s, longest_s = _HEALTH_INTERVALS_S
    if not shortest_s <= (seconds := parse_duration(text := _text(value))) <= longest_s:
        raise ValueError(f"{quoted(text)} must be from 100ms to 1d")
    return seconds


def _log_level(value: object) -> str:
    if (text := _text(value).lower()) not in _LOG_LEVELS:
        raise ValueError(f"unknown level {quoted(text)}{suggestion(text, _LOG_LEVELS)}")
    return text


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
    Setting("name", "name", _name, "NAME", "This node's name. Default: its last, or the host name."),
    Setting("state_dir", "state_dir", _folder, "DIR", "Where the node keeps its identity and data."),
    Setting("token", "token", _token, "TOKEN", "The join token. With none, a new mesh is founded."),
    Setting("mesh", "mesh", _name, "NAME", "The name of a new mesh. Default: default."),
    Setting("bind", "bind", _bind, "ADDRESS", "The address to listen on, mDNS too. Default: 0.0.0.0."),
    Setting("port", "port", _port, "PORT", "For agents and the SDK; 0 picks one. Default: 7420."),
    Setting("mqtt_port", "mqtt_port", _port, "PORT", "For MQTT services; 0 picks one. Default: 1883."),
    Setting("http_port", "http_port", _port, "PORT", "For inference over HTTP; 0 picks one. Default: off."),
    Setting("peer", "peers", _peers, "HOST:PORT", "An agent that mDNS cannot find.", repeats=True),
    Setting("label", "labels", parse_labels, "K=V", "A label that tasks may need or prefer.", repeats=True),
    Setting("device", "devices", _devices, "TYPE:COUNT", "Devices that no probe finds.", repeats=True),
    Setting("function", "functions", _functions, "NAME=MODULE:CALLABLE", "For tasks to call.", repeats=True),
    Setting("no_coordinate", "coordinate", _negated_switch, None, "Never become the coordinator."),
    Setting("cache_size", "cache_bytes", _size, "SIZE", "For copies of others' data. Default: 1GiB."),
    Setting("health_check", "health_check", _shell_command, "CMD", "Drain the node while this fails."),
    Setting("health_interval", "health_interval_s", _interval, "TIME", "Between checks. Default: 10s."),
    Setting("log_level", "log_level", _log_level, "LEVEL", "debug, info (default), warning or error."),
)


def resolve(
    flags: Mapping[str, object], variables: Mapping[str, str], config: str | None
) -> tuple[Settings, str]:
    """The settings, and the log level. A flag that was not given is None."""
    fields = _read_config(config) if config else {}
    for setting in SETTINGS:
        if (given := flags.get(setting.key)) is not None:
            fields[setting.field] = _checked(setting, given, setting.flag)
        elif given := variables.get(setting.variable):
            fields[setting.field] = _checked(setting, given, setting.variable)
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


def _read_config(name: str) -> dict[str, Any]:
    from edgesched_agent.cli import documents

    try:
        table = documents.with_plain_keys(documents.parse_toml(documents.read_text(name, _limits.MIB)))
    except ValueError as error:
        raise BadInput(f"{name}: {error}") from None
    known = {setting.key: setting for setting in SETTINGS}
    plurals = {setting.key + "s": setting for setting in SETTINGS if setting.repeats}
    fields = {}
    for key, value in table.items():
        if (setting := known.get(key) or plurals.get(key)) is None:
            raise BadInput(f"{name}: unknown key {quoted(key)}{suggestion(key, known)}")
        if setting.field in fields:
            raise BadInput(f"{name}: give either {setting.key} or {setting.key}s, not both")
        fields[setting.field] = _checked(setting, value, f"{name}: {key}")
    if "state_dir" in fields:  # a system service starts in /, far from its config
        fields["state_dir"] = Path(name).parent / fields["state_dir"]
    return fields
