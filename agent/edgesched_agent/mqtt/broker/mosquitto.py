"""Finding and configuring Mosquitto."""

import os
import shutil
from pathlib import Path

from edgesched._spec.limits import BROKER_PACKET_BYTES
from edgesched_agent.mqtt.broker import rules

CONFIG_FILE = "mosquitto.conf"
_ACL_FILE = "acl"


def find_mosquitto() -> str | None:
    folders = os.get_exec_path()
    # Debian installs it in /usr/sbin, which an ordinary user's PATH lacks.
    if "/usr/bin" in folders:
        folders.append("/usr/sbin")
    found = shutil.which("mosquitto", path=os.pathsep.join(folders))
    return str(Path(found).absolute()) if found else None


def config_files(mesh: str, port: int) -> dict[str, str]:
    """By name. They name each other by relative paths, so the folder's own path needs no quoting."""
    settings = [
        f"listener {port} 127.0.0.1",
        "allow_anonymous false",
        f"password_file {rules.PASSWORD_FILE}",
        f"acl_file {_ACL_FILE}",
        "persistence false",
        f"persistent_client_expiration {rules.SESSION_HOURS}h",
        "set_tcp_nodelay true",
        f"max_packet_size {BROKER_PACKET_BYTES}",
        "max_inflight_messages 100",
        f"max_queued_messages {rules.QUEUED_MESSAGES}",
        f"max_queued_bytes {rules.QUEUED_BYTES}",
        "sys_interval 0",
        "log_dest stderr",
        "log_type error",
        "log_timestamp false",
        # Only root heeds this. It would else change user, and then neither read these files nor die
        # with the agent.
        "user root",
    ]
    return {CONFIG_FILE: "\n".join(settings) + "\n", _ACL_FILE: rules.mosquitto_acl(mesh)}
