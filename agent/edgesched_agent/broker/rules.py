"""Who may use which topics, and how much may wait for them: the same on both brokers."""

from edgesched._limits import MIB

NODE_USER = "@node"  # no service's name starts with "@"
PASSWORD_FILE = "passwords"  # lines of USER:HASH, in the broker's folder; read again on SIGHUP

# For one subscriber that is slow or away.
QUEUED_MESSAGES = 50_000
QUEUED_BYTES = 256 * MIB
SESSION_HOURS = 1

# Below the prefix. %u is the service's name, as in a Mosquitto ACL.
_SERVICE_WRITES = ("submit/%u", "fetch/%u", "cancel/%u", "infer/%u/#")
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


def mosquitto_acl(mesh: str) -> str:
    prefix = topic_prefix(mesh)
    lines = [
        *(f"pattern write {prefix}{pattern}" for pattern in _SERVICE_WRITES),
        *(f"pattern read {prefix}{pattern}" for pattern in _SERVICE_READS),
        f"user {NODE_USER}",
        f"topic readwrite {prefix}#",
    ]
    return "\n".join(lines) + "\n"
