"""How full etcd is. The mesh never compacts it, since that drops the history of every user of the cluster."""

import asyncio
import http.client
import re
import ssl
from contextlib import closing

from edgesched._text import size_text
from edgesched_agent.config.settings import Settings
from edgesched_agent.config.values import Server

COMPACT_IT = "start etcd with --auto-compaction-retention=5m"
NO_QUOTA = 2**62
_ANSWER_S = 1.5
_GAUGES = ("etcd_mvcc_db_total_size_in_use_in_bytes", "etcd_server_quota_backend_bytes")


async def measure(settings: Settings, server: Server) -> tuple[int, int]:
    """The bytes that the member uses, and its quota. Raises OSError if it does not say."""
    metrics = await asyncio.to_thread(_read_metrics, settings, server)
    used, quota = (_gauge(metrics, name) for name in _GAUGES)
    return used, quota if quota > 0 else NO_QUOTA


def free_bytes(used: int, quota: int) -> int:
    """For results. A quarter is left for tasks that are under way, and for history."""
    return quota * 3 // 4 - used


def space_warning(server: Server, used: int, quota: int) -> str | None:
    """Once the member has used half its quota."""
    if 2 * used < quota:
        return None
    return (
        f"etcd at {server} has used {size_text(used)} of its quota of {size_text(quota)}, and tasks are "
        f"refused once it is full; {COMPACT_IT}, or raise its --quota-backend-bytes"
    )


def _gauge(metrics: str, name: str) -> int:
    if not (found := re.search(rf"^{name} (-?\d+(\.\d+)?(e\+\d+)?)$", metrics, re.MULTILINE)):
        raise OSError(f"its /metrics lack {name}")
    return int(float(found[1]))


def _read_metrics(settings: Settings, server: Server) -> str:
    """Before etcd 3.6, only these give the quota."""
    connection = http.client.HTTPConnection(server.host, server.port, _ANSWER_S)
    if server.tls:
        context = ssl.create_default_context(cafile=settings.etcd_ca)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # it takes the certificates that gRPC takes
        if settings.etcd_cert:
            context.load_cert_chain(settings.etcd_cert, settings.etcd_key)
        connection = http.client.HTTPSConnection(server.host, server.port, timeout=_ANSWER_S, context=context)
    try:
        with closing(connection):
            connection.request("GET", "/metrics")
            return connection.getresponse().read().decode(errors="replace")
    except http.client.HTTPException as error:
        raise OSError("it does not serve /metrics") from error
