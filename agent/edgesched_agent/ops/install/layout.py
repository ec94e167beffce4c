"""Where the service's files lie. The paths are the box's own; `System.path` puts a root before them."""

from pathlib import Path

from edgesched._state_dir import SERVICE_STATE_LINK

USER = "edgesched"
UNIT_NAME = "edgesched.service"
STATE_LINK = SERVICE_STATE_LINK
SETTINGS_DIR = STATE_LINK.parent
CONFIG = SETTINGS_DIR / "agent.toml"
TOKEN = SETTINGS_DIR / "token"
ENVIRONMENT = SETTINGS_DIR / "environment"
STATE_DIR = Path("/var/lib/edgesched")
HOME = Path("/var/cache/edgesched")  # drivers keep their compiled programs there
UNIT = Path("/etc/systemd/system") / UNIT_NAME
DROP_INS = Path(f"{UNIT}.d")
ENABLING_LINK = UNIT.parent / "multi-user.target.wants" / UNIT_NAME
SYSUSERS = Path("/etc/sysusers.d/edgesched.conf")
COMMAND_LINK = Path("/usr/local/bin/edgesched")
