"""Checks the value of one setting, as a flag, a variable or a config file gives it. Raises ValueError."""

import ipaddress
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from edgesched._security.token import Token, parse_token
from edgesched._spec import limits
from edgesched._text import NAME_RULE, is_name, once_each, quoted, suggestion
from edgesched._transport.addresses import join_address, split_address
from edgesched_agent.config.quantities import parse_duration, parse_size

_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_DECLARED_DEVICES = 1024
_LABEL_LENGTH = 255


class Server(NamedTuple):
    """One of the site's own."""

    host: str
    port: int
    tls: bool
    user: str | None = None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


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


def as_name(value: object) -> str:
    if not is_name(text := _text(value)):
        raise ValueError(f"{quoted(text)} must be {NAME_RULE}")
    return text


def as_path(value: object) -> Path:
    if not (text := _text(value)) or "\0" in text:
        raise ValueError(f"{quoted(text)} is not a path")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ValueError(f"{quoted(text)} starts with the home of an unknown user") from None


def as_token(value: object) -> Token:
    return parse_token(_text(value))


def as_bind(value: object) -> str:
    text = _text(value)
    try:
        return str(ipaddress.IPv4Address("127.0.0.1" if text.lower() == "localhost" else text))
    except ValueError:
        raise ValueError(f"{quoted(text)} must be an IPv4 address, such as 0.0.0.0 or 127.0.0.1") from None


def as_port(value: object) -> int:
    if not re.fullmatch("[0-9]{1,5}", text := _text(value)) or int(text) > 65535:
        raise ValueError(f"{quoted(text)} must be a port from 1 to 65535, or 0 for any free one")
    return int(text)


def as_peers(value: object) -> tuple[str, ...]:
    written = [peer for item in _items(value, ":") for peer in item.replace(",", " ").split()]
    return tuple(dict.fromkeys(join_address(*split_address(peer)) for peer in written))


def parse_labels(value: object) -> dict[str, str]:
    labels = once_each(_pairs(value, "=", "KEY=VALUE, such as zone=north"))
    if len(labels) > limits.LABELS:
        raise ValueError(f"there may be {limits.LABELS} labels, not {len(labels)}")
    for text in (*labels, *labels.values()):
        if len(text) > _LABEL_LENGTH:
            raise ValueError(f"{quoted(text)} is longer than {_LABEL_LENGTH} characters")
        if re.search(r"[\ud800-\udfff]", text):
            raise ValueError(f"{quoted(text)} is not UTF-8 text")
    return labels


def as_devices(value: object) -> tuple[tuple[str, int, str], ...]:
    declared = []
    for kind, rest in _pairs(value, ":", "TYPE:COUNT[:MODEL], such as gpu:2 or gpu:2:A100"):
        count, _, model = map(str.strip, rest.partition(":"))
        if not re.fullmatch("[0-9]{1,4}", count) or not 1 <= int(count) <= _DECLARED_DEVICES:
            raise ValueError(f"the count of {kind} must be 1 to {_DECLARED_DEVICES}, not {quoted(count)}")
        if len(model) > _LABEL_LENGTH or not model.isprintable():
            raise ValueError(f"the model {quoted(model)} must be up to {_LABEL_LENGTH} printable characters")
        declared.append((as_name(kind).lower(), int(count), model))
    once_each((f"{kind} {model}".strip(), count) for kind, count, model in declared)
    return tuple(declared)


def as_functions(value: object) -> dict[str, str]:
    functions = once_each(_pairs(value, "=", "NAME=module:callable"))
    for name, target in functions.items():
        as_name(name)
        module, _, attribute = target.partition(":")
        if not all(part.isidentifier() for part in f"{module}.{attribute}".split(".")):
            raise ValueError(f"{quoted(target)} must be module:callable, such as filters.blur:apply")
    return functions


def as_switch(value: object) -> bool:
    if (text := _text(value).lower()) not in _TRUE + _FALSE:
        raise ValueError(f"{quoted(text)} must be true or false")
    return text in _TRUE


def as_negated_switch(value: object) -> bool:
    return not as_switch(value)


def as_size(value: object) -> int:
    return parse_size(_text(value))


def as_shell_command(value: object) -> str:
    if not (text := _text(value)) or "\0" in text:
        raise ValueError(f"{quoted(text)} is not a command")
    return text


def as_interval(value: object) -> float:
    if not 0.1 <= (seconds := parse_duration(text := _text(value))) <= 86400:
        raise ValueError(f"{quoted(text)} must be from 100ms to 1d")
    return seconds


def one_of(*choices: str) -> Callable[[object], str]:
    def check(value: object) -> str:
        if (text := _text(value).lower()) not in choices:
            raise ValueError(f"{quoted(text)} is not a choice{suggestion(text, choices)}")
        return text

    return check


def as_broker(value: object) -> Server:
    return _server(_text(value), {"mqtt": 1883, "mqtts": 8883}, "mqtts://user@host")


def as_etcd(value: object) -> tuple[Server, ...]:
    urls = [url for item in _items(value, ":") for url in item.replace(",", " ").split()]
    servers = tuple(
        dict.fromkeys(_server(url, {"http": 2379, "https": 2379}, "https://host:2379") for url in urls)
    )
    if any(server.user for server in servers):
        raise ValueError("etcd's URLs take no user; log in with --etcd-cert")
    return servers


def _server(url: str, ports: dict[str, int], form: str) -> Server:
    """The URL is never quoted, as it may hold a password."""
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        raise ValueError(f"it must be a URL such as {form}, with a port from 1 to 65535") from None
    if parts.password is not None:
        raise ValueError("a password in the URL would show in process lists; put it in a file")
    if parts.scheme not in ports or not parts.hostname or parts.path.strip("/") or parts.query or port == 0:
        raise ValueError(f"it must be a URL such as {form}, that starts with {' or '.join(ports)}")
    user = unquote(parts.username) if parts.username else None
    return Server(parts.hostname, port or ports[parts.scheme], parts.scheme.endswith("s"), user)
