"""Who may use which topics, and how much may wait for them: the same on every broker."""

import json
from collections.abc import Sequence

from edgesched._spec.limits import MIB

NODE_USER = "@node"  # no service's name starts with "@"
PASSWORD_FILE = "passwords"  # lines of USER:HASH, in the broker's folder; read again on SIGHUP

# For one subscriber that is slow or away.
QUEUED_MESSAGES = 50_000
QUEUED_BYTES = 256 * MIB
SESSION_HOURS = 1

# Below the prefix. %u is the service's name, as in a Mosquitto ACL.
_SERVICE_WRITES = ("submit/%u", "fetch/%u", "cancel/%u", "ack/%u", "infer/%u/#")
_SERVICE_READS = ("results/%u/#", "health")


def topic_prefix(mesh: str) -> str:
    return f"edgesched/v1/{mesh}/"


def may_publish(mesh: str, user: str, topic: str) -> bool:
    return _allowed(_SERVICE_WRITES, mesh, user, topic)


def may_receive(mesh: str, user: str, topic: str) -> bool:
    return _allowed(_SERVICE_READS, mesh, user, topic)


def _allowed(patterns: tuple[str, ...], mesh: str, user: str, topic: str) -> bool:
    prefix = topic_prefix(mesh)
    if not topic.startswith(prefix):
        return False
    if user == NODE_USER:
        return True
    rest = topic.removeprefix(prefix)
    return any(
        f"{rest}/".startswith(own[:-1]) if own.endswith("#") else rest == own
        for own in (pattern.replace("%u", user) for pattern in patterns)
    )


def mosquitto_acl(mesh: str, node_users: Sequence[str] = (NODE_USER,)) -> str:
    prefix = topic_prefix(mesh)
    lines = [
        *(f"pattern write {prefix}{pattern}" for pattern in _SERVICE_WRITES),
        *(f"pattern read {prefix}{pattern}" for pattern in _SERVICE_READS),
        *(f"user {user}\ntopic readwrite {prefix}#" for user in node_users),
    ]
    return "\n".join(lines) + "\n"


def emqx_acl(mesh: str, node_users: Sequence[str]) -> str:
    """For EMQX 5's acl.conf, where the first rule that matches decides."""
    prefix = topic_prefix(mesh)

    def topics(*patterns: str) -> str:
        return json.dumps([prefix + pattern.replace("%u", "${username}") for pattern in patterns])

    names = [json.dumps(user, ensure_ascii=False) for user in node_users]
    lines = [
        *(f"{{allow, {{username, {name}}}, all, {topics('#')}}}." for name in names),
        f"{{allow, all, publish, {topics(*_SERVICE_WRITES)}}}.",
        f"{{allow, all, subscribe, {topics(*_SERVICE_READS)}}}.",
        f"{{deny, all, all, {topics('#')}}}.",
    ]
    return "\n".join(lines) + "\n"
