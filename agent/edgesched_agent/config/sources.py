"""Reads an agent's settings from flags, variables and its config file. The first given wins."""

from collections.abc import Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

from edgesched._spec import documents, limits
from edgesched._state_dir import default_state_dir
from edgesched._text import quoted, suggestion
from edgesched._transport.addresses import is_loopback
from edgesched_agent.config import values
from edgesched_agent.config.exits import BadInput, errors_in
from edgesched_agent.config.settings import SETTINGS, Settings

# A setting that means nothing without another.
_NEEDS = {
    "tls_cert": "tls_key",
    "tls_key": "tls_cert",
    "broker_ca": "broker",
    "broker_password_file": "broker",
    "broker_plaintext": "broker",
    "trust_broker": "broker",
    "etcd_ca": "etcd",
    "etcd_cert": "etcd_key",
    "etcd_key": "etcd_cert",
}


def resolve(flags: Mapping[str, object], variables: Mapping[str, str], config: str | None) -> Settings:
    """A flag that was not given is None."""
    table = read_config(config) if config else {}
    fields: dict[str, Any] = {one.field: one.check(table[one.key]) for one in SETTINGS if one.key in table}
    for setting in SETTINGS:
        flag, variable = flags.get(setting.key), variables.get(setting.variable)
        if flag is not None or variable:
            with errors_in(setting.variable if flag is None else setting.flag):
                fields[setting.field] = setting.check(variable if flag is None else flag)
    for field, needed in _NEEDS.items():
        if fields.get(field) and not fields.get(needed):
            raise BadInput(f"--{field} needs --{needed} too".replace("_", "-"))
    if "token_file" in fields and "token" not in fields:
        with errors_in(fields["token_file"]):
            fields["token"] = values.as_token(documents.read_text(str(fields["token_file"]), 4 * limits.KIB))
    fields["state_dir"] = (fields.get("state_dir") or default_state_dir()).absolute()
    settings = Settings(**fields, config_file=config)
    ports = {"--port": settings.port, "--mqtt-port": settings.mqtt_port, "--http-port": settings.http_port}
    for one, other in combinations(ports, 2):
        if ports[one] and ports[one] == ports[other]:
            raise BadInput(f"{one} and {other} are both {ports[one]}; each needs its own")
    if settings.token and settings.mesh not in (None, settings.token.mesh):
        raise BadInput(f"the token is for the mesh {settings.token.mesh!r}, not {settings.mesh!r}")
    _check_plain_broker(settings)
    return settings


def _check_plain_broker(settings: Settings) -> None:
    """As for a service: a plain login from the network takes leave, and then sends no code."""
    if (broker := settings.broker) is None or broker.tls or is_loopback(broker.host):
        return
    fix = "give the broker a TLS port, and use mqtts:// in --broker"
    if settings.trust_broker:
        raise BadInput(f"--trust-broker would let anyone on the way to {broker} send commands; {fix}")
    if settings.broker_password_file and not settings.broker_plaintext:
        raise BadInput(
            f"the agents' password, which can act as any service, would go to {broker} in the clear; {fix}. "
            "If no one else can read that network, add --broker-plaintext"
        )


def read_config(name: str, beside: Path | None = None) -> dict[str, Any]:
    """The values as written, once checked, by key. Paths start from the file's folder, or `beside`."""
    with errors_in(name):
        table = documents.with_plain_keys(documents.parse_toml(documents.read_text(name, limits.MIB)))
    known = {setting.key: setting for setting in SETTINGS}
    plurals = {setting.key + "s": setting for setting in SETTINGS if setting.repeats}
    written = {}
    for key, value in table.items():
        if (setting := known.get(key) or plurals.get(key)) is None:
            raise BadInput(f"{name}: unknown key {quoted(key)}{suggestion(key, known)}")
        if setting.key in written:
            raise BadInput(f"{name}: give either {setting.key} or {setting.key}s, not both")
        written[setting.key] = value
        with errors_in(f"{name}: {key}"):
            if isinstance(path := setting.check(value), Path):
                written[setting.key] = str((beside or Path(name).parent) / path)
    return written
