"""The wall clock. The mesh does without it, but a site's certificates and the logs do not."""

import contextlib
import ctypes
import time
from datetime import UTC, datetime

from edgesched._state_dir import IDENTITY_FILE
from edgesched._text import duration_text
from edgesched_agent.ops.doctor.context import CheckContext
from edgesched_agent.ops.doctor.finding import Finding, failure, ok, warning

_EARLIEST = datetime(2025, 1, 1, tzinfo=UTC)  # before any release
_SLACK_S = 3600
_TIME_ERROR = 5
_TIMEX_BYTES = 512  # more than any platform's struct timex
_FIX = "Run `sudo timedatectl set-ntp true`, or with no time server, `sudo date -s 'YYYY-MM-DD HH:MM'`"


def check_clock(context: CheckContext) -> list[Finding]:
    now, settings = datetime.now(UTC), context.settings
    reading = f"the clock says {now:%Y-%m-%d %H:%M} UTC"
    behind_s = 0.0
    with contextlib.suppress(OSError):
        behind_s = (settings.state_dir / IDENTITY_FILE).stat().st_mtime - time.time()
    if now < _EARLIEST:
        reading += ", which is in the past"
    elif behind_s > _SLACK_S:
        reading += f", {duration_text(behind_s)} before the state folder was written"
    else:
        return [ok(reading + (", and is synchronised" if _synchronised() else "; no time server sets it"))]
    if any(server and server.tls for server in (settings.broker, *settings.etcd)):
        return [failure(f"{reading}, so the site's certificates may be refused", _FIX)]
    return [warning(f"{reading}. The mesh works, but logs and carbon forecasts are off", _FIX)]


def _synchronised() -> bool:
    """With every field zero, adjtimex only reads."""
    return ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(_TIMEX_BYTES)) not in (-1, _TIME_ERROR)
